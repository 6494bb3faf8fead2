"""GEMMs whose rows or batch entries pick an operand, or whose terms are a range from a tensor."""

import numpy as np
import pytest
from checking import BF16, F16, as_tuple, normal
from conftest import ROOT
from test_im2col import on_gpu

import kgen

EXPERTS = """op f(x: T[M, K], w: T[E, N, K], bias: T[E, N], expert: i32[M]) -> (y: T[M, N])
    dynamic(M) {
  y[m, n] = sum(k: x[m, k] * w[expert[m], n, k]) + bias[expert[m], n]
}"""
BY_BLOCK = """op f(x: T[B, R, K], w: T[E, N, K], expert: i32[B]) -> (y: T[B, R, N]) dynamic(B) {
  y[b, r, n] = sum(k: x[b, r, k] * w[expert[b], n, k])
}"""
RANGES = """op f(a: T[M, N], b: T[M, K], first: i32[E], end: i32[E]) -> (y: T[E, N, K]) dynamic(M) {
  y[e, n, k] = sum(first[e] <= m < end[e]: a[m, n] * b[m, k])
}"""
PACKED = """op f(x: T[M, (C, 2)], w: u8[E, N, C], s: T[E, N], expert: i32[M]) -> (y: T[M, N]) {
  y[m, n] = sum(c, j: x[m, c, j] * T(e2m1(w[expert[m], n, c] >> 4 * j) * s[expert[m], n]))
}"""
TOP_K = """op f(x: T[M, K], w: T[E, N, K], expert: i64[M, J]) -> (y: T[M, J, N]) dynamic(M) {
  y[m, j, n] = sum(k: x[m, k] * w[expert[m, j], n, k])
}"""
KINDS = {"sm_90": "wgmma", "sm_80": "_mma", "gfx942": "mfma16"}


@pytest.fixture(params=[*KINDS, pytest.param("gpu", marks=pytest.mark.gpu)])
def check(request):
    """Compares with the reference, NaN for NaN, and returns the configs of the GEMMs."""
    is_gpu = request.param == "gpu"
    target = request.getfixturevalue("gpu").target if is_gpu else request.param

    def compare(text, *arrays, gradient=False, error=2e-3):
        op, emulated = kgen.jit(text), kgen.jit(text).with_options(target=f"emu:{target}")
        op, emulated = (op.vjp, emulated.vjp) if gradient else (op, emulated)
        results = on_gpu(op, *arrays) if is_gpu else as_tuple(emulated(*arrays))
        for found, wanted in zip(results, as_tuple(op.reference(*arrays)), strict=True):
            np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=error, atol=error)
        parts = emulated.compile(*arrays).config.split("+")
        return [it for it in parts if it.endswith(KINDS.get(target, "_mma"))]

    compare.target = target
    return compare


def experts(rng, chosen):
    chosen = np.asarray(chosen, np.int32)
    return normal(rng, len(chosen), 64), normal(rng, 4, 72, 64), normal(rng, 4, 72), chosen


def test_runs_of_equal_experts(check, rng):
    assert check(EXPERTS, *experts(rng, np.repeat([2, 0, 3, 2], [129, 1, 256, 30])))


def test_any_order_of_rows_and_numbers_out_of_range(check, rng):
    assert check(EXPERTS, *experts(rng, [0, 0, -1, 4, 3, 2**31 - 1, *rng.integers(0, 4, 14)]))


def test_the_gradients_of_both_operands_are_gemms(check, rng):
    arrays = experts(rng, np.repeat([2, 0, 3, 2], [70, 1, 9, 30]))
    assert len(check(EXPERTS, *arrays, normal(rng, 110, 72), gradient=True)) == 2


def test_a_guard_on_whole_rows_keeps_both_gradients_on_the_fastest_loop(check, rng):
    text = """op f(x: T[M, K], w: T[E, N, K], e: i32[M]) -> (y: T[M, N]) {
      y[m, n] = where(e[m] < E, sum(k: x[m, k] * pad(w[e[m], n, k], 0)), 0)
    }"""
    x, w, _, chosen = experts(rng, np.repeat([2, 0, 4], [70, 9, 5]))
    x[-1] = np.nan
    assert len(check(text, x, w, chosen, normal(rng, 84, 72), gradient=True)) == 2


def test_an_expert_for_each_block(check, rng):
    chosen = np.array([1, 1, 7, 0, -1, 2, 2, 2, 0, 1], np.int32)
    assert check(BY_BLOCK, normal(rng, 10, 24, 64), normal(rng, 3, 40, 64), chosen)


def test_packed_experts(check, rng):
    w = rng.integers(0, 256, (3, 72, 32), np.uint8)
    chosen = np.repeat(np.int32([2, 0]), [20, 9])
    assert check(PACKED, normal(rng, 29, 64), w, normal(rng, 3, 72), chosen)


def test_experts_of_bytes_with_a_scale_for_each_group(check, rng):
    text = """op f(x: T[M, (G, 64)], w: i8[E, N, (G, 64)], s: f32[E, N, G], e: i32[M])
        -> (y: T[M, N]) {
      y[m, n] = sum(g: sum(c: x[m, g, c] * w[e[m], n, g, c]) * s[e[m], n, g])
    }"""
    w = rng.integers(-128, 128, (3, 72, 128), np.int8)
    s = rng.uniform(0, 0.01, (3, 72, 2)).astype(np.float32)
    assert check(text, normal(rng, 29, 128), w, s, np.repeat(np.int32([2, 0]), [20, 9]))


def test_ranges_read_nothing_outside_them(check, rng):
    a, b = normal(rng, 200, 72), normal(rng, 200, 64)
    a[131:140] = b[131:140] = np.nan
    first, end = np.int32([[3, 3, 140, 90, -5, 2**31 - 1], [3, 131, 999, 20, 1, 2**31 - 1]])
    assert check(RANGES, a, b, first, end)


def test_each_tokens_choices_are_sorted_into_tiles(check, rng):
    chosen = rng.integers(0, 3, (150, 3))
    chosen[5] = [-1, 3, 2**40]
    assert check(TOP_K, normal(rng, 150, 64), normal(rng, 3, 40, 64), chosen)


def test_the_gradients_of_each_tokens_choices_are_gemms(check, rng):
    arrays = normal(rng, 40, 64), normal(rng, 3, 40, 64), rng.integers(0, 3, (40, 2))
    assert len(check(TOP_K, *arrays, normal(rng, 40, 2, 40), gradient=True)) == 2


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_an_activation_keeps_those_gradients_gemms(check, rng, activation):
    text = TOP_K.replace("sum(", f"{activation}(sum(").replace("k])\n", "k]))\n")
    arrays = normal(rng, 40, 64) / 8, normal(rng, 3, 40, 64), rng.integers(0, 3, (40, 2))
    assert len(check(text, *arrays, normal(rng, 40, 2, 40) / 8, gradient=True)) >= 3


def test_the_gradients_of_a_gate_and_its_value_stay_apart(check, rng):
    text = """op f(x: T[M, K], u: T[E, N, K], v: T[E, N, K], e: i32[M, J]) -> (y: T[M, J, N]) {
      y[m, j, n] = silu(sum(k: x[m, k] * u[e[m, j], n, k])) * sum(k: x[m, k] * v[e[m, j], n, k])
    }"""
    arrays = normal(rng, 20, 64) / 8, normal(rng, 3, 32, 64), normal(rng, 3, 32, 64)
    chosen = rng.integers(0, 3, (20, 2), np.int32)
    assert len(check(text, *arrays, chosen, normal(rng, 20, 2, 32) / 8, gradient=True)) >= 5


def test_experts_with_block_scales(check, rng):
    text = """op f(x: T[M, K], w: T[E, N, K], p: f32[M, G], q: f32[E, C, G], e: i32[M, J])
        -> (y: f16[M, J, N]) {
      y[m, j, n] = sum(k:
          (x[m, k] * p[m, k // 64]) * (w[e[m, j], n, k] * q[e[m, j], n // 32, k // 64]))
    }"""
    scales = rng.random((30, 2), np.float32), rng.random((3, 2, 2), np.float32)
    chosen = rng.integers(0, 3, (30, 2), np.int32)
    assert check(text, normal(rng, 30, 128), normal(rng, 3, 40, 128), *scales, chosen)


def test_an_expert_for_each_token_of_a_batch(check, rng):
    text = """op f(x: T[B, S, K], w: T[E, K, N], e: i32[B, S]) -> (y: T[B, S, N]) dynamic(B, S) {
      y[b, s, n] = x[b, s, 0] + sum(k: x[b, s, k] * w[e[b, s], k, n])
    }"""
    chosen = rng.integers(0, 4, (3, 21), np.int32)
    assert check(text, normal(rng, 3, 21, 48), normal(rng, 4, 48, 64), chosen)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(
    "mixed",
    [
        "sum(j: p[m, j] * sum(n: h[m, j, n] * down[e[m, j], k, n]))",
        "sum(j, n: p[m, j] * h[m, j, n] * down[e[m, j], k, n])",
    ],
)
def test_a_whole_expert_layer_needs_no_sort_of_its_own(check, rng, mixed, dtype):
    text = f"""op f(x: T[M, K], up: T[E, N, K], down: T[E, K, N], e: i32[M, J], p: f32[M, J])
        -> (y: T[M, K]) dynamic(M) {{
      h[m, j, n] = T(relu(sum(k: x[m, k] * up[e[m, j], n, k])) / 64)
      y[m, k] = {mixed}
    }}"""
    shapes = (30, 64), (4, 32, 64), (4, 64, 32)
    arrays = [normal(rng, *shape, dtype=dtype) for shape in shapes]
    routing = rng.integers(0, 4, (30, 2), np.int32), rng.random((30, 2), np.float32)
    has_tensor_cores = (check.target, dtype) != ("sm_75", BF16)
    assert len(check(text, *arrays, *routing, error=8e-3)) == 2 * has_tensor_cores


def test_two_experts_of_one_row(check, rng):
    text = """op f(x: T[M, K], w: T[E, N, K], p: i32[M], q: i32[M]) -> (y: T[M, N]) {
      y[m, n] = sum(k: x[m, k] * w[p[m], n, k]) - sum(k: x[m, k] * w[q[m], n, k])
    }"""
    chosen = np.repeat(np.int32([2, 0]), [20, 9]), np.repeat(np.int32([1, 2]), [4, 25])
    assert len(check(text, normal(rng, 29, 64), normal(rng, 3, 40, 64), *chosen)) == 2


@pytest.mark.parametrize(
    "value",
    [
        "sum(k: x[m, k] * w[sum(e: m >= ends[e]), n, k])",
        "sum(k: x[m, k] * w[ends[m] % 12, n, k]) * max(k: x[m, k] - w[0, n, k])",
        "sum(k: x[m, k] * w[ends[m] % 12, n, k]) * rsqrt(mean(k: square(x[m, k])))",
    ],
)
def test_other_reductions_leave_the_kernel_of_experts(check, rng, value):
    text = f"""op f(x: T[M, K], w: T[E, N, K], ends: i32[M]) -> (y: f32[M, N]) {{
      y[m, n] = {value}
    }}"""
    ends = np.arange(24, dtype=np.int32) // 3 * 3
    assert check(text, normal(rng, 24, 64), normal(rng, 12, 40, 64), ends)


@pytest.mark.parametrize("operand", ["relu(x[m, k])", "hidden[m, k]"])
def test_a_computed_operand_keeps_the_weights_gradient_a_gemm(operand, rng):
    op = kgen.jit(f"""op f(x: T[M, K], u: T[K, K], w: T[E, N, K], e: i32[M]) -> (y: T[M, N]) {{
      hidden[m, k] = T(gelu(sum(i: x[m, i] * u[k, i])))
      y[m, n] = sum(k: {operand} * w[e[m], n, k])
    }}""")
    arrays = normal(rng, 70, 64) / 4, normal(rng, 64, 64) / 4, normal(rng, 3, 32, 64)
    arrays += rng.integers(0, 3, 70, np.int32), normal(rng, 70, 32)
    assert op.vjp.compile(*arrays, wrt="w").config.endswith("wgmma")
    wanted = op.vjp.reference(*arrays, wrt="w")
    np.testing.assert_allclose(op.vjp(*arrays, wrt="w"), wanted, rtol=2e-3, atol=1e-2)


@pytest.mark.parametrize("weights", ["up", "down"])
def test_the_weights_gradients_of_the_example_layer_are_gemms(weights):
    layer = kgen.load(ROOT / "examples/expert_layer.kg").expert_layer.with_options(target="sm_90")
    shapes = (256, 512), (8, 512), (8, 1024, 512), (8, 512, 512), (256, 512)
    plan = layer.vjp.compile(*(kgen.spec(it, "f16") for it in shapes), K=2, wrt=weights)
    assert plan.config.endswith("wgmma")
