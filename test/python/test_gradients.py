"""op.vjp on each feature of the language, against central differences of the float64 reference."""

import re

import numpy as np
import pytest
from evaluators import EVALUATORS, assert_close, wide
from gradients import assert_gradients, vjp_on

import kgen


@pytest.fixture(params=EVALUATORS)
def evaluator(request):
    return request.param


def elementwise(*values):
    body = "; ".join(f"y[{row}, n] = {value}" for row, value in enumerate(values))
    named = re.sub(r"\b([ab])\b", r"\1[n]", body)
    return f"op f(a: T[N], b: T[N]) -> (y: T[{len(values)}, N]) {{ {named} }}"


# Each program with the shapes of its inputs, which lie between 0.5 and 1.5, and its keywords.
PROGRAMS = {
    "arithmetic": (
        elementwise("a * b - a / b + -b", "square(a - b)", "pow(a, b)", "sqrt(a) * rsqrt(b)"),
        [(9,), (9,)],
        {},
    ),
    "functions": (
        elementwise("exp(a) * log(b)", "sin(a) + cos(b)", "tanh(a) * erf(b)", "sigmoid(a - b)"),
        [(9,), (9,)],
        {},
    ),
    "activations": (
        elementwise("silu(a - 1)", "gelu(b - 1)", "gelu_tanh(a - b)", "relu(a - b)"),
        [(9,), (9,)],
        {},
    ),
    "choices": (
        elementwise(
            "maximum(a, b) + 3 * minimum(a, b)",
            "abs(a - b) * (a < b)",
            "where(a > 1 and not b > 1, sqrt(a - 1), b)",
        ),
        [(12,), (12,)],
        {},
    ),
    "broadcasts": (
        """op f(x: T[M, N], r: T[M], c: T[N], k: T[]) -> (y: T[M, N], z: T[M, N]) dynamic(M) {
          y[m, n] = (x[m, n] - r[m]) / c[n] * k[] + m * n
          z[m, n] = r[m] + sum(i: k[] + 0 * c[i])
        }""",
        [(3, 10), (3,), (10,), ()],
        {},
    ),
    "reductions": (
        """op f(x: T[M, *S]) -> (y: T[M, 5], at: i32[M]) {
          y[m, 0] = sum(s: square(x[m, s])); y[m, 1] = mean(s: exp(x[m, s]))
          y[m, 2] = var(s: log(x[m, s])); y[m, 3] = max(s: x[m, s]); y[m, 4] = min(s: x[m, s])
          at[m] = argmax(s: x[m, s])
        }""",
        [(2, 3, 4)],
        {},
    ),
    "causal attention": (
        """op f(q: T[S, D], k: T[S, D], v: T[S, D]) -> (y: T[S, D]) {
          score[s, t] = sum(d: q[s, d] * k[t, d])
          peak[s] = max(t < s + 1: score[s, t])
          total[s] = sum(t < s + 1: exp(score[s, t] - peak[s]))
          y[s, d] = sum(t < s + 1: exp(score[s, t] - peak[s]) * v[t, d]) / total[s]
        }""",
        [(10, 3)] * 3,
        {},
    ),
    "constant subscripts and a diagonal": (
        """op f(x: T[N, N]) -> (y: T[N]) {
          t[0, n] = x[n, n] * x[3, n]
          t[1, n] = square(t[0, n]) + x[0, 1]
          y[n] = sum(j: t[j, n]) * t[1, 2]
        }""",
        [(11, 11)],
        {},
    ),
    "a result that is read": (
        "op f(x: T[N]) -> (y: T[N], z: T[]) { y[n] = exp(x[n]); z[] = sum(n: y[n] * x[n]) }",
        [(10,)],
        {},
    ),
    "a segment and a tensor that are not read": (
        """op f(x: T[M, P + (2, R)], unused: T[M]) -> (y: T[M, R]) {
          y[m, r] = x.1[m, 0, r] * x.1[m, 1, r]
        }""",
        [(3, 10), (3,)],
        {"P": 4},
    ),
    "views that overlap": (
        """op halves(x: T[M, (2, N)]) -> (y: T[M, N]) { y[m, n] = x[m, 0, n] * sin(x[m, 1, n]) }
        op cube(x: T[M, K]) -> (y: T[M, K]) { y[m, k] = square(x[m, k]) * x[m, k] }
        op f(x: T[M, P + R]) -> (a: T[M, N], b: T[M, P], c: T[M, N]) dynamic(M) {
          a = halves(x); b = cube(x.0); h = cube(x); c = halves(h)
        }""",
        [(3, 8)],
        {"P": 3, "N": 4},
    ),
    "scalars, functions and an omitted tensor": (
        """fn bump(v) = v * exp(-v)
        op f(x: T[N], w: T[N] = 2, gain: f32 = 1, act: fn = relu) -> (y: T[N]) {
          y[n] = act(x[n] * w[n]) * gain
        }""",
        [(9,)],
        {"gain": 0.5, "act": "bump"},
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_differences(evaluator, rng, name):
    source, shapes, keywords = PROGRAMS[name]
    inputs = [np.asarray(rng.random(shape) + 0.5, np.float32) for shape in shapes]
    assert_gradients(kgen.jit(source), evaluator, rng, inputs, **keywords)


def test_gathers_add_up_and_skip_what_is_out_of_range(evaluator, rng):
    op = kgen.jit("op f(t: T[L, D], at: i64[N]) -> (y: T[N, D]) { y[n, d] = t[at[n], d] }")
    at, dy = np.array([2, 0, 2, 7, -1]), rng.random((5, 3), np.float32)
    expected = np.zeros((4, 3))
    np.add.at(expected, at[:3], wide(dy[:3]))
    assert_close(vjp_on(op, evaluator)(np.zeros((4, 3), np.float32), at, dy), expected)


@pytest.mark.parametrize("bound", [-1, 5, 99])
def test_what_lies_past_a_bound_has_no_effect(evaluator, rng, bound):
    op = kgen.jit("""op f(x: T[L], w: T[], n: i32[]) -> (y: T[]) {
      y[] = mean(t < n[]: square(x[t]) * w[]) + var(t < n[]: x[t])
    }""")
    x, count = rng.random(12, np.float32), min(max(bound, 0), 12)
    x[count:] = np.nan
    one = np.ones((), np.float32)
    dx, dw = vjp_on(op, evaluator)(x, one, np.array(bound, np.int32), one)
    seen, expected = wide(x[:count]), np.zeros(12)
    expected[:count] = (4 * seen - 2 * seen.sum() / max(count, 1)) / max(count, 1)
    assert_close(dx, expected)
    assert_close(dw, np.array((seen**2).sum() / max(count, 1)))


def test_ties(evaluator):
    op = kgen.jit("""op f(x: T[N], z: T[N]) -> (y: T[N], top: T[]) {
      y[n] = relu(z[n]) + abs(z[n]) + pow(z[n], 0); top[] = max(n: x[n])
    }""")
    x, ones = np.array([1, 3, 3], np.float32), np.ones(3, np.float32)
    dx, dz = vjp_on(op, evaluator)(x, 0 * ones, ones, np.ones((), np.float32))
    assert (dx.tolist(), dz.tolist()) == ([0, 1, 0], [0, 0, 0])


def test_casts_pass_gradients_on_unless_to_integers(evaluator):
    op = kgen.jit("op f(x: f32[N]) -> (y: f32[N]) { y[n] = square(bf16(x[n])) + i32(x[n]) }")
    dx = vjp_on(op, evaluator)(np.array([1.001, 257], np.float32), np.ones(2, np.float32))
    assert dx.tolist() == [2, 512]


@pytest.mark.parametrize("act", ["silu", "gelu", "gelu_tanh", "sigmoid"])
def test_activations_at_the_extremes(evaluator, act):
    op = kgen.jit("op f(x: T[N], act: fn) -> (y: T[N]) { y[n] = act(x[n]) }")
    x = np.array([-3e38, -1e4, -89, 0, 89, 1e4, 3e38, np.nan], np.float32)
    dx = vjp_on(op, evaluator)(x, act, np.full(8, 4, np.float32))
    expected = [0, 0, 0, 1, 0, 0, 0] if act == "sigmoid" else [0, 0, 0, 2, 4, 4, 4]
    np.testing.assert_allclose(dx, [*expected, np.nan], atol=1e-6)


PAIR = """op pair(x: T[M, N], w: U[N] = 1, at: i32[] = 0, eps: f32 = 0, act: fn = identity)
    -> (y: T[M, N], total: f32[M], first: i32[M]) {
  total[m] = sum(n: x[m, n])
  y[m, n] = x[m, n] * w[n] * total[m]
  first[m] = argmax(n: x[m, n])
}"""


def test_wrt_orders_gradients_and_none_is_zero(evaluator, rng):
    x, w, dtotal = (rng.random(shape, np.float32) for shape in ((3, 10), 10, 3))
    dw, dx = vjp_on(kgen.jit(PAIR), evaluator)(x, None, dtotal, None, w=w, wrt=["w", "x"])
    assert_close(dw, np.zeros(10))
    assert_close(dx, wide(dtotal)[:, None].repeat(10, 1))


def test_a_saved_result_is_read_and_not_computed(evaluator, rng):
    x, w, dy = (rng.random(shape, np.float32) for shape in ((3, 10), 10, (3, 10)))
    vjp, wrong = vjp_on(kgen.jit(PAIR), evaluator), np.full(3, 2, np.float32)
    dw = vjp(x, w, dy, None, None, wrt="w", saved={"total": wrong})
    assert_close(dw, 2 * (wide(x) * dy).sum(0))


def test_each_gradient_has_the_type_and_axis_order_of_its_input(rng):
    op = kgen.jit("op f(a: T[M, N], b: U[M, N]) -> (y: T[M, N]) { y[m, n] = a[m, n] * b[m, n] }")
    a, b = rng.random((4, 6), np.float32), rng.random((6, 8)).astype(np.float16)[:, ::2].T
    da, db = op.vjp(a, b, np.broadcast_to(np.float32(1), (4, 6)))
    assert (da.dtype, da.strides, db.dtype, db.strides) == (a.dtype, (24, 4), b.dtype, (2, 8))
    assert_close(da, wide(b))
    assert_close(db, wide(a))


def test_gradients_are_cached_apart_from_the_forward_kernels():
    op, x = kgen.jit("op f(x: T[N]) -> (y: T[N]) { y[n] = -x[n] }"), np.ones(4, np.float32)
    (forward,), (backward,) = op.compile(x).kernels, op.vjp.compile(x, x).kernels
    assert backward.key != forward.key
    assert "vjp" in backward.key
    op.vjp(x, x)
    assert kgen.cache.stats().compiles == 2


X, SEEDS = np.zeros((2, 3), np.float16), (None, None, None)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((X, X), {}, TypeError, "then a gradient for each of its 3 results, but was given 2"),
        ((X, *SEEDS), {"wrt": "z"}, ValueError, "'wrt' names 'z', which is not a parameter of"),
        ((X, *SEEDS), {"wrt": ("x", "x")}, ValueError, "'wrt' names 'x' twice"),
        ((X, *SEEDS), {"wrt": 0}, TypeError, "'wrt' must hold names, not int"),
        ((X, *SEEDS), {"wrt": ()}, ValueError, "there is no float tensor to take the gradient of"),
        ((X, *SEEDS), {"wrt": "eps"}, TypeError, "'eps' is a scalar, and only tensors have"),
        ((X, *SEEDS), {"wrt": "act"}, TypeError, "'act' is a function, and only tensors have"),
        ((X, *SEEDS), {"wrt": "w"}, ValueError, "'w' is omitted, so it has no gradient"),
        (
            (X, None, np.zeros((), np.int32), *SEEDS),
            {"wrt": "at"},
            TypeError,
            "'at' is i32, and integers have no gradient",
        ),
        ((X, X.T, None, None), {}, ValueError, "axis 0 of 'y.grad' is 3, but must be 2"),
        ((X, X, None, np.zeros(2, np.int32)), {}, TypeError, "'first.grad' must be None, since"),
        ((X, *SEEDS), {"saved": {"x": X}}, ValueError, "'saved' names 'x', which is not a result"),
        ((X, *SEEDS), {"saved": {"y": X}}, TypeError, "'y' is f16, but only f32 results can be"),
        ((X, *SEEDS), {"saved": [X]}, TypeError, "'saved' must be a dict of results, not list"),
        ((X, *SEEDS), {"out": X.copy()}, TypeError, "a gradient takes no 'out'"),
    ],
)
def test_refusals(arguments, keywords, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kgen.jit(PAIR).vjp(*arguments, **keywords)


def test_an_op_with_an_inout_tensor_is_refused():
    op = kgen.jit("op push(x: T[N], kept: inout T[N]) { kept[n] = x[n] }")
    with pytest.raises(ValueError, match="'push' cannot be differentiated: 'kept' is inout"):
        op.vjp(X[0], X[1])
