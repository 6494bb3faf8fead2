"""Ordinary programs get plans with no cliff in them."""

import numpy as np
import pytest
from checking import BF16, F16, check, normal
from evaluators import assert_close, wide
from ml_dtypes import float8_e4m3fn

import kgen
from kgen._tune import store
from kgen._tune.case import Case, Destination

HOPPER = Destination("emu:sm_90", (132,), "the emulator")
GEMM = "op f(x: A[M, K], w: B[N, K]) -> (y: f32[M, N]) { y[m, n] = sum(k: x[m, k] * w[n, k]) }"
MLP = """op mlp(x: T[M, K], up: T[N, K], down: T[K, N]) -> (y: T[M, K]) dynamic(M) {
  h[m, n] = maximum(sum(k: x[m, k] * up[n, k]), 0)
  y[m, k] = sum(n: T(h[m, n]) * down[k, n])
}"""
RETURNS_HIDDEN = """import matmul
op f(x: T[M, K], up: T[N, K], down: T[K, N]) -> (y: T[M, K], h: T[M, N]) {
  h = linear(x, up)
  y = linear(h, down)
}"""
NORM_GEMM = """op f(x: T[M, K], w: T[N, K]) -> (y: T[M, N]) dynamic(M) {
  r[m] = rsqrt(mean(k: square(x[m, k])))
  y[m, n] = sum(k: x[m, k] * r[m] * w[n, k])
}"""


def draft(op, *arguments):
    """The config of a call on Hopper, for which nothing is compiled."""
    return Case.of(op, arguments, {})[0].workload(HOPPER).draft("")[0]


def kinds(config):
    return [part.rpartition("_")[2] for part in config.split("+")]


def nested(depth):
    """`max` and `sum` in turn over all axes but the last."""
    axes = "abcdefgh"[:depth]
    value = f"x[{', '.join(axes)}, n]"
    for level, axis in enumerate(reversed(axes)):
        value = f"{('max', 'sum')[level % 2]}({axis}: {value})"
    return kgen.jit(f"op f(x: T[{', '.join(axes.upper())}, N]) -> (y: T[N]) {{ y[n] = {value} }}")


def test_the_source_of_nested_short_reductions_grows_with_their_depth(rng):
    """Unrolled, the deeper one would be 256 times as long."""
    lengths = []
    for depth in (3, 7):
        op, x = nested(depth), normal(rng, *[4] * depth, 3, dtype=np.float32)
        lengths.append(sum(len(kernel.source) for kernel in op.compile(x).kernels))
        expected = wide(x)
        for level in range(depth):
            expected = (np.max, np.sum)[level % 2](expected, axis=-2)
        assert_close(op(x), expected)
    assert lengths[1] < 8 * lengths[0]


DECODE = """op decode(q: T[B, D], k: T[B, L, D], v: T[B, L, D]) -> (o: T[B, D]) dynamic(B, L) {
  score[b, t] = sum(d: q[b, d] * k[b, t, d]) * rsqrt(D)
  p[b, t] = exp(score[b, t] - max(u: score[b, u]))
  o[b, d] = sum(t: p[b, t] * v[b, t, d]) / sum(t: p[b, t])
}"""
POOL = "op pool(x: T[B, L, D]) -> (y: T[B, D]) dynamic(B, L) { y[b, d] = mean(t: x[b, t, d]) }"


@pytest.mark.parametrize(
    ("source", "shapes", "most"),
    [
        (DECODE, lambda b, n: [(32 * b, 128), (32 * b, n, 128), (32 * b, n, 128)], 32),
        (POOL, lambda b, n: [(b, n, 768)], 20),
    ],
    ids=["decode", "pool"],
)
def test_dynamic_sizes_share_a_few_schedules(rng, source, shapes, most):
    op, schedules = kgen.jit(source), set()
    for batch, length in zip(rng.integers(1, 33, 100), rng.integers(1, 8193, 100), strict=True):
        specs = [kgen.spec(shape, "f16") for shape in shapes(int(batch), int(length))]
        schedules |= set(enumerate(draft(op, *specs).split("+")))
    assert len(schedules) <= most


def test_neighbouring_dynamic_sizes_share_their_kernels():
    op, keys = kgen.jit(DECODE), set()
    for length in range(2601, 2700, 14):
        cache = kgen.spec((256, length, 128), "f16")
        keys.add(
            tuple(it.key for it in op.compile(kgen.spec((256, 128), "f16"), cache, cache).kernels)
        )
    assert len(keys) == 1


@pytest.mark.parametrize("rows", [1000, 4099, 16384])
def test_an_mlp_with_dynamic_rows_stays_on_wgmma(rows):
    x, up, down = (kgen.spec(it, "bf16") for it in [(rows, 4096), (11008, 4096), (4096, 11008)])
    assert kinds(draft(kgen.jit(MLP), x, up, down)) == ["wgmma", "wgmma"]


def test_a_temporary_of_odd_width_is_padded_for_tma(rng):
    x, up, down = normal(rng, 70, 264), normal(rng, 75, 264), normal(rng, 264, 80)[:, :75]
    op = kgen.jit(MLP)
    assert kinds(op.compile(x, up, down).config) == ["wgmma", "wgmma"]
    hidden = np.maximum(wide(x) @ wide(up).T, 0).astype(F16)
    assert_close(op(x, up, down), wide(hidden) @ wide(down).T)


@pytest.mark.parametrize(
    ("target", "left", "right"),
    [
        ("sm_90", BF16, np.int8),
        ("sm_90", np.int8, F16),
        ("sm_90", BF16, float8_e4m3fn),
        ("sm_90", F16, BF16),
        ("sm_80", BF16, np.int8),
        ("gfx942", BF16, np.int8),
    ],
)
def test_mixed_exact_types_use_tensor_cores(rng, target, left, right):
    x, w = (rng.uniform(-128, 128, (64, 96)).astype(dtype) for dtype in (left, right))
    op = kgen.jit(GEMM).with_options(target=f"emu:{target}")
    assert {"wgmma", "mma", "mfma16", "mfma32"} & set(kinds(op.compile(x, w).config))
    assert_close(op(x, w), wide(x) @ wide(w).T)


@pytest.mark.parametrize("clause", ["", "dynamic(M, N, K)"])
@pytest.mark.parametrize(
    ("value", "factor"),
    [
        ("mean(k: x[m, k] * w[n, k])", 1 / 96),
        ("sum(k: -(x[m, k] * w[n, k]))", -1),
        ("sum(k: -x[m, k] * w[n, k])", -1),
        ("sum(k: x[m, k] / 8 * w[n, k])", 1 / 8),
        ("mean(k: x[m, k] * (w[n, k] / sqrt(3)))", 3**-0.5 / 96),
    ],
)
def test_a_multiple_of_a_gemm_is_one_kernel_on_tensor_cores(rng, value, factor, clause):
    op = kgen.jit(
        f"op f(x: T[M, K], w: T[N, K]) -> (y: f32[M, N]) {clause} {{ y[m, n] = {value} }}"
    )
    x, w = normal(rng, 2, 128, 96, dtype=BF16)
    assert kinds(op.compile(x, w).config) == ["wgmma"]
    assert_close(op(x, w), factor * wide(x) @ wide(w).T)


def test_the_gradient_of_a_scaled_8_bit_gemm_uses_tensor_cores(rng):
    op = kgen.jit("""op f(x: bf16[M, K], w: W[N, K], s: f32[N]) -> (y: bf16[M, N]) {
      y[m, n] = sum(k: x[m, k] * w[n, k]) * s[n]
    }""")
    x, dy = normal(rng, 2, 64, 64, dtype=BF16)
    s = np.float32(rng.uniform(1e-9, 2e-9, 64))
    for dtype in (np.int8, float8_e4m3fn):
        w = rng.uniform(-128, 128, (64, 64)).astype(dtype)
        assert "fma" not in kinds(op.vjp.compile(x, w, s, dy, wrt="x").config)
        assert_close(op.vjp(x, w, s, dy, wrt="x"), (wide(dy) * s) @ wide(w))


def test_a_result_that_is_also_an_operand_is_not_copied(rng):
    op, (x, up, down) = kgen.jit(RETURNS_HIDDEN), normal(rng, 3, 64, 64)
    plan = op.compile(x, up, down)
    assert (kinds(plan.config), plan.workspace_bytes) == (["wgmma", "wgmma"], 0)
    y, h = op(x, up, down)
    assert_close(h, wide(x) @ wide(up).T)
    assert_close(y, wide(h) @ wide(down).T)


def test_a_gemm_writes_its_transpose_in_place(rng):
    op = kgen.jit("""op f(x: T[M, K], w: T[(H, D), K]) -> (y: T[H, M, D]) {
      t[m, h, d] = sum(k: x[m, k] * w[h, d, k])
      y[h, m, d] = t[m, h, d]
    }""")
    x, w = normal(rng, 2, 64, 64)
    assert len(op.compile(x, w, H=2).kernels) == 1
    assert_close(op(x, w, H=2), (wide(x) @ wide(w).T).reshape(64, 2, 32).swapaxes(0, 1))


WGMMA = "BM64_BN128_BK64_GM16_SK1_nW4_nS8_CL1_PP0_wgmma"
# What the first release planned for square bf16 arguments.
RELEASED = {
    "mlp": (MLP, 3, f"{WGMMA}+BM128_BN64_BK64_GM8_SK1_nW8_nS4_kP2_mma"),
    "copy": (RETURNS_HIDDEN, 3, f"{WGMMA}+V8_U1_nW4_map+{WGMMA}"),
    "norm": (NORM_GEMM, 2, f"V8_U8_TX16_TY8_SP1_CL1_rows+{WGMMA}"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_configs_and_tuned_results_are_accepted(name):
    source, count, config = RELEASED[name]
    op, specs = kgen.jit(source), (kgen.spec((1024, 1024), "bf16"),) * count
    assert op.with_options(config=config).compile(*specs).config == config
    key = Case.of(op, specs, {})[0].workload(HOPPER).key()
    store.write_result(key, op="f", call="-", model="-", target="-", config=config)
    assert op.compile(*specs).config == config


def test_a_released_config_for_a_scaled_gemm_gives_right_numbers(rng):
    source, _, config = RELEASED["norm"]
    x, w = normal(rng, 2, 128, 128, dtype=BF16)
    unit = wide(x) / np.sqrt(np.square(wide(x)).mean(1, keepdims=True))
    assert_close(kgen.jit(source).with_options(config=config)(x, w), unit @ wide(w).T)


def test_a_released_config_with_a_copy_gives_right_numbers(rng):
    source, _, config = RELEASED["copy"]
    x, up, down = normal(rng, 3, 128, 128)
    y, h = kgen.jit(source).with_options(config=config)(x, up, down)
    assert_close(h, wide(x) @ wide(up).T)
    assert_close(y, wide(h) @ wide(down).T)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize(
    ("operand", "is_narrow"),
    [
        ("relu(x[m, k])", True),
        ("where(k <= m, x[m, k], 0)", True),
        ("where(k <= m, x[m, k], 200)", False),
        ("abs(x[m, k])", False),
    ],
)
def test_integer_operands_that_fit_i8_use_tensor_cores(rng, target, operand, is_narrow):
    op = kgen.jit(f"""op f(x: i8[M, K], w: i8[N, K]) -> (y: i32[M, N]) {{
      y[m, n] = sum(k: {operand} * w[n, k])
    }}""")
    x, w = rng.integers(-128, 128, (2, 64, 64), np.int8)
    assert ("_fma" not in check(op, x, w, target=target).config) == is_narrow


def test_wgmma_is_refused_for_its_true_cause():
    op = kgen.jit("""op f(x: T[M, K], a: T[N, K], b: T[N, K], c: T[K, N]) -> (y: T[M, N]) {
      y[m, n] = sum(k: x[m, k] * a[n, k]) * sum(k: x[m, k] * b[n, k]) * sum(k: x[m, k] * c[k, n])
    }""")
    with pytest.raises(ValueError, match="contiguous along the same axis"):
        op.with_options(config="wgmma").compile(*[kgen.spec((128, 128), "f16")] * 4)
