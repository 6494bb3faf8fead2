"""kgen.ops.linear_int4, against NumPy in float64 on the weights that were packed."""

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import assert_near, wide
from gradients import torch_gradients

import kgen

FORMATS = ["compressed-tensors", "gptq", "awq"]


def words(codes, order=range(8)):
    """Packs the last axis, after filling it up with 0. Nibble i of a word is element order[i]."""
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 8)]).astype(np.uint8)
    nibbles = codes.reshape(len(codes), -1, 8)[..., list(order)].reshape(len(codes), -1)
    return np.ascontiguousarray(nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view("<i4")


def stored(format, codes, scales, points):
    """What a file holds for codes of [N, K], and scales and zero points of [N, groups]."""
    even_first = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {
        "compressed-tensors": (words(codes), scales, words(points.T).T),
        "gptq": (words(codes).T, scales.T, words((points.T - 1) % 16)),
        "awq": (words(codes.T, even_first), scales.T, words(points.T, even_first)),
    }
    return [np.ascontiguousarray(it) for it in tensors[format]]


def draw(rng, format, outputs, depth, group_size, dtype, with_zeros=True):
    """The stored tensors, and the weight that they stand for."""
    codes, shape = rng.integers(0, 16, (outputs, depth)), (outputs, depth // group_size)
    scales = (normal(rng, *shape, dtype=F32) / 16).astype(dtype)
    points = rng.integers(0, 16, shape) if with_zeros else np.full(shape, 8)
    weight = (codes - points.repeat(group_size, 1)) * wide(scales).repeat(group_size, 1)
    packed, scales, zeros = stored(format, codes, scales, points)
    return (packed, scales, zeros if with_zeros else None), weight


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("rows", "outputs", "depth", "group_size", "dtype", "with_zeros"),
    [
        ((1,), 128, 512, 128, F16, True),
        ((2, 7), 72, 256, 32, BF16, True),
        ((70,), 136, 256, 128, F16, False),
    ],
)
def test_forward(placed, rng, format, rows, outputs, depth, group_size, dtype, with_zeros):
    tensors, weight = draw(rng, format, outputs, depth, group_size, dtype, with_zeros)
    x, bias = normal(rng, *rows, depth, dtype=dtype), normal(rng, outputs, dtype=dtype)
    found = placed(kgen.ops.linear_int4, x, *tensors, bias, format=format)
    assert found.dtype == dtype
    assert_near(found, wide(x) @ weight.T + wide(bias), dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_a_zero_point_of_0(placed, format):
    tensors = stored(
        format, np.tile(np.arange(16), (8, 1)), np.full((8, 1), 0.5, F16), np.zeros((8, 1), int)
    )
    found = placed(kgen.ops.linear_int4, np.ones((1, 16), F16), *tensors, format=format)
    assert found.tolist() == [[60] * 8]


@pytest.mark.parametrize(
    ("format", "outputs", "group_size", "with_zeros"),
    [("compressed-tensors", 21, 24, True), ("gptq", 13, 72, False), ("awq", 16, 9, False)],
)
def test_odd_sizes_and_scales_of_another_type(rng, format, outputs, group_size, with_zeros):
    tensors, weight = draw(rng, format, outputs, 72, group_size, F16, with_zeros)
    x = normal(rng, 72, dtype=BF16)
    assert_near(kgen.ops.linear_int4(x, *tensors, format=format), weight @ wide(x), BF16)


@pytest.mark.parametrize("format", FORMATS)
def test_the_gradient_in_a_torch_graph(torch, torch_device, rng, format):
    tensors, weight = draw(rng, format, 24, 128, 64, F16)
    x, seed = normal(rng, 5, 128), normal(rng, 5, 24)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *it: kgen.ops.linear_int4(*it, format=format),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    dx, _ = torch_gradients(torch, torch_device, compiled, (x, *tensors), seed)
    assert_near(dx, wide(seed) @ weight, F16)


def ones(*shape, dtype=np.int32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "marlin"}, ValueError, "'gptq' or 'awq', not 'marlin'"),
        ({"format": "awq"}, ValueError, r"\[16, 8\], .* 'awq' .* \[K, N / 8\], which is \[64, 1\]"),
        ({"x": ones(3, 128, dtype=F16)}, ValueError, r"which is \[16, 16\]: 'x' has K = 128"),
        ({"x": ones(dtype=F16)}, ValueError, r"must be \[..., K\]"),
        ({"x": ones(3, 64)}, TypeError, "'x' is i32"),
        ({"packed": ones(16, 32, dtype=np.uint8)}, TypeError, "'packed' is u8, but must be i32"),
        ({"scales": ones(16, dtype=F16)}, ValueError, r"must be \[N, groups\]"),
        ({"scales": ones(16, 3, dtype=F16)}, ValueError, "3 groups, which do not divide K = 64"),
        ({"scales": ones(16, 0, dtype=F16)}, ValueError, "0 groups, which do not divide K = 64"),
        ({"scales": ones(16, 16, dtype=F16)}, ValueError, "group size of 4, which must be a mul"),
        ({"zeros": ones(16, 2)}, ValueError, r"'zeros' has shape \[16, 2\], .* which is \[2, 2\]"),
        ({"bias": ones(8, dtype=F16)}, ValueError, r"'bias' has shape \[8\], but must be \[16\]"),
        (
            {"format": "awq", "packed": ones(64, 2), "scales": ones(2, 12, dtype=F16)},
            ValueError,
            "N is 12, but the format 'awq' needs a multiple of 8",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"x": ones(3, 64, dtype=F16), "packed": ones(16, 8), "scales": ones(16, 2, dtype=F16)}
    with pytest.raises(error, match=message):
        kgen.ops.linear_int4(**good | changes)
