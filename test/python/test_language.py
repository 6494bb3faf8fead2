"""What the language means, against NumPy."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
from evaluators import EVALUATORS, assert_close, interpreted, wide

import kgen

NAN, INF = math.nan, math.inf


@pytest.fixture(params=EVALUATORS)
def jit(request):
    return kgen.jit if request.param == "emulator" else lambda text: interpreted(kgen.jit(text))


def f32(*values):
    return np.array(values, np.float32)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_functions(jit, rng):
    erf = np.vectorize(math.erf)
    x = normal(rng, 37)
    v = wide(x)
    cases = {
        "-x + 2 * x - x / 3": v * 2 / 3,
        "maximum(x, 0.5) + minimum(x, -1)": np.maximum(v, 0.5) + np.minimum(v, -1),
        "sqrt(abs(x)) + rsqrt(square(x) + 1)": np.abs(v) ** 0.5 + (v * v + 1) ** -0.5,
        "exp(x) + log(abs(x)) + pow(2, x)": np.exp(v) + np.log(np.abs(v)) + 2**v,
        "sin(x) + 2 * cos(x) + 3 * tanh(x)": np.sin(v) + 2 * np.cos(v) + 3 * np.tanh(v),
        "erf(identity(x)) + sigmoid(x) + relu(x)": erf(v) + sigmoid(v) + np.maximum(v, 0),
        "silu(x)": v * sigmoid(v),
        "gelu(x)": v * (1 + erf(v / 2**0.5)) / 2,
        "gelu_tanh(x)": v * (1 + np.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3))) / 2,
        "where(x > 1 or not x >= -1 and x != 0, x, -inf)": np.where(np.abs(v) > 1, v, -INF),
        "(x < 0) + 2 * (x <= x) + 4 * (x == 0)": (v < 0) + 2.0,
    }
    text = "".join(f"fn case{i}(x) = {case}\n" for i, case in enumerate(cases))
    body = "; ".join(f"y[{i}, n] = case{i}(x[n])" for i in range(len(cases)))
    found = jit(f"{text}op f(x: f32[N]) -> (y: f32[{len(cases)}, N]) {{ {body} }}")(x)
    for row, expected in zip(found, cases.values(), strict=True):
        assert_close(row, expected)


def test_integers(jit):
    op = jit("""
        op f(a: i8[N], big: i64[], k: i32 = 3) -> (dot: i32[], y: i64[N], z: f32[N], w: i32[N]) {
          dot[] = sum(n: a[n] * a[n])
          y[n] = big[] + abs(a[n]) * k - maximum(n, 1)
          z[n] = n / N
          w[n] = a[n] * 1073741824
        }""")
    a = np.array([-128, 127, 5, -1], np.int8)
    dot, y, z, w = op(a, np.array(2**60))
    assert dot == 128**2 + 127**2 + 26
    assert y.tolist() == [2**60 + each for each in (383, 380, 13, 0)]
    assert z.tolist() == [0, 0.25, 0.5, 0.75]
    assert w.tolist() == [0, -(2**30), 2**30, -(2**30)]


def test_casts_round_to_even_and_saturate(jit):
    op = jit("""
        op f(x: f32[N]) -> (y: f32[4, N], stored: i8[N]) {
          y[0, n] = f16(x[n]); y[1, n] = bf16(x[n]); y[2, n] = f8e4m3(x[n]); y[3, n] = i8(x[n])
          stored[n] = x[n]
        }""")
    y, stored = op(f32(0.5, 2.5, 257, 2049, -1e6, NAN))
    expected = [
        [0.5, 2.5, 257, 2048, -INF, NAN],
        [0.5, 2.5, 256, 2048, -999424, NAN],
        [0.5, 2.5, 256, 448, -448, NAN],
        [0, 2, 127, 127, -128, 0],
    ]
    np.testing.assert_array_equal(y, expected)
    assert stored.tolist() == expected[3]


def test_reductions(jit, rng):
    op = jit("""
        op f(x: T[M, *S]) -> (y: f32[5, M], at: i32[M]) {
          y[0, m] = sum(s: x[m, s]); y[1, m] = mean(s: x[m, s]); y[2, m] = var(s: x[m, s])
          y[3, m] = max(s: x[m, s]); y[4, m] = min(s: x[m, s]); at[m] = argmax(s: x[m, s])
        }""")
    x = normal(rng, 4, 300, 3)
    x[1, [7, 200], [2, 0]] = 9
    x[2, [5, 290], [1, 0]] = NAN
    x[3] = 1234.567
    y, at = op(x)
    rows = wide(x).reshape(4, -1)
    for found, reduce in zip(y, (np.sum, np.mean, np.var, np.max, np.min), strict=True):
        assert_close(found[:3], reduce(rows[:3], axis=1))
    assert at.tolist() == rows.argmax(1).tolist()
    assert (y[1, 3], y[2, 3]) == (x[3, 0, 0], 0)


def test_bounds_are_clamped_and_hide_the_rest(jit):
    op = jit("""
        op f(x: f32[N], ends: i32[M]) -> (y: f32[3, M]) {
          y[0, m] = sum(n < ends[m]: x[n]); y[1, m] = mean(n < ends[m]: x[n])
          y[2, m] = max(n < ends[m]: x[n])
        }""")
    ends = np.array([-3, 0, 2, 1000], np.int32)
    expected = [[0, 0, 3, 6], [NAN, NAN, 1.5, 2], [-INF, -INF, 2, 3]]
    np.testing.assert_allclose(op(f32(1, 2, 3), ends), expected, rtol=1e-6)
    assert op(f32(1, 2, NAN), ends)[0, 2] == 3


def test_causal_attention_with_nested_reductions(jit, rng):
    op = jit("""
        op f(q: T[S, D], k: T[S, D], v: T[S, D]) -> (y: T[S, D]) {
          score[i, j] = sum(d: q[i, d] * k[j, d]) * rsqrt(D)
          y[i, d] = (sum(j < i + 1: exp(score[i, j] - max(t < i + 1: score[i, t])) * v[j, d])
                     / sum(j < i + 1: exp(score[i, j] - max(j < i + 1: score[i, j]))))
        }""")
    q, k, v = normal(rng, 3, 9, 4)
    weights = np.tril(np.exp(wide(q) @ wide(k).T / 2))
    assert_close(op(q, k, v), weights / weights.sum(1, keepdims=True) @ v)


def test_out_of_range_gathers_and_stores(jit):
    op = jit("""
        op f(at: I[N], x: f32[L], ids: i32[L], table: inout f32[L]) -> (y: f32[N], z: i32[N]) {
          y[n] = x[at[n]]; z[n] = ids[at[n]]; table[at[n]] = n
        }""")
    table = f32(7, 7, 7)
    y, z = op(np.array([2, -1, 3, 2**32, 0]), f32(1, 2, 3), np.array([4, 5, 6], np.int32), table)
    np.testing.assert_array_equal(y, [3, NAN, NAN, NAN, 1])
    assert (z.tolist(), table.tolist()) == ([6, 0, 0, 0, 4], [4, 7, 0])


def test_later_statements_see_inout_writes(jit, rng):
    op = jit("""
        op running_mean(row: T[D], at: i32[], cache: inout T[L, D]) -> (y: T[D]) dynamic(L) {
          cache[at[], d] = row[d]
          y[d] = mean(t < at[] + 1: cache[t, d])
        }""")
    rows, cache = normal(rng, 3, 5), np.full((4, 5), NAN, np.float32)
    for at, row in enumerate(rows):
        assert_close(op(row, np.array(at, np.int32), cache), wide(rows[: at + 1]).mean(0))


def test_a_statement_reads_memory_as_it_was(jit, rng):
    x = normal(rng, 40, 40)
    expected = x.T.copy()
    jit("op transpose(x: inout f32[N, N]) { x[i, j] = x[j, i] }")(x)
    np.testing.assert_array_equal(x, expected)


def test_calls_round_their_results(jit, rng):
    op = jit("""
        op quarter(x: f32[*S]) -> (y: bf16[*S]) { y[s] = x[s] / 4 }
        op f(x: f32[M, (2, N)]) -> (y: f32[M, (2, N)], z: f32[M]) dynamic(M, N) {
          y = quarter(x)
          t = quarter(x)
          z[m] = max(k: t[m, k])
        }""")
    x = normal(rng, 3, 10)
    y, z = op(x)
    expected = wide((x / 4).astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(z, expected.max(1))


def test_mlp(jit, rng):
    op = jit("""
        op mlp(x: T[M, K], w: T[(2, N), K], down: T[N, K]) -> (y: T[M, K]) dynamic(M) {
          h = swiglu(x, w)
          y = gemm(h, down)
        }
        import matmul""")
    x, w, down = normal(rng, 5, 7), normal(rng, 12, 7), normal(rng, 6, 7)
    gate, up = np.split(wide(x) @ wide(w).T, 2, axis=1)
    assert_close(op(x, w, down), gate * sigmoid(gate) * up @ down)


def test_segments_with_strides(jit, rng):
    op = jit("""
        op swap(x: T[M, (2, P)]) -> (y: T[M, (2, P)]) {
          y[m, 0, p] = x[m, 1, p]; y[m, 1, p] = x[m, 0, p]
        }
        op f(x: T[M, (2, P) + R], s: f32[R] = 2) -> (y: T[M, R + (2, P)]) dynamic(M) {
          y.0[m, r] = x.1[m, r] * s[r]
          y.1 = swap(x.0)
        }""")
    x = normal(rng, 9, 8).T[::-2]
    np.testing.assert_array_equal(op(x, P=2), np.hstack([x[:, 4:] * 2, x[:, 2:4], x[:, :2]]))


def test_a_temporary_written_in_parts_takes_the_widest_type(jit):
    op = jit("""
        op f(x: f32[N]) -> (y: f32[N]) {
          t[n, 0] = x[n] > 0; t[n, 1] = x[n]; y[n] = sum(j: t[n, j])
        }""")
    assert op(f32(-0.5, 0.25)).tolist() == [-0.5, 1.25]


def test_a_star_may_have_no_axes(jit):
    op = jit("op f(x: f32[N, *S]) -> (y: f32[N]) { y[n] = sum(s: x[n, s] + s) * S }")
    assert op(f32(1, 2)).tolist() == [1, 2]
    assert op(np.zeros((1, 2, 3), np.float32)).tolist() == [15 * 6]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_reference_decodes_every_bit_pattern(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    x = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    found = kgen.jit("op f(x: T[N]) -> (y: T[N]) { y[n] = x[n] }").reference(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, wide(x))


def test_reference_is_float64_and_writes_nothing(rng):
    op = kgen.jit("""
        op f(a: T[M, K], b: inout T[K, N]) -> (c: T[M, N]) {
          c[m, n] = 0.1 * sum(k: a[m, k] * b[k, n]); b[k, n] = 0
        }""")
    a, b = normal(rng, 2, 256, 256, dtype=np.float16)
    np.testing.assert_allclose(op.reference(a, b), 0.1 * (wide(a) @ wide(b)), rtol=0, atol=1e-13)
    assert b.any()


BOUND = """op f(x: T[M, (G, C)], w: T[M] = 1, at: I[*S] = 0, act: fn = exp, s: f32 = 1)
    -> (y: T[M, (G, C)], z: f32[*S]) { y[m, g, c] = act(x[m, g, c]) * s; z[i] = w[at[i]] }"""
X, AT = np.zeros((2, 6), np.float32), np.zeros(3, np.int32)
WIDE = np.broadcast_to(np.int8(0), (2**31, 2**31))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": None}, TypeError, "missing argument 'x'"),
        ({"x": 1.0}, TypeError, "'x'"),
        ({"x": X[0]}, ValueError, "'x' is [M, (G, C)], so it must have 2 axes, not 1"),
        ({"w": X[0]}, ValueError, "axis 0 of 'w' is 6, but must be 2; M is 2 from 'x'"),
        ({"w": AT[:2]}, TypeError, "'w' is i32, but must be f32, which T is from 'x'"),
        ({"at": X}, TypeError, "'at' is f32, but must hold integers"),
        ({"G": 4}, ValueError, "6 is not a multiple of 4; G is 4 from its keyword"),
        ({"G": 0}, ValueError, "axis 1 of 'x' is 6, but must be 0"),
        ({"G": -1}, ValueError, "size G is negative (-1)"),
        ({"G": None}, ValueError, "leave size G open; pass it by keyword, as G=..."),
        ({"at": None}, ValueError, "leave size S open"),
        ({"Q": 1}, TypeError, "'Q'"),
        ({"act": "slu"}, ValueError, "'act' is 'slu', which is neither a built-in function nor"),
        ({"act": "pow"}, ValueError, "'act' is called with 1 argument, but 'pow' takes 2"),
        ({"out": (None, X)}, ValueError, "the *S axes of 'z' are [2, 6], but *S is [3] from 'at'"),
        ({"out": (np.broadcast_to(X[0], (2, 6)), None)}, ValueError, "'y' is written but overlaps"),
        ({"at": WIDE}, ValueError, "'at' is too large: it spans 2^62 bytes or more"),
        ({"at": AT.reshape((3,) + (1,) * 16)}, ValueError, "'at' has 17 axes; the limit is 16"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kgen.jit(BOUND).reference(**{"x": X, "at": AT, "G": 2, **changes})


def test_sizes_and_types_that_cannot_be_worked_out():
    op = kgen.jit("op f(x: T[P + R]) -> (y: O[R]) { y[r] = x.1[r] }")
    with pytest.raises(ValueError, match=re.escape("'x' is 6, but P + R is at least 7")):
        op.reference(X[0], P=7, O="f32")
    with pytest.raises(TypeError, match="leave type O open"):
        op.reference(X[0], P=2)
