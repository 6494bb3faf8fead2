"""kgen.ops.matmul with scales of blocks, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from checking import BF16, F32, normal
from evaluators import assert_near, wide

import kgen

E4M3 = ml_dtypes.float8_e4m3fn


def draw(rng, rows, width, depth, block=128, dtype=E4M3):
    """The operands, the scales as keywords, and the exact result."""
    a, b = (normal(rng, *it, depth, dtype=F32) * 3 for it in (rows, [width]))
    a, b = a.astype(dtype), b.astype(dtype).T
    scale_a = normal(rng, *rows, depth // 128, dtype=F32)
    scale_b = normal(rng, -(-width // block), depth // 128, dtype=F32).T
    each_b = scale_b.repeat(128, 0).repeat(block, 1)[:, :width]
    exact = (wide(a) * scale_a.repeat(128, -1)) @ (wide(b) * each_b)
    return (a, b), {"scale_a": scale_a, "scale_b": scale_b}, exact


@pytest.mark.parametrize(
    ("rows", "width", "depth", "block"),
    [([136], 256, 384, 128), ([2, 5], 192, 256, 128), ([40], 72, 256, 1)],
)
def test_fp8(placed, rng, rows, width, depth, block):
    operands, scales, exact = draw(rng, rows, width, depth, block)
    assert_near(placed(kgen.ops.matmul, *operands, **scales, out_dtype="bf16"), exact, BF16)


@pytest.mark.parametrize(("width", "depth"), [(256, 128), (128, 128), (128, 256)])
def test_one_block_along_an_axis_and_i8(rng, width, depth):
    operands, scales, exact = draw(rng, [3], width, depth, dtype=np.int8)
    found = kgen.ops.matmul(*operands, **scales)
    assert found.dtype == F32
    assert_near(found, exact, F32)


@pytest.mark.parametrize(
    ("depth", "rows", "columns", "message"),
    [
        (192, (4, 2), (2, 2), "blocks of 128, which do not divide K = 192"),
        (256, (4, 4), (4, 2), r"'scale_a' has shape \[4, 4\], .* must be \[4, 2\]"),
        (256, (4, 1), (2, 2), r"'scale_a' has shape \[4, 1\], .* must be \[4, 2\]"),
        (256, (4, 2), (2, 4), r"'scale_b' has shape \[2, 4\], .* must be \[2, 2\] or \[2, 256\]"),
    ],
)
def test_bad_shapes(depth, rows, columns, message):
    a, b = np.ones((4, depth), E4M3), np.ones((depth, 256), E4M3)
    with pytest.raises(ValueError, match=message):
        kgen.ops.matmul(a, b, scale_a=np.ones(rows, F32), scale_b=np.ones(columns, F32))
