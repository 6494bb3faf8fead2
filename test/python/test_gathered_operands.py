"""GEMMs whose rows or batch entries pick an operand, or whose terms are a range from a tensor."""

import numpy as np
import pytest
from checking import as_tuple, normal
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
KINDS = {"sm_90": "wgmma", "sm_80": "_mma", "gfx942": "mfma16"}


@pytest.fixture(params=[*KINDS, pytest.param("gpu", marks=pytest.mark.gpu)])
def check(request):
    """Compares with the reference, NaN for NaN, and returns the configs of the GEMMs."""
    is_gpu = request.param == "gpu"
    target = request.getfixturevalue("gpu").target if is_gpu else request.param

    def compare(text, *arrays, gradient=False):
        op, emulated = kgen.jit(text), kgen.jit(text).with_options(target=f"emu:{target}")
        op, emulated = (op.vjp, emulated.vjp) if gradient else (op, emulated)
        results = on_gpu(op, *arrays) if is_gpu else as_tuple(emulated(*arrays))
        for found, wanted in zip(results, as_tuple(op.reference(*arrays)), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)
        parts = emulated.compile(*arrays).config.split("+")
        return [it for it in parts if it.endswith(KINDS.get(target, "_mma"))]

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


def test_many_gathered_rows_are_copied_for_wgmma():
    op = kgen.jit("""op f(x: T[L, K], w: T[N, K], at: i32[M]) -> (y: T[M, N]) {
      y[m, n] = sum(k: x[at[m], k] * w[n, k])
    }""").with_options(target="sm_90")

    def kinds(columns):
        shapes = kgen.spec((999, 4096), "f16"), kgen.spec((columns, 4096), "f16")
        config = op.compile(*shapes, kgen.spec((8192,), "i32")).config
        return [it.rsplit("_", 1)[1] for it in config.split("+")]

    assert kinds(4096) == ["map", "wgmma"] and kinds(256)[0] == "mma"
