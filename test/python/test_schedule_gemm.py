"""Every GEMM schedule gives the reference's answer."""

import ml_dtypes
import numpy as np
import pytest
from checking import BF16, F16, F32, check, normal

import kgen

GEMM = kgen.jit("""
op gemm(a: T[M, K], b: T[K, N]) -> (c: O[M, N]) dynamic(M, N, K) {
  c[m, n] = sum(k: a[m, k] * b[k, n])
}""")
FUSED = kgen.jit("""
op fused(a: T[B, M, K], w: T[N, K], bias: T[N], scale: f32[B, M], r: T[B, M, N])
    -> (y: T[B, M, N], z: f32[B, M, N]) dynamic(B, M) {
  z[b, m, n] = sum(k: a[b, m, k] * w[n, k] * scale[b, m]) + bias[n]
  y[b, m, n] = gelu_tanh(z[b, m, n]) + r[b, m, n]
}""")
GATED = kgen.jit("""
op gated(x: T[M, K], w: T[(2, N), K]) -> (y: T[M, N]) dynamic(M) {
  h[m, j, n] = sum(k: x[m, k] * w[j, n, k])
  y[m, n] = silu(h[m, 0, n]) * h[m, 1, n]
}""")
TURNED = kgen.jit("""
op turned(x: T[M, K], w: T[(H, A, 2, P) + V, K], t: f32[M, A, P])
    -> (y: T[M, (H, A, 2, P)], v: T[M, V]) dynamic(M) {
  q[m, h, a, j, p] = sum(k: x[m, k] * w.0[h, a, j, p, k])
  y[m, h, a, 0, p] = q[m, h, a, 0, p] - t[m, a, p] * q[m, h, a, 1, p]
  y[m, h, a, 1, p] = q[m, h, a, 1, p] + t[m, a, p] * q[m, h, a, 0, p]
  v[m, n] = sum(k: x[m, k] * w.1[n, k])
}""")
TARGETS = ["sm_90", "sm_80", "gfx942", "gfx90a"]
UNITS = {"sm_90": "wgmma", "sm_80": "_mma", "gfx942": "mfma", "gfx90a": "mfma"}


def operands(rng, m, n, k, layout="TN", dtype=F16):
    """T is row-major and N column-major."""
    a = normal(rng, m, k, dtype=dtype) if layout[0] == "T" else normal(rng, k, m, dtype=dtype).T
    b = normal(rng, k, n, dtype=dtype) if layout[1] == "T" else normal(rng, n, k, dtype=dtype).T
    return a, b


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
def test_layouts(rng, target, layout):
    plan = check(GEMM, *operands(rng, 72, 136, 200, layout), O="f16", target=target)
    assert UNITS[target] in plan.config


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 67, 101), (33, 8, 24), (5, 3, 0), (0, 8, 8), (3, 40, 4104)]
)
def test_shapes(rng, target, shape):
    check(GEMM, *operands(rng, *shape, dtype=BF16), O="bf16", target=target)


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize(
    "config",
    [
        "BM128_BN256_BK64_GM8_SK1_nW8_nS4_CL2_PP0_wgmma",
        "BM128_BN192_BK64_GM2_SK1_nW8_nS3_CL2_PP1_wgmma",
        "BM64_BN64_BK32_GM1_SK1_nW8_nS2_CL1_PP1_wgmma",
        "BM256_BN128_BK128_GM8_SK1_nW8_nS2_CL1_PP0_wgmma",
        "BM64_BN128_BK16_GM3_SK3_nW4_nS5_CL1_PP0_wgmma",
        "BM64_BN64_BK64_SK7_wgmma",
        "BM128_BN128_BK64_SK1_nW4_nS3_mma",
        "BM32_BN64_BK32_SK2_nW8_nS1_kP1_mma",
        "BM16_BN16_BK16_SK1_nW4_nS2_mma",
        "BM64_BN32_BK16_SK1_nW2_fma",
    ],
)
def test_configs(rng, config, layout):
    # With four multiprocessors, each block takes several tiles.
    options = {"sm_margin": 128}
    check(GEMM, *operands(rng, 264, 280, 264, layout), O="f16", config=config, options=options)


@pytest.mark.parametrize("columns", [8, 24, 40, 56, 208])
def test_odd_tile_widths(rng, columns):
    check(GEMM, *operands(rng, 64, 240, 64), O="f16", config=f"BM64_BN{columns}_wgmma")


@pytest.mark.parametrize(
    "config",
    [
        "BM32_BN32_BK256_GM4_SK1_nW4_nS0_EU0_kP2_mfma16",
        "BM128_BN64_BK32_GM1_SK2_nW8_nS1_EU2_kP1_mfma32",
        "BM16_BN16_BK16_GM8_SK1_nW2_nS3_EU0_kP1_mfma16",
    ],
)
def test_amd_configs(rng, config):
    plan = check(GEMM, *operands(rng, 200, 440, 72), O="f16", target="gfx942", config=config)
    assert plan.config.startswith(config)


@pytest.mark.parametrize("target", TARGETS)
def test_f32_is_exact_unless_asked(rng, target):
    check(GEMM, *operands(rng, 40, 72, 100, "TT", F32), O="f32", target=target)
    options = {"tf32": True}
    plan = check(
        GEMM,
        *operands(rng, 40, 72, 100, "TN", F32),
        O="f32",
        target=target,
        options=options,
        limit=2e-3,
    )
    assert UNITS[target] in plan.config


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", ["TN", "TT"])
def test_int8(rng, target, layout):
    a, b = (
        np.clip(x * 60, -128, 127).astype(np.int8, order="K")
        for x in operands(rng, 48, 80, 272, layout)
    )
    assert "ma" in check(GEMM, a, b, O="i32", target=target).config


@pytest.mark.parametrize(
    ("target", "dtype", "fast"),
    [
        ("sm_90", ml_dtypes.float8_e4m3fn, False),
        ("sm_90", ml_dtypes.float8_e5m2, True),
        ("sm_89", ml_dtypes.float8_e4m3fn, False),
        ("sm_80", ml_dtypes.float8_e4m3fn, False),
        ("gfx942", ml_dtypes.float8_e4m3fnuz, False),
        ("gfx942", ml_dtypes.float8_e5m2fnuz, False),
    ],
)
def test_fp8(rng, target, dtype, fast):
    options = {"fp8_fast_accumulate": fast}
    check(GEMM, *operands(rng, 70, 80, 400, dtype=dtype), O="f32", target=target, options=options)


@pytest.mark.parametrize(
    ("target", "config"),
    [(t, "SK1") for t in TARGETS[:3]] + [("sm_90", "SK2"), ("sm_90", "BM128_PP1_SK1")],
)
def test_epilogues(rng, target, config):
    scale = normal(rng, 3, 50, dtype=F32)
    arguments = (
        normal(rng, 3, 50, 136),
        normal(rng, 88, 136),
        normal(rng, 88),
        scale,
        normal(rng, 3, 50, 88),
    )
    plan = check(FUSED, *arguments, target=target, config=config)
    assert len(plan.kernels) == 1 + (config == "SK2") and UNITS[target] in plan.config
    check(GATED, normal(rng, 70, 136), normal(rng, 2 * 72, 136), target=target, config=config)


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize(("a", "p"), [(1, 32), (32, 1), (1, 48)])
def test_two_column_epilogues_and_several_gemms(rng, target, a, p):
    w = normal(rng, 3 * a * 2 * p + 72, 64)
    arguments = normal(rng, 150, 64), w, normal(rng, 150, a, p, dtype=F32)
    plan = check(TURNED, *arguments, H=3, target=target, options={"sm_margin": 100})
    assert len(plan.kernels) == 1 and UNITS[target] in plan.config


def test_a_config_reproduces_its_plan(rng):
    a, b = operands(rng, 16, 64, 8192)
    plan = GEMM.compile(a, b, O="f16")
    again = GEMM.with_options(config=plan.config).compile(a, b, O="f16")
    assert plan.config.count("+") == len(plan.kernels) - 1 == 1
    assert [k.key for k in again.kernels] == [k.key for k in plan.kernels]


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_batch_invariance(rng, dtype):
    a, b = operands(rng, 64, 32, 4096, dtype=dtype)
    op = GEMM.with_options(batch_invariant=True)
    np.testing.assert_array_equal(op(a[:1], b, O="f32"), op(a, b, O="f32")[:1])


def test_a_split_sum_repeats_its_bits(torch_gpu):
    a, b = (torch_gpu.randn(shape).bfloat16().cuda() for shape in [(64, 16384), (16384, 128)])
    split, invariant = GEMM.with_options(config="SK8"), GEMM.with_options(batch_invariant=True)
    first = split(a[:1], b, O="f32")
    assert all(split(a[:1], b, O="f32").equal(first) for _ in range(100))
    assert invariant(a[:1], b, O="f32").equal(invariant(a, b, O="f32")[:1])
