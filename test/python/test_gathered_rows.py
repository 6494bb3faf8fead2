"""On Hopper, the producer loads the rows that a tensor lists with cp.async."""

import ml_dtypes
import numpy as np
import pytest
from checking import as_tuple, normal
from test_im2col import on_gpu

import kgen

ROWS = """op f(x: T[L, K], w: T[N, K], at: I[M]) -> (y: f32[M, N]) dynamic(L, M) {
  y[m, n] = sum(k: x[at[m], k] * w[n, k])
}"""
COLUMNS = """op f(x: T[M, K], w: T[L, K], at: i32[N]) -> (y: f32[M, N]) {
  y[m, n] = sum(k: x[m, k] * w[at[n], k])
}"""


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def check(request):
    """Compares with the reference, NaN for NaN, and returns the GEMM's kernel."""
    if request.param == "gpu" and request.getfixturevalue("gpu").target != "sm_90":
        pytest.skip("needs wgmma")

    def compare(text, *arrays, config=None, error=1e-4):
        # With few multiprocessors, each block takes several tiles.
        op = kgen.jit(text).with_options(config=config, sm_margin=1000)
        results = on_gpu(op, *arrays) if request.param == "gpu" else as_tuple(op(*arrays))
        for found, wanted in zip(results, as_tuple(op.reference(*arrays)), strict=True):
            np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=error, atol=error)
        kernels = op.compile(*arrays).kernels
        (gemm,) = (it for it in kernels if it.source.count("kg_mbarrier_arrive_late(") > 1)
        return gemm

    return compare


def listed(rng, count, length, dtype=np.int32):
    at = rng.integers(0, length, count).astype(dtype)
    at[[1, 7, -1]] = -1, length, np.iinfo(dtype).max
    return at


@pytest.mark.parametrize(
    "config",
    [
        None,
        "BM64_BN32_nW4_nS2",
        "BM128_BN40_BK16_PP1",
        "BM128_BN64_BK32_CL2_PP1",
        "BM256_BN48_BK128_CL2",
        "BM128_SK3_nS3",
    ],
)
def test_gathered_rows(check, rng, config):
    check(ROWS, normal(rng, 50, 200), normal(rng, 72, 200), listed(rng, 300, 50), config=config)


@pytest.mark.parametrize("config", [None, "BN8", "BN24_BK32", "BN136_PP1_BM64", "BN256_BK128"])
def test_gathered_columns(check, rng, config):
    arrays = normal(rng, 70, 136), normal(rng, 50, 136), listed(rng, 150, 50)
    check(COLUMNS, *arrays, config=config)


def test_gathered_columns_refuse_a_cluster(check, rng):
    with pytest.raises(ValueError, match="cannot multicast"):
        check(COLUMNS, normal(rng, 70, 64), normal(rng, 9, 64), listed(rng, 64, 9), config="CL2")


def test_wide_indices_do_not_wrap(check, rng):
    at = listed(rng, 20, 9, np.int64)
    at[3] = 2**32 + 1
    check(ROWS, normal(rng, 9, 64), normal(rng, 24, 64), at)


def test_all_rows_are_missing_from_an_empty_tensor(check, rng):
    check(ROWS, normal(rng, 0, 64), normal(rng, 24, 64), np.zeros(20, np.int32))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, np.int8])
def test_bytes(check, rng, dtype):
    x, w = (rng.integers(-3, 4, (rows, 160)).astype(dtype) for rows in (30, 40))
    check(ROWS.replace("f32", "f16"), x, w, listed(rng, 70, 30))


def test_padded_rows_are_zero_and_both_operands_may_be_gathered(check, rng):
    text = """op f(x: T[B, S, K], w: T[L, K], p: i32[B, M], q: i32[N]) -> (y: f32[B, M, N]) {
      y[b, m, n] = sum(k: pad(x[b, p[b, m], k], 0) * w[q[n], k])
    }"""
    rows = np.stack([listed(rng, 70, 9) for _ in range(3)])
    check(text, normal(rng, 3, 9, 96), normal(rng, 11, 96), rows, listed(rng, 40, 11))


def test_gemms_that_share_the_rows_share_a_kernel(check, rng):
    text = """op f(x: T[L, K], u: T[N, K], v: T[P, K], at: i32[M]) -> (y: f32[M, N], z: f32[M, P]) {
      y[m, n] = sum(k: x[at[m], k] * u[n, k])
      z[m, p] = sum(k: x[at[m], k] * v[p, k])
    }"""
    check(text, normal(rng, 30, 64), normal(rng, 72, 64), normal(rng, 24, 64), listed(rng, 150, 30))


def test_tokens_for_experts_with_an_epilogue(check, rng):
    text = """op f(x: T[S, K], w: T[E, (2, N), K], token: i32[M], e: i32[M]) -> (y: f32[M, N]) {
      h[m, j, n] = sum(k: x[token[m], k] * w[e[m], j, n, k])
      y[m, n] = silu(h[m, 0, n]) * h[m, 1, n]
    }"""
    experts = np.repeat(np.int32([2, 0, 5, 1]), [130, 3, 2, 40])
    arrays = normal(rng, 30, 128), normal(rng, 3, 80, 128), listed(rng, 175, 30), experts
    check(text, *arrays, error=1e-3)


def test_tokens_for_packed_weights(check, rng):
    text = """op f(x: T[S, (C, 2)], w: u8[N, C], at: i32[M]) -> (y: f32[M, N]) {
      y[m, n] = sum(c, j: x[at[m], c, j] * T(e2m1(w[n, c] >> 4 * j)))
    }"""
    check(text, normal(rng, 9, 128), rng.integers(0, 256, (72, 64), np.uint8), listed(rng, 21, 9))


def large(x):
    others = kgen.spec((4096, 4096), "f16"), kgen.spec((8192,), "i32")
    return kgen.jit(ROWS).with_options(target="sm_90").compile(x, *others)


def test_a_large_gather_needs_no_copy_and_does_not_spill():
    plan = large(kgen.spec((999, 4096), "f16"))
    assert [it.spill_bytes for it in plan.kernels] == [0] and plan.config.endswith("wgmma")


def test_rows_that_cp_async_cannot_load_are_copied_first():
    plan = large(np.empty((4096, 999), np.float16).T)
    assert len(plan.kernels) == 2 and plan.config.endswith("wgmma")


@pytest.mark.parametrize("config", ["BM128_BN64", "BM128_BN96_PP1", "BM256_BN32", "BM64_BN64_CL2"])
def test_scattered_rows_are_stored_16_bytes_at_a_time(check, rng, config):
    text = """op f(x: T[L, K], w: T[E, N, K], b: T[E, N], at: i32[M], e: i32[M]) -> (y: T[M, N]) {
      y[m, n] = sum(k: x[at[m], k] * w[e[m], n, k]) + b[e[m], n]
    }"""
    experts = np.repeat(np.int32([2, 0, 1]), [131, 3, 41])
    arrays = normal(rng, 30, 64), normal(rng, 3, 104, 64), normal(rng, 3, 104)
    gemm = check(text, *arrays, listed(rng, 175, 30), experts, config=config, error=1e-3)
    assert "kg_vec<kg_f16, 8>" in gemm.source and "= kg_shuffle_xor<2>(" in gemm.source
