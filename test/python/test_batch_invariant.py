"""With `batch_invariant=True`, a row has the same bits in a batch of any size."""

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import assert_close, wide

import kgen

GEMM = """op f(a: A[M, K], b: B[K, N]) -> (c: f32[M, N]) dynamic(M) {
  c[m, n] = sum(k: a[m, k] * b[k, n])
}"""
MOMENTS = """op f(x: T[M, N]) -> (y: f32[M]) dynamic(M) {
  y[m] = var(n: x[m, n]) + sum(n: x[m, n])
}"""


def padded(x):
    """With rows that are not aligned."""
    return np.pad(x, [(0, 0), (0, 1)])[:, :-1]


LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "padded": padded,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
}


def assert_invariant(source, x, others, expected, layout, counts=(1, 3, 72), **options):
    op = kgen.jit(source).with_options(batch_invariant=True, **options)
    results = [op(LAYOUTS[layout](x[:count]), *others) for count in counts]
    assert_close(results[-1], expected[: counts[-1]])
    for count, result in zip(counts, results, strict=True):
        np.testing.assert_array_equal(result, results[-1][:count])


def assert_gemm_invariant(rng, layout, dtype=F16, **options):
    a, b = normal(rng, 72, 256, dtype=dtype), normal(rng, 256, 32, dtype=dtype)
    assert_invariant(GEMM, a, [b], wide(a) @ wide(b), layout, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gemm_in_each_layout(rng, layout):
    assert_gemm_invariant(rng, layout)


@pytest.mark.parametrize(
    ("target", "config", "dtype"),
    [
        ("sm_90", "wgmma", BF16),
        ("sm_90", "mma", F16),
        ("sm_90", "fma", F32),
        ("sm_90", "rows", F32),
        ("sm_90", "plain", F32),
        ("sm_80", None, F16),
        ("gfx942", None, F16),
    ],
)
def test_a_gemm_in_each_schedule(rng, target, config, dtype):
    assert_gemm_invariant(rng, "column-major", dtype, target=f"emu:{target}", config=config)


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        *((layout, None) for layout in LAYOUTS),
        *(("column-major", config) for config in ["rows", "SP4", "CL2", "plain"]),
    ],
)
def test_a_reduction_in_each_layout_and_schedule(rng, layout, config):
    x = normal(rng, 72, 2048, dtype=F32)
    assert_invariant(MOMENTS, x, [], wide(x).var(1) + wide(x).sum(1), layout, config=config)


def test_a_reduction_down_columns(rng):
    source = "op f(x: T[M, L, D]) -> (y: T[M, D]) dynamic(M) { y[m, d] = mean(t: x[m, t, d]) }"
    x = normal(rng, 72, 300, 16, dtype=F32)
    assert_invariant(source, x, [], wide(x).mean(1), "row-major", config="columns")


def test_a_norm_and_a_gemm_whose_rows_are_compiled_in(rng):
    source = """op f(x: T[M, K], w: T[N, K]) -> (y: f32[M, N]) {
      r[m] = rsqrt(mean(k: square(x[m, k])))
      y[m, n] = sum(k: x[m, k] * r[m] * w[n, k])
    }"""
    x, w = normal(rng, 72, 256, dtype=BF16), normal(rng, 32, 256, dtype=BF16)
    expected = wide(x) / np.sqrt(np.square(wide(x)).mean(1, keepdims=True)) @ wide(w).T
    assert_invariant(source, x, [w], expected, "column-major", counts=(1, 72))
