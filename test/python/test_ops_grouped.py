"""kgen.ops.grouped_matmul and its gradients, against NumPy in float64."""

import itertools

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import assert_near, wide
from gradients import library_op, torch_gradients

import kgen

# One group is empty, one spans several tiles, and 11 rows are spare.
OFFSETS, ROWS = np.int32([3, 3, 140, 157, 189]), 200


def groups(offsets):
    return [slice(*it) for it in itertools.pairwise([0, *offsets])]


def exact(x, weight, offsets, dy):
    """The result, and the gradients of `x` and `weight`."""
    x, weight, dy = wide(x), wide(weight), wide(dy)
    y, dx, dweight = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(weight)
    for expert, rows in enumerate(groups(offsets)):
        y[rows], dx[rows] = x[rows] @ weight[expert], dy[rows] @ weight[expert].T
        dweight[expert] = x[rows].T @ dy[rows]
    return y, dx, dweight


def draw(rng, dtype, along_k=True, depth=64, width=72):
    x, dy = (normal(rng, ROWS, size, dtype=dtype) for size in (depth, width))
    weight = normal(rng, len(OFFSETS), width, depth, dtype=dtype).swapaxes(1, 2)
    return x, weight if along_k else weight.copy(), dy


def result_and_gradients(placed, x, weight, offsets, dy):
    vjp = library_op("grouped", "grouped_matmul").vjp
    return placed(kgen.ops.grouped_matmul, x, weight, offsets), *placed(vjp, x, weight, offsets, dy)


@pytest.mark.parametrize(("dtype", "along_k"), [(BF16, True), (F16, False)])
def test_uneven_groups_and_spare_rows_of_nan(placed, rng, dtype, along_k):
    x, weight, dy = draw(rng, dtype, along_k)
    x[OFFSETS[-1] :] = dy[OFFSETS[-1] :] = np.nan
    found = result_and_gradients(placed, x, weight, OFFSETS, dy)
    for mine, theirs in zip(found, exact(x, weight, OFFSETS, dy), strict=True):
        assert_near(mine, theirs, dtype)


def test_offsets_that_fall_or_pass_the_end_count_as_sorted_and_clamped(placed, rng):
    x, weight, dy = draw(rng, BF16)
    offsets = np.int32([150, -7, 2**31 - 1, 20, 9000])
    found = result_and_gradients(placed, x, weight, offsets, dy)
    for mine, theirs in zip(found, exact(x, weight, [0, 20, 150, ROWS, ROWS], dy), strict=True):
        assert_near(mine, theirs, BF16)


@pytest.mark.parametrize("counts", [[2, 0, 3], [0, 0, 0]])
def test_experts_with_no_tokens(placed, counts):
    op, offsets = library_op("grouped", "grouped_matmul"), np.cumsum(counts, dtype=np.int32)
    x, weight = np.ones((8, 16), F16), np.ones((3, 16, 16), F16)
    y, sums = np.full_like(x, np.nan), np.full_like(weight, np.nan)
    y = placed(op, x, weight, offsets, out=y)
    dx, dweight = placed(op.vjp, x, weight, offsets, x)
    sums = placed(library_op("grouped", "grouped_sums"), x.T, x, offsets, out=sums)
    assert y.tolist() == dx.tolist() == [[16 * (row < sum(counts))] * 16 for row in range(8)]
    assert dweight.tolist() == sums.tolist() == [[[count] * 16] * 16 for count in counts]


@pytest.mark.parametrize("offsets", [OFFSETS, np.int32([150, 20, 190, -7, 9000])])
def test_groups_of_the_summed_axis(placed, rng, offsets):
    x, _, dy = draw(rng, BF16)
    expected = [wide(x[it]).T @ wide(dy[it]) for it in groups(offsets.clip(0, ROWS))]
    assert_near(placed(kgen.ops.grouped_matmul, x.T, dy, offsets), np.stack(expected), BF16)


def test_odd_sizes_in_f32_with_i64_offsets(rng):
    x, weight, dy = draw(rng, F32, depth=13, width=7)
    found = kgen.ops.grouped_matmul(x, weight, OFFSETS.astype(np.int64))
    assert_near(found, exact(x, weight, OFFSETS, dy)[0], F32)


@pytest.mark.parametrize(("rows", "experts"), [(0, 2), (4, 0)])
def test_no_rows_or_no_experts(rows, experts):
    x, weight = np.ones((rows, 16), F16), np.ones((experts, 16, 8), F16)
    y = kgen.ops.grouped_matmul(x, weight, np.zeros(experts, np.int32))
    assert y.shape == (rows, 8) and not y.any()


def test_an_expert_out_of_range_gives_nan(placed):
    op = kgen.jit("""op f(x: T[M, K], w: T[E, N, K], expert: i32[M]) -> (y: T[M, N]) dynamic(M) {
      y[m, n] = sum(k: x[m, k] * w[expert[m], n, k])
    }""")
    y = placed(op, np.ones((4, 64), F16), np.ones((2, 32, 64), F16), np.int32([1, -1, 0, 2]))
    np.testing.assert_array_equal(y.T, [[64, np.nan, 64, np.nan]] * 32)


@pytest.mark.parametrize("summed", [False, True])
def test_gradients_in_a_torch_graph(torch, torch_device, rng, summed):
    x, weight, dy = draw(rng, BF16, along_k=False, depth=32, width=16)
    y, dx, dweight = exact(x, weight, OFFSETS, dy)
    arrays, seed, expected = (x, weight), dy, (dx, dweight)
    if summed:
        arrays, seed, expected = (x.T, dy), weight, (dx.T, y)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *it: kgen.ops.grouped_matmul(*it), backend="aot_eager", fullgraph=True, dynamic=True
    )
    found = torch_gradients(torch, torch_device, compiled, (*arrays, OFFSETS), seed)
    for mine, theirs in zip(found, expected, strict=True):
        assert_near(mine, theirs, BF16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 4, 8), F16)}, ValueError, r"must be \[M, K\]"),
        ({"x": np.ones((4, 9), F16)}, ValueError, r"K = 9, but 'weight' \[2, 8, 6\] has K = 8"),
        ({"x": np.ones((4, 8), F32)}, TypeError, "'x' is f32, but 'weight' is f16"),
        ({"weight": np.ones(8, F16)}, ValueError, r"must be \[E, K, N\] or \[K, N\]"),
        ({"offsets": np.int32([0, 1, 4])}, ValueError, "2 experts, but there are 3 'offsets'"),
        ({"offsets": np.int32([[1, 4]])}, ValueError, r"must be \[E\]"),
        ({"offsets": np.float32([1, 4])}, TypeError, "'offsets' is f32, but must be i32 or i64"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"x": np.ones((4, 8), F16), "weight": np.ones((2, 8, 6), F16)}
    with pytest.raises(error, match=message):
        kgen.ops.grouped_matmul(**good | {"offsets": np.int32([1, 4])} | changes)
