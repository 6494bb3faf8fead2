"""Packed operands are decoded inside the GEMM, and groups of terms are scaled at promotion."""

import ml_dtypes
import numpy as np
import pytest
from checking import normal
from test_im2col import on_gpu

import kgen

WORDS = "x: T[M, (G, C, 8)], w: i32[N, (G, C)], s: T[N, G]"
BYTES = "x: T[M, (G, C, 2)], w: u8[N, (G, C)], s: T[N, G]"
NIBBLE = "((w[n, g, c] >> 4 * j) & 15)"
X = "x[m, g, c, j]"
# The parameters, the sum, the weights' shape for 72 x 256, and whether pairs are decoded.
TEXTS = {
    "scaled in the cast": (WORDS, f"sum(g, c, j: {X} * T(({NIBBLE} - 8) * s[n, g]))", 32, True),
    "scaled after": (WORDS, f"sum(g: s[n, g] * sum(c, j: {X} * T({NIBBLE} - 8)))", 32, True),
    "scaled last": (WORDS, f"sum(g, c, j: {X} * ({NIBBLE} - 8) * s[n, g])", 32, True),
    "no cast": (WORDS, f"sum(g, c, j: (({NIBBLE} - 8) * s[n, g]) * {X})", 32, True),
    "signed": (
        WORDS,
        f"sum(g, c, j: {X} * T((w[n, g, c] << 28 - 4 * j >> 28) * s[n, g]))",
        32,
        True,
    ),
    "float zero": (WORDS, f"sum(g, c, j: {X} * T({NIBBLE} * s[n, g] + s[n, 0]))", 32, True),
    "high first": (
        BYTES,
        f"sum(g, c, j: {X} * T((where(j == 0, w[n, g, c] // 16, w[n, g, c] % 16) - 8) * s[n, g]))",
        128,
        True,
    ),
    "halves": (
        "x: T[M, (G, 2, C)], w: u8[N, (G, C)], s: T[N, G]",
        f"sum(g, j, c: x[m, g, j, c] * T(({NIBBLE} - 8) * s[n, g]))",
        128,
        True,
    ),
    "2 bits": (
        "x: T[M, (G, C, 4)], w: u8[N, (G, C)], s: T[N, G]",
        f"sum(g, c, j: {X} * T((((w[n, g, c] >> 2 * j) & 3) - 1) * s[n, g]))",
        64,
        True,
    ),
    "8 bits": (
        "x: T[M, (G, C)], w: i8[N, (G, C)], s: T[N, G]",
        "sum(g, c: x[m, g, c] * T(w[n, g, c] * s[n, g]))",
        256,
        True,
    ),
    "e2m1": (BYTES, f"sum(g, c, j: {X} * T(e2m1(w[n, g, c] >> 4 * j) * s[n, g]))", 128, True),
    "e2m1 in words": (WORDS, f"sum(g: sum(c, j: {X} * T(e2m1({NIBBLE}))) * s[n, g])", 32, True),
    "f32 scale": (WORDS, f"sum(g, c, j: {X} * T(({NIBBLE} - 8) * sqrt(s[n, g])))", 32, True),
    "one axis": (
        "x: T[M, K], w: i32[N, C], s: T[N, G]",
        "sum(k: x[m, k] * T((((w[n, k // 8] >> 4 * (k % 8)) & 15) - 8) * s[n, k // 128]))",
        32,
        True,
    ),
    "codebook": (BYTES, f"sum(g, c, j: {X} * T(s[{NIBBLE}, 1] * s[n, g]))", 128, True),
    "f32 codebook": (WORDS, f"sum(g, c, j: {X} * T(sqrt(s[{NIBBLE} + 3, 0]) * s[n, g]))", 32, True),
    "codebook, high first": (
        BYTES,
        f"sum(g: s[n, g] * sum(c, j: {X} * s[(w[n, g, c] >> 4 - 4 * j) & 15, 0]))",
        128,
        True,
    ),
    "codebook in halves": (
        "x: T[M, (G, 2, C)], w: u8[N, (G, C)], s: T[N, G]",
        f"sum(g, j, c: x[m, g, j, c] * T(s[{NIBBLE}, 1] * s[n, g]))",
        128,
        True,
    ),
    "odd numbers": (
        "x: T[M, (G, C, 4)], w: u8[N, (G, C)], s: T[N, G]",
        f"sum(g, c, j: {X} * T((2 * ((w[n, g, c] >> 2 * j) & 3) - 3) * s[n, g]))",
        64,
        True,
    ),
    "signs": (
        "x: T[M, (G, C, 8)], w: u8[N, (G, C)], s: T[N, G]",
        f"sum(g, c, j: {X} * (2 * ((w[n, g, c] >> j) & 1) - 1)) * s[n, 0]",
        32,
        True,
    ),
    "squares": (BYTES, f"sum(g, c, j: {X} * T(square({NIBBLE}) / s[n, g]))", 128, False),
}
LOOKED_UP = {name for name in TEXTS if "codebook" in name or "e2m1" in name}
LOOKED_UP |= {"odd numbers", "signs"}
SCALED_IN_F32 = {"f32 codebook", "codebook, high first", "e2m1 in words", "signs"}
MXFP4 = """op f(x: T[M, (G, 16, 2)], w: u8[N, (G, 16)], s: u8[N, G]) -> (y: f32[M, N]) {
  y[m, n] = sum(g, c, j: x[m, g, c, j] * T(e2m1(w[n, g, c] >> 4 * j) * exp2(s[n, g] - 127)))
}"""
BLOCKS = """op f(a: T[M, (G, C)], b: T[(N, 32), (G, C)], p: f32[M, G], q: f32[N, G])
    -> (y: bf16[M, (N, 32)]) dynamic(M) {
  y[m, n, i] = sum(g: sum(c: a[m, g, c] * b[n, i, g, c]) * p[m, g] * q[n, g])
}"""


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "gpu" and request.getfixturevalue("gpu").target != "sm_90":
        pytest.skip("needs wgmma")
    return on_gpu if request.param == "gpu" else None


def check(run, op, *arrays, **sizes):
    wanted = op.reference(*arrays, **sizes)
    found = (run(op, *arrays, **sizes)[0] if run else op(*arrays, **sizes)).astype(np.float64)
    assert np.linalg.norm(found - wanted) < 2.5e-3 * np.linalg.norm(wanted)
    return op.compile(*arrays, **sizes)


def packed(name, rng, dtype=np.float16, rows=5, groups=2):
    parameters, total, width, _ = TEXTS[name]
    kind = {"i32": np.int32, "u8": np.uint8, "i8": np.int8}[
        parameters.split("w: ")[1].split("[")[0]
    ]
    limits = np.iinfo(kind)
    w = rng.integers(limits.min, limits.max, (72, width), kind, endpoint=True)
    s = rng.uniform(0.5, 2, (72, groups)).astype(dtype)
    op = kgen.jit(f"op f({parameters}) -> (y: f32[M, N]) dynamic(M) {{ y[m, n] = {total} }}")
    return op, (normal(rng, rows, 256).astype(dtype), w, s)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", TEXTS)
def test_each_spelling_is_decoded_in_registers(name, dtype, run, rng):
    op, arrays = packed(name, rng, dtype)
    plan = check(run, op, *arrays)
    assert plan.config.endswith("wgmma") and plan.workspace_bytes == 0
    source = plan.kernels[0].source
    assert ("= kg_pair_fma(" in source) == (TEXTS[name][3] and name not in SCALED_IN_F32)
    assert ("= kg_look_up<" in source) == (name in LOOKED_UP)


@pytest.mark.parametrize(
    "config",
    ["BK64_BM64", "BK256_BN8", "BK128_SK2", "BN32_CL2", "BK64_PP1", "nW12_BM192", "nW16_BM256"],
)
@pytest.mark.parametrize("name", ["scaled in the cast", "e2m1 in words"])
def test_schedules_with_groups_of_32(name, config, run, rng):
    op, arrays = packed(name, rng, rows=37, groups=8)
    check(run, op.with_options(config=f"{config}_wgmma"), *arrays)


@pytest.mark.parametrize("target", ["sm_80", "sm_75", "gfx942", "gfx1201"])
@pytest.mark.parametrize("name", ["scaled in the cast", "scaled after"])
def test_other_chips_store_no_decoded_copy(name, target, rng):
    op, arrays = packed(name, rng, rows=130)
    assert check(None, op.with_options(target=f"emu:{target}"), *arrays).workspace_bytes == 0


def test_a_scale_at_the_end_of_bf16s_range_keeps_the_sum_finite(rng):
    op, (x, w, s) = packed("no cast", rng, ml_dtypes.bfloat16)
    check(None, op, (x * 2.0**125).astype(x.dtype), w, (s * 2.0**-120).astype(s.dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_mxfp4_is_exact_at_every_exponent_that_stays_finite(dtype, run):
    op = kgen.jit(MXFP4)
    powers = np.arange(141 if dtype == np.float16 else 253, dtype=np.uint8)
    codes = np.arange(64) % 16
    w = np.tile(codes[::2] + 16 * codes[1::2], (len(powers), 1)).astype(np.uint8)
    arrays = np.eye(64, dtype=dtype), w, np.repeat(powers[:, None], 2, 1)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    wanted = np.outer(sizes, 2.0 ** (powers - 127.0)).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(run(op, *arrays)[0] if run else op(*arrays), wanted)
    assert "= kg_pair_fma(" in op.compile(*arrays).kernels[0].source


def test_mxfp4_overflows_as_written():
    op = kgen.jit(MXFP4)
    x, w = np.ones((1, 64), np.float16), np.uint8([[0x11] * 32, [0] * 32])
    np.testing.assert_array_equal(op(x, w, np.full((2, 2), 150, np.uint8)), [[np.inf, 0]])


def blocks(rng, dtype, size):
    a, b = (normal(rng, rows, 3 * size).astype(dtype) for rows in (70, 96))
    return a, b, *(rng.uniform(0.5, 2, (rows, 3)).astype(np.float32) for rows in (70, 3))


@pytest.mark.parametrize("size", [32, 128, 256])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fn])
def test_block_scales_make_one_kernel(dtype, size, run, rng):
    plan = check(run, kgen.jit(BLOCKS).with_options(config="SK1"), *blocks(rng, dtype, size))
    assert len(plan.kernels) == 1 and plan.config.endswith("wgmma")


@pytest.mark.parametrize("config", ["BM256_nW8", "BM128_PP1", "BM128_nW4"])
def test_block_scales_on_one_slab_of_rows_at_a_time(config, run, rng):
    a, b = (normal(rng, rows, 384).astype(ml_dtypes.float8_e4m3fn) for rows in (300, 160))
    p, q = (rng.uniform(0.5, 2, (rows, 3)).astype(np.float32) for rows in (300, 5))
    check(run, kgen.jit(BLOCKS).with_options(config=f"{config}_BN128_wgmma"), a, b, p, q)


@pytest.mark.parametrize("powers", [(-75, -62), (100, 30)])
def test_scales_whose_product_leaves_f32_are_applied_in_turn(powers, run, rng):
    a, b, p, q = blocks(rng, ml_dtypes.bfloat16, 64)
    a = (a.astype(np.float64) * 2.0 ** (-0.7 * sum(powers))).astype(a.dtype)
    check(run, kgen.jit(BLOCKS), a, b, p * 2.0 ** powers[0], q * 2.0 ** powers[1])


@pytest.mark.parametrize("target", ["sm_89", "sm_75", "gfx942", "gfx950", "gfx1100"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_block_scales_on_other_chips(dtype, target, rng):
    op = kgen.jit(BLOCKS).with_options(target=f"emu:{target}", config="SK1")
    assert len(check(None, op, *blocks(rng, dtype, 32)).kernels) == 1


E4M3 = ml_dtypes.float8_e4m3fn
FLAT = "sum(k: (a[m, k] * p[m, k // 64]) * (b[n, k] * q[n // 32, k // 64]))"
SCALED_LAST = "sum(k: a[m, k] * b[n, k] * p[m, k // 64] * q[n // 32, k // 64])"
GROUPED = "sum(g: sum(c: a[m, g, c] * b[n, g, c]) * p[m, g] * q[n >> 5, g])"


def scaled(total, rng, dtype):
    depth = "(G, 64)" if "g:" in total else "K"
    op = kgen.jit(f"""op f(a: A[M, {depth}], b: B[N, {depth}], p: f32[M, G], q: f32[C, G])
        -> (y: bf16[M, N]) {{ y[m, n] = {total} }}""")
    a, b, p, q = blocks(rng, np.float32, 64)
    return op, (a * 20).astype(dtype), (b[:88] * 20).astype(dtype), p, q


@pytest.mark.parametrize("dtype", [E4M3, np.int8, np.float16])
@pytest.mark.parametrize(
    "total",
    [FLAT, GROUPED, SCALED_LAST, "sum(k: q[n // 32, k // 64] * a[m, k] * p[m, k >> 6] * b[n, k])"],
)
def test_each_spelling_of_block_scales_uses_tensor_cores(total, dtype, run, rng):
    op, *arrays = scaled(total, rng, dtype)
    plan = check(run, op, *arrays)
    assert plan.config.endswith("wgmma") and plan.workspace_bytes < 2**16


@pytest.mark.parametrize("powers", [(118, -118), (-118, 118), (-70, -60)])
def test_scales_leave_their_operands_without_overflow(powers, run, rng):
    op, a, b, p, q = scaled(FLAT, rng, E4M3)
    check(run, op, a, b, p * 2.0 ** powers[0], q * 2.0 ** powers[1])


@pytest.mark.parametrize("power", [0, -125])
def test_fp8_weights_with_block_scales_beside_bf16(power, run, rng):
    op, _, b, p, q = scaled("sum(k: a[m, k] * (b[n, k] * q[n // 32, k // 64]))", rng, E4M3)
    a = (normal(rng, 70, 192, dtype=np.float32) * 2.0**-power / 8).astype(ml_dtypes.bfloat16)
    b = (b.astype(np.float32) / 4096).astype(E4M3)
    assert "wgmma" in check(run, op, a, b, p, q * 2.0**power).config


def test_a_divided_subscript_costs_no_more_scales_than_a_split_axis():
    def loads(op, width):
        shapes = [(4096, 4096, "f8e4m3")] * 2 + [(4096, 64, "f32"), (width, 64, "f32")]
        plan = op.with_options(target="sm_90", config="BM128_BN64").compile(
            *(kgen.spec(it[:2], it[2]) for it in shapes)
        )
        return plan.kernels[0].source.count("= kg_load<float>(")

    divided, *_ = scaled(GROUPED, np.random.default_rng(0), E4M3)
    assert 0 < loads(divided, 128) == loads(kgen.jit(BLOCKS), 128)


def test_one_rows_scale_does_not_change_how_anothers_is_applied(run, rng):
    op, a, b, p, q = scaled(SCALED_LAST, rng, E4M3)
    p, q = p * 2.0**120, q * 2.0**-110
    p[8] = q[1] = 0
    check(run, op.with_options(config="BN32"), a, b, p, q)


def test_block_scales_are_batch_invariant(rng):
    a, b, p, q = blocks(rng, E4M3, 128)
    op, p[8] = kgen.jit(BLOCKS.replace("bf16", "f32")).with_options(batch_invariant=True), 0
    results = [op.with_options(config=it)(a, b, p, q)[:1] for it in ("BN32_wgmma", "BN192_wgmma")]
    for result in results:
        np.testing.assert_array_equal(result, op(a[:1], b, p[:1], q))
