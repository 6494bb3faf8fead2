"""Integer operators, u8, bool and the newer functions, against Python and NumPy."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
from checking import BF16, F16, F32, check, normal
from evaluators import EVALUATORS, assert_close, wide
from gradients import assert_gradients
from test_language import jit  # noqa: F401

import kgen

NAN, INF = math.nan, math.inf
MEANINGS = {
    "//": lambda a, b: b and a // b,
    "%": lambda a, b: b and a % b,
    "<<": lambda a, b: a << min(max(b, 0), 64),
    ">>": lambda a, b: a >> max(b, 0),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}


def wrapped(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def edges(bits):
    top = (1 << bits - 1) - 1
    return [0, 1, -1, 2, 7, -7, 8, -8, 100, bits - 1, bits, bits + 1, top, -top, -top - 1]


@pytest.mark.parametrize("bits", [32, 64])
def test_integer_operators(jit, bits):  # noqa: F811
    body = "; ".join(f"y[{at}, n] = a[n] {name} b[n]" for at, name in enumerate(MEANINGS))
    op = jit(f"op f(a: T[N], b: T[N]) -> (y: T[7, N]) {{ {body} }}")
    pairs = list(itertools.product(edges(bits), repeat=2))
    found = op(*np.array(pairs, f"int{bits}").T)
    for row, (name, meaning) in zip(found, MEANINGS.items(), strict=True):
        assert row.tolist() == [wrapped(meaning(a, b), bits) for a, b in pairs], name


def test_integer_operators_on_constants(jit):  # noqa: F811
    cases = list(itertools.product(MEANINGS, [0, -1, 1, 8, -3, 31, 32, 40]))
    lines = [f"y[{at}, n] = a[n] {name} {b}" for at, (name, b) in enumerate(cases)]
    lines += [f"z[{at}] = -2147483648 {name} {b}" for at, (name, b) in enumerate(cases)]
    op = jit(f"op f(a: i32[N]) -> (y: i32[56, N], z: i32[56]) {{ {'; '.join(lines)} }}")
    y, z = op(np.int32(edges(32)))
    expected = [[wrapped(MEANINGS[name](a, b), 32) for a in edges(32)] for name, b in cases]
    assert y.tolist() == expected and z.tolist() == [row[-1] for row in expected]


@pytest.mark.parametrize(
    "text",
    [
        "a | b ^ c & a << 1 + 1",
        "a >> 1 & 3 == c",
        "-a // 4 * b % 5 - c",
        "a & b | c < a ^ b",
        "(a < b) & (b < c) | (a == c) ^ (c > 0)",
        "a >> 2 * (c & 1) >> 1",
    ],
)
def test_precedence_is_pythons(jit, rng, text):  # noqa: F811
    op = jit(f"fn g(a, b, c) = {text}\nop f(x: i32[N, 3]) -> (y: i32[N]) {{"
             " y[n] = g(x[n, 0], x[n, 1], x[n, 2]) }")  # fmt: skip
    x = rng.integers(-9, 9, (200, 3)).astype(np.int32)
    assert op(x).tolist() == [eval(text, dict(zip("abc", row, strict=True))) for row in x.tolist()]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("x[n] // 2", r"2:15: '//' takes integers, but is given a float; .* floor\(a / b\)"),
        ("n ^ 0.5", r"2:12: '\^' takes integers.* pow\(a, b\)"),
        ("x[n] > 0 & x[n] < 1", "comparisons cannot be chained"),
        ("x[n] > 0 && x[n] < 1", "there is no '&&'; write 'and'"),
        ("e2m1(x[n])", "'e2m1' takes integers"),
        (
            "logsumexp(x[n])",
            r"'logsumexp' is a reduction, written logsumexp\(i, j < bound: value\)",
        ),
    ],
)
def test_mistakes(value, message):
    with pytest.raises(kgen.CompileError, match=message):
        kgen.jit(f"op f(x: T[N]) -> (y: T[N]) {{\n  y[n] = {value}\n}}")(np.ones(3, F32))


def test_functions(jit):  # noqa: F811
    x = F32([-2.5, -1.5, -0.5, -1e-10, 0, 1e-10, 0.5, 1.5, 2.75, 10, 2**23 + 1, INF, -INF, NAN])
    with np.errstate(all="ignore"):
        cases = {
            "floor(x[n])": np.floor(x),
            "round(x[n])": np.rint(x),
            "clamp(x[n], -1, 2.5)": np.clip(x, -1, 2.5),
            "isnan(x[n])": np.isnan(x),
            "log1p(x[n])": np.log1p(wide(x)),
            "exp2(x[n])": np.exp2(wide(x)),
            "floor(n) + round(n) + clamp(n, 3, 5) + isnan(n)": 2 * np.arange(14)
            + np.arange(14).clip(3, 5),
        }
    body = "; ".join(f"y[{at}, n] = {case}" for at, case in enumerate(cases))
    found = jit(f"op f(x: f32[N]) -> (y: f32[7, N]) {{ {body} }}")(x)
    np.testing.assert_allclose(found, list(cases.values()), rtol=3e-7)


def test_e2m1_is_the_four_bit_float(jit):  # noqa: F811
    op = jit("op f(code: u8[N]) -> (y: f32[N, 2]) { y[n, 0] = e2m1(code[n]); "
             "y[n, 1] = e2m1(code[n] >> 4) }")  # fmt: skip
    codes = np.arange(256, dtype=np.uint8)
    expected = np.stack([codes & 15, codes >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype(F32)
    assert op(codes).astype(F32).tobytes() == expected.tobytes()


def test_argmin_and_logsumexp(jit, rng):  # noqa: F811
    op = jit("""op f(x: f32[M, N], k: i32[M, N]) -> (at: i32[M], low: i32[M], y: f32[M]) {
      at[m] = argmin(n: x[m, n]); low[m] = argmin(n: k[m, n]); y[m] = logsumexp(n: x[m, n]) }""")
    x = normal(rng, 6, 300, dtype=F32) * 100
    x[1], x[2, 7], x[3, 9], x[4, ::2] = -INF, INF, NAN, -INF
    k = rng.integers(-5, 5, x.shape).astype(np.int32)
    k[0, 200] = -(2**31)
    at, low, y = op(x, k)
    assert at.tolist() == x.argmin(1).tolist() and low.tolist() == k.argmin(1).tolist()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, np.logaddexp.reduce(wide(x), 1), rtol=1e-6)


def test_logsumexp_of_bounded_and_nested_terms(jit, rng):  # noqa: F811
    op = jit("""op f(x: f32[M, N, K], n: i32[M]) -> (y: f32[M]) {
      y[m] = logsumexp(j < n[m]: sum(k: x[m, j, k])) }""")
    x, lengths = normal(rng, 3, 20, 9, dtype=F32), np.int32([0, 5, 20])
    expected = [np.logaddexp.reduce(wide(x[m, :n]).sum(1)) for m, n in enumerate(lengths)]
    np.testing.assert_allclose(op(x, lengths), expected, rtol=1e-6)


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_gradients(evaluator, rng):
    op = kgen.jit("""op f(x: f32[M, N], w: f32[N], keep: bool[M, N]) -> (y: f32[M]) {
      y[m] = logsumexp(n: where(keep[m, n], exp2(x[m, n]) + log1p(square(w[n])), -inf)) }""")
    keep = rng.random((4, 12)) < 0.7
    inputs = [normal(rng, 4, 12, dtype=F32), normal(rng, 12, dtype=F32), keep]
    assert_gradients(op, evaluator, rng, inputs)


def test_steps_have_no_slope_and_clamp_keeps_its_own_at_the_limits():
    op = kgen.jit("""op f(x: f32[N], w: f32[N]) -> (y: f32[N]) {
      y[n] = clamp(x[n], 0, 2) + floor(x[n]) + round(w[n]) }""")
    x = F32([-1, 0, 1.5, 2, 3])
    dx, dw = op.vjp(x, x, np.ones(5, F32))
    assert dx.tolist() == [0, 1, 1, 1, 0] and not dw.any()


def test_u8_saturates_and_bool_is_whether_a_value_is_not_0(jit):  # noqa: F811
    op = jit("""op f(x: f32[N], u: u8[N], b: bool[N], on: bool = 1, top: u8 = 255)
        -> (y: u8[N], z: bool[N], w: i32[N], v: f32[N]) {
      y[n] = x[n]; z[n] = x[n]; w[n] = u[n] * 1000 + b[n] + top * on
      v[n] = bool(x[n]) + u8(u[n] - 100) }""")
    x, u = F32([-3, 0, 0.4, 1.5, 254.5, 300, NAN]), np.uint8([0, 1, 127, 128, 200, 255, 9])
    b = np.uint8([0, 1, 2, 255, 0, 1, 0]).view(bool)
    y, z, w, v = op(x, u, b, np.True_)
    assert y.tolist() == [0, 0, 0, 2, 254, 255, 0] and z.tolist() == [1, 0, 1, 1, 1, 1, 1]
    assert w.tolist() == [
        it * 1000 + bit + 255 for it, bit in zip(u.tolist(), [0, 1, 1, 1, 0, 1, 0], strict=True)
    ]
    assert v.tolist() == [1, 0, 28, 29, 101, 156, 1]


def test_results_have_the_frameworks_types(torch):
    op = kgen.jit("op f(x: u8[N], m: bool[N]) -> (y: u8[N], z: bool[N]) {"
                  " y[n] = where(m[n], x[n], 7); z[n] = x[n] > 128 }")  # fmt: skip
    x, m = np.uint8([1, 200]), np.array([False, True])
    for wrap in (np.asarray, torch.from_numpy):
        y, z = op(wrap(x), wrap(m))
        assert (y.dtype, z.dtype) == (wrap(x).dtype, wrap(m).dtype)
        assert (y.tolist(), z.tolist()) == ([7, 200], [False, True])


@pytest.mark.parametrize(
    ("left", "right", "result", "unit"),
    [
        (BF16, np.uint8, "f32", "mma"),
        (F16, bool, "f32", "mma"),
        (np.uint8, np.uint8, "i32", "fma"),
        (bool, bool, "i32", "mma"),
    ],
)
def test_gemms_of_bytes(rng, left, right, result, unit):
    op = kgen.jit(
        "op f(a: T[M, K], b: U[N, K]) -> (y: O[M, N]) { y[m, n] = sum(k: a[m, k] * b[n, k]) }"
    )
    a, b = (rng.integers(0, 2 if it is bool else 256, (40, 64)).astype(it) for it in (left, right))
    assert check(op, a, b, O=result).config.endswith(unit)
    assert_close(wide(op(a, b, O=result)), wide(a) @ wide(b).T)


@pytest.mark.parametrize(
    ("operand", "unit"),
    [
        ("a[m, k] - 128", "mma"),
        ("(a[m, k] & 15) - 8", "mma"),
        ("a[m, k] >> 1", "mma"),
        ("clamp(a[m, k], 0, 127)", "mma"),
        ("a[m, k] - 127", "fma"),
        ("a[m, k] & 128", "fma"),
    ],
)
def test_integers_that_fit_i8_reach_the_tensor_cores(rng, operand, unit):
    op = kgen.jit(f"""op f(a: u8[M, K], b: i8[N, K]) -> (y: i32[M, N]) {{
      y[m, n] = sum(k: ({operand}) * b[n, k]) }}""")
    a, b = rng.integers(0, 256, (2, 40, 64)).astype(np.uint8)
    plan = check(op, a, b.view(np.int8))
    assert plan.config.endswith(unit) and ("only as i8" in plan.explain()) == (unit == "fma")


def test_a_programs_own_names_hide_the_newer_built_in_ones(tmp_path):
    (tmp_path / "own.kg").write_text("""
        fn bool(x) = x + 1
        fn argmin(a, b) = a - b
        fn round(x) = 2 * x
        op logsumexp(u8: f32[N]) -> (y: f32[N]) { y[n] = argmin(bool(u8[n]), round(max(k: u8[k]))) }
        op f(x: f32[N]) -> (y: f32[N]) { y = logsumexp(x) }""")
    assert kgen.load(tmp_path / "own.kg").f(F32([1, 3])).tolist() == [-4, -2]


def test_such_a_name_leaves_the_text_that_keys_stored_results_alone():
    text = "import rows\nfn clamp(x) = x\nop f(x: T[M, N]) -> (y: T[M, N]) {\n"
    op = kgen.jit(text + "h[m, n] = clamp(x[m, n])\ny = softmax(h) }")
    assert not op._text.startswith(b"# files")


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "gfx942", "gfx1100"])
def test_the_vendors_compile_all_of_it(compiler_for, target):
    compiler_for(target)
    op = kgen.jit("""op f(x: f32[N], u: u8[N], k: i64[N]) -> (y: bool[N], z: u8[N]) {
      y[n] = floor(x[n]) + round(x[n]) + log1p(x[n]) + exp2(x[n]) + e2m1(u[n])
      z[n] = k[n] // u[n] % 7 << u[n] >> k[n] }""")
    specs = (kgen.spec((4096,), it) for it in ("f32", "u8", "i64"))
    assert all(it.registers for it in op.with_options(target=target).compile(*specs).kernels)
