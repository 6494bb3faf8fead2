"""Every reduce schedule gives the reference's answer."""

import numpy as np
import pytest
from checking import BF16, F16, F32, channels_last, check, normal

import kgen

TARGETS = ["sm_90", "gfx942"]
SOFTMAX = kgen.jit("""
op softmax(x: T[M, N]) -> (y: T[M, N]) dynamic(M) {
  top[m] = max(n: x[m, n])
  e[m, n] = exp(x[m, n] - top[m])
  total[m] = sum(n: e[m, n])
  y[m, n] = e[m, n] / total[m]
}""")
RMS = kgen.jit("""
op rms(x: T[M, N], w: T[N]) -> (y: T[M, N]) dynamic(M) {
  y[m, n] = x[m, n] * rsqrt(mean(k: square(x[m, k])) + 1e-5) * w[n]
}""")
GROUPS = kgen.jit("""
op groups(x: T[N, (G, C), S], w: T[(G, C)]) -> (y: T[N, (G, C), S], spread: f32[N, G]) dynamic(N) {
  mu[n, g] = mean(c, s: x[n, g, c, s])
  spread[n, g] = var(c, s: x[n, g, c, s])
  y[n, g, c, s] = silu((x[n, g, c, s] - mu[n, g]) * rsqrt(spread[n, g] + 1e-5) * w[g, c])
}""")
EVERY = kgen.jit("""
op every(x: T[M, N]) -> (s: f32[M], a: f32[M], v: f32[M], hi: T[M], lo: T[M], at: i32[M])
    dynamic(M, N) {
  s[m] = sum(n: x[m, n]); a[m] = mean(n: x[m, n]); v[m] = var(n: x[m, n])
  hi[m] = max(n: x[m, n]); lo[m] = min(n: x[m, n]); at[m] = argmax(n: x[m, n])
}""")
ROWS = [
    None,
    "V8_U1_TX4_TY5_SP1_CL1_rows",
    "V2_U3_TX192_TY2_SP1_CL1_rows",
    "V8_U2_TX32_TY1_SP1_CL3_rows",
    "V8_U4_TX128_TY1_SP1_CL2_rows",
    "V4_U2_TX16_TY2_SP5_CL1_rows",
    "plain",
]


@pytest.mark.parametrize("config", ROWS)
def test_row_configs(rng, config):
    check(SOFTMAX, normal(rng, 7, 1000 if config != "plain" else 40), config=config)
    check(EVERY, normal(rng, 7, 1000, dtype=F32) + 3, config=config)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(3, 1), (70, 12), (5, 257), (2, 4096), (1, 70000)])
def test_row_shapes(rng, target, shape):
    check(RMS, normal(rng, *shape, dtype=BF16), normal(rng, shape[1], dtype=BF16), target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", [SOFTMAX, RMS])
def test_a_row_op_is_one_vectorized_kernel(rng, target, op):
    arguments = [normal(rng, 64, 2048), normal(rng, 2048)][: 1 + (op is RMS)]
    (kernel,) = check(op, *arguments, target=target).kernels
    assert "kg_load<kg_vec<kg_f16, 8>>" in kernel.source
    assert "kg_load<kg_f16>" not in kernel.source


@pytest.mark.parametrize(
    "config",
    [
        None,
        "V8_U2_TX5_TY12_SP1_CL1_columns",
        "V8_U8_TX10_TY16_SP1_CL1_columns",
        "V8_U2_TX15_TY4_SP1_CL4_columns",
        "V8_U2_TX10_TY8_SP6_CL1_columns",
        "V2_U1_TX5_TY1_SP1_CL2_columns",
        "V1_U4_TX64_TY2_SP3_CL1_rows",
    ],
)
def test_group_configs(rng, config):
    x = channels_last(normal(rng, 2, 80, 100) + F16(2))
    check(GROUPS, x, normal(rng, 80), G=8, config=config)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("groups", "channels", "pixels"),
    [(1, 24, 9), (3, 9, 35), (16, 16, 64), (4, 240, 1), (2, 6, 5000)],
)
def test_group_shapes(rng, target, layout, groups, channels, pixels):
    x = layout(normal(rng, 2, channels, pixels, dtype=F32))
    check(GROUPS, x, normal(rng, channels, dtype=F32), G=groups, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("config", [None, "SP7", "SP1_CL1"])
def test_columns(rng, target, config):
    check(EVERY, normal(rng, 300, 72).T + F16(1), target=target, config=config)


@pytest.mark.parametrize("config", ROWS[:2] + ROWS[-2:])
def test_special_values(rng, config):
    x = normal(rng, 5, 300, dtype=F32)
    x[0, [7, 200]] = np.nan
    x[1, [0, 150]] = np.inf
    x[2, :] = -np.inf
    x[3, [299, 31, 100]] = 9
    check(EVERY, x, config=config)
    check(EVERY, x[:, :0], config=config)


@pytest.mark.parametrize("config", ROWS[:-1])
def test_constant_data_is_exact(config):
    x = np.full((3, 999), 1234.567, F32)
    _, mean, variance, *_ = EVERY.with_options(config=config)(x)
    assert (mean == x[0, 0]).all() and (variance == 0).all()


def test_an_outlier_in_front_costs_no_accuracy(rng):
    x = normal(rng, 2, 8192, dtype=F32) + 5
    x[:, 0] = 3000
    check(EVERY, x)


@pytest.mark.parametrize("config", [None, "SP3", "CL2", "plain"])
def test_bounds(rng, config):
    op = kgen.jit("""
    op clipped(x: f32[M, I, J], rows: i32[M], columns: i64[]) -> (y: f32[M], z: i32[M]) {
      y[m] = mean(i < rows[m], j < columns[]: x[m, i, j])
      z[m] = argmax(j, i < rows[m]: x[m, i, j])
    }""")
    rows = np.array([0, 3, 40, 99, -2], np.int32)
    check(op, normal(rng, 5, 40, 16, dtype=F32) + 1, rows, np.array(11), config=config)


def test_threads_that_only_fill_a_warp_read_nothing(rng):
    op = kgen.jit("""
    op waves(u: f32[A, B], w: f32[C]) -> (y: f32[A]) dynamic(A, C) {
      y[a] = sum(b, c: sin(u[a, b] * w[c]))
    }""")
    config = "V2_U1_TX5_TY4_SP1_CL1_columns"
    check(op, normal(rng, 9, 10, dtype=F32), normal(rng, 4, dtype=F32), config=config)


STACKED = kgen.jit("""
op stacked(x: T[N, (G, C), S], w: T[(G, C)]) -> (y: T[N, (G, C), S], z: f32[(G, C)]) dynamic(N) {
  column[n, g, c] = sum(s: x[n, g, c, s])
  spread[n, g, c] = var(s: x[n, g, c, s])
  group[n, g] = mean(c: column[n, g, c] * w[g, c] + spread[n, g, c])
  y[n, g, c, s] = x[n, g, c, s] * group[n, g]
  z[g, c] = sum(n: column[n, g, c])
}""")


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("sm_90", None),
        ("gfx942", None),
        ("sm_90", "V8_U2_TX5_TY12_SP1_CL1_columns+"),
        ("sm_90", "V8_U4_TX15_TY8_SP1_CL4_columns+"),
        ("sm_90", "plain"),
    ],
)
def test_sums_of_columns_and_of_groups_share_a_kernel(rng, target, config):
    x = channels_last(normal(rng, 3, 80, 100, dtype=F32))
    plan = check(STACKED, x, normal(rng, 80, dtype=F32), G=8, target=target, config=config)
    assert len(plan.kernels) == 2
    assert plan.ir.count("kg.load %arg0[%n, %g, %c, %s]") == 1


@pytest.mark.parametrize("config", ["SP2", "V8_U2_TX8_TY16_SP2_CL1_columns++"])
def test_a_config_for_separate_kernels_keeps_them_separate(rng, config):
    x = channels_last(normal(rng, 3, 80, 100, dtype=F32))
    plan = check(STACKED, x, normal(rng, 80, dtype=F32), G=8, config=config)
    assert plan.ir.count("kg.load %arg0[%n, %g, %c, %s]") == 2
