"""What a guard or a bound keeps from a result never reaches a gradient."""

import numpy as np
import pytest
from checking import F16, F32, normal
from evaluators import EVALUATORS, assert_close, wide
from gradients import vjp_on

import kgen

pytestmark = pytest.mark.parametrize("evaluator", EVALUATORS)

X = F32([0, 0.25, 1, 4, 0, 9, 2, 0.5])
# Statements that are singular at 0, and their slope elsewhere.
GUARDED = [
    ("t[n] = log(x[n]); y[n] = where(x[n] > 0, x[n] * t[n], 0)", lambda x: np.log(x) + 1),
    ("t[n] = log(x[n]); y[n] = maximum(t[n], -9)", lambda x: 1 / x),
    ("t[n] = log(8 * x[n]); y[n] = relu(t[n])", lambda x: 1 / x),
    ("t[n] = 1 / x[n]; u[n] = 3 * t[n]; y[n] = minimum(u[n], 99)", lambda x: -3 / x**2),
    (
        "t[n] = sqrt(x[n]); y[n] = where(x[n] > 0, t[n], 0) + where(x[n] > 1, t[n], 0)",
        lambda x: (1 + (x > 1)) / (2 * np.sqrt(x)),
    ),
    ("t = root(x); y[n] = where(x[n] > 0, t[n], 0)", lambda x: 0.5 / np.sqrt(x)),
    ("t = root(x); y = floored(t)", lambda x: 0.5 / np.sqrt(x)),
]


@pytest.mark.parametrize(("statements", "slope"), GUARDED, ids=[it[0] for it in GUARDED])
def test_a_guard_in_a_later_statement_or_call(evaluator, statements, slope, tmp_path):
    (tmp_path / "guarded.kg").write_text(f"""
        op root(x: T[N]) -> (y: T[N]) {{ y[n] = sqrt(x[n]) }}
        op floored(x: T[N]) -> (y: T[N]) {{ y[n] = maximum(x[n], 1e-3) }}
        op f(x: T[N]) -> (y: T[N]) {{ {statements} }}""")
    expected = np.zeros(8)
    expected[X > 0] = 2 * slope(wide(X[X > 0]))
    found = vjp_on(kgen.load(tmp_path / "guarded.kg").f, evaluator)(X, np.full(8, 2, F32))
    assert_close(found, expected, F32)


def test_an_unguarded_use_keeps_its_infinite_slope(evaluator):
    op = kgen.jit("""op f(x: T[N]) -> (y: T[N]) {
      t[n] = sqrt(x[n])
      y[n] = where(x[n] > 0, t[n], 0) + t[n]
    }""")
    np.testing.assert_array_equal(np.isfinite(vjp_on(op, evaluator)(X, X + 1)), X > 0)


def test_clipping_by_norm_with_a_row_of_zeros(evaluator, rng):
    op = kgen.jit("""op clip(x: T[M, N]) -> (y: T[M, N]) {
      length[m] = sqrt(sum(n: square(x[m, n])))
      gain[m] = 1 / length[m]
      y[m, n] = x[m, n] * minimum(gain[m], 1)
    }""")
    x, dy = normal(rng, 2, 3, 40, dtype=F32)
    x[0] = 0
    length = np.linalg.norm(wide(x[1:]), axis=1, keepdims=True)
    unit, expected = x[1:] / length, wide(dy)
    expected[1:] = (dy[1:] - unit * (unit * dy[1:]).sum(1, keepdims=True)) / length
    assert_close(vjp_on(op, evaluator)(x, dy), expected, F32)


def test_pairwise_distances_below_the_diagonal(evaluator, rng):
    op = kgen.jit("""op spread(x: T[M, D]) -> (y: T[M]) {
      distance[i, j] = sqrt(sum(d: square(x[i, d] - x[j, d])))
      y[i] = sum(j < i: distance[i, j])
    }""")
    x = normal(rng, 12, 3, dtype=F32)
    apart = wide(x)[:, None] - x
    expected = (apart / (np.linalg.norm(apart, axis=2) + np.eye(12))[..., None]).sum(1)
    assert_close(vjp_on(op, evaluator)(x, np.ones(12, F32)), expected, F32)


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("pool", ["sum(t < n[]: h[t, j])", "sum(t: where(t < n[], h[t, j], 0))"])
def test_padding_does_not_reach_the_weights_of_a_gemm(evaluator, rng, dtype, pool):
    op = kgen.jit(f"""op f(x: T[L, D], w: T[H, D], n: i32[]) -> (y: T[H]) {{
      h[t, j] = tanh(sum(d: x[t, d] * w[j, d]) / 8)
      y[j] = {pool}
    }}""")
    x, w, dy = (normal(rng, *shape, dtype=dtype) for shape in [(48, 64), (32, 64), (32,)])
    x[21:30], x[30:] = np.nan, np.inf
    dh = wide(dy) / np.cosh(wide(x[:21]) @ wide(w).T / 8) ** 2 / 8
    dx, dw = vjp_on(op, evaluator)(x, w, np.array(21, np.int32), dy)
    assert not dx[21:].any()
    assert_close(dx[:21], dh @ wide(w), dtype)
    assert_close(dw, dh.T @ wide(x[:21]), dtype)


MASKS = [
    "keep[t] > 0",
    "t < 21 and h[t, j] > -99",
    "not (t >= 21 or h[t, j] < -99)",
    "x[t, 0] == x[t, 0]",
    "h[t, j] == h[t, j]",
    "sum(d: keep[t] * w[j, d] * w[j, d]) > 0",
]


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("condition", MASKS)
def test_any_mask_keeps_padding_from_the_weights_of_a_gemm(evaluator, rng, dtype, condition):
    op = kgen.jit(f"""op f(x: T[L, D], w: T[H, D], keep: T[L]) -> (y: T[L, H]) {{
      h[t, j] = sum(d: x[t, d] * w[j, d])
      y[t, j] = where({condition}, h[t, j], 0)
    }}""")
    x, w, dy = (normal(rng, *shape, dtype=dtype) for shape in [(48, 64), (32, 64), (48, 32)])
    x[21:] = np.nan
    dx, dw, _ = vjp_on(op, evaluator)(x, w, (np.arange(48) < 21).astype(dtype), dy)
    assert not dx[21:].any()
    assert_close(dw, wide(dy[:21]).T @ wide(x[:21]), dtype)


@pytest.mark.parametrize(
    "statements",
    [
        "t[j, n] = sqrt(x[j, n]); y[n] = t[0, n] + t[2, n]",
        "t[j, n] = sqrt(x[j, n]); u[j, n] = 2 * t[j, n]; y[n] = (u[0, n] + u[2, n]) / 2",
    ],
)
def test_a_constant_subscript_guards_the_other_elements(evaluator, statements):
    op = kgen.jit(f"op f(x: T[3, N]) -> (y: T[N]) {{ {statements} }}")
    expected = [0.5 / np.sqrt(wide(X + 1)), np.zeros(8), 0.5 / np.sqrt(wide(X + 2))]
    found = vjp_on(op, evaluator)(np.stack([X + 1, -X, X + 2]), np.ones(8, F32))
    assert_close(found, np.stack(expected), F32)


def test_a_segment_guards_the_other_segments(evaluator):
    op = kgen.jit("""op root(x: T[N]) -> (y: T[N]) { y[n] = sqrt(x[n]) }
    op head(x: T[4 + R]) -> (y: T[4]) { y[n] = x.0[n] }
    op f(x: T[N]) -> (y: T[4]) { t = root(x); y = head(t) }""")
    found = vjp_on(op, evaluator)(F32([1, 4, 16, 64, 0, -1]), np.ones(4, F32))
    assert_close(found, 0.5 * np.array([1, 1 / 2, 1 / 4, 1 / 8, 0, 0]), F32)


def test_attention_over_a_cache_whose_tail_is_nan(evaluator, rng):
    op = kgen.jit("""op attend(q: T[S, D], k: T[L, D], v: T[L, D], n: i32[]) -> (o: T[S, D]) {
      z[s, t] = sum(d: q[s, d] * k[t, d]) / 4
      p[s, t] = exp(z[s, t] - max(u < n[]: z[s, u]))
      o[s, d] = sum(t < n[]: p[s, t] * v[t, d]) / sum(u < n[]: p[s, u])
    }""")
    q, k, v, do = normal(rng, 4, 32, 16, dtype=F32)
    k[19:] = v[19:] = np.nan
    p = np.exp(wide(q) @ k[:19].T / 4)
    p /= p.sum(1, keepdims=True)
    dp = wide(do) @ v[:19].T
    dz = p * (dp - (p * dp).sum(1, keepdims=True)) / 4
    dq, dk, dv = vjp_on(op, evaluator)(q, k, v, np.array(19, np.int32), do)
    assert not dk[19:].any() and not dv[19:].any()
    for found, expected in [(dq, dz @ k[:19]), (dk[:19], dz.T @ q), (dv[:19], p.T @ do)]:
        assert_close(found, expected, F32)


def test_a_guarded_gather_out_of_range(evaluator, rng):
    op = kgen.jit("""op f(table: T[V, D], w: T[D], at: i32[M]) -> (y: T[M, D]) {
      row[m, d] = table[at[m], d] * w[d]
      y[m, d] = where(at[m] >= 0, row[m, d], 0)
    }""")
    table, dy = normal(rng, 2, 3, 16, dtype=F32)
    dw = vjp_on(op, evaluator)(table, table[0], np.int32([2, -100, 0]), dy, wrt="w")
    assert_close(dw, wide(table[2]) * dy[0] + wide(table[0]) * dy[2], F32)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_an_infinite_gradient_stays_within_its_rows_bound(evaluator, dtype):
    op = kgen.jit("""op f(x: T[M, K], w: T[N, K], ends: i32[M]) -> (y: T[M, N]) {
      y[m, n] = sum(k < ends[m]: x[m, k] * w[n, k])
    }""")
    x, dy, ends = np.ones((16, 32), dtype), np.ones((16, 16), dtype), np.int32([0, 3] + [32] * 14)
    dy[:2] = np.inf
    found = vjp_on(op, evaluator)(x, x, ends, dy, wrt="w")
    np.testing.assert_array_equal(found, np.tile([np.inf] * 3 + [14] * 29, (16, 1)))
