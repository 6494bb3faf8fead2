"""Where a program as written, computed in f32, is finite and accurate, so are its kernels."""

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import TOLERANCES, wide

import kgen

SCALED_SOFTMAX = """op softmax(x: T[M, N], s: f32) -> (y: T[M, N]) dynamic(M) {
  logit[m, n] = s * x[m, n]
  weight[m, n] = exp(logit[m, n] - max(j: logit[m, j]))
  y[m, n] = weight[m, n] / sum(j: weight[m, j])
}"""


def assert_rows_close(found, expected):
    """Each row by itself, so that large rows cannot hide small ones."""
    error = np.linalg.norm(wide(found) - expected, axis=-1)
    allowed = TOLERANCES[found.dtype.name] * np.linalg.norm(expected, axis=-1)
    assert (error <= allowed).all(), (error, allowed)


def elementwise(value):
    return kgen.jit(f"op f(x: T[M, N], w: T[M, N]) -> (y: T[M, N]) {{ y[m, n] = {value} }}")


def magnitudes(dtype):
    """A column of sizes, whose squares leave the type at both ends."""
    return np.array([1e-3, 1, 1e4, 3] if dtype == F16 else [1e-30, 1, 1e30, 1e20])[:, None]


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_scales_stay_inside_a_cosine_similarity(rng, dtype):
    op = kgen.jit("""op cosine(a: T[M, N], b: T[M, N]) -> (y: f32[M]) {
      p[m] = 1 / max(n: a[m, n])
      q[m] = 1 / max(n: b[m, n])
      y[m] = sum(n: (a[m, n] * p[m]) * (b[m, n] * q[m]))
    }""")
    a, b = ((rng.uniform(1, 2, (4, 96)) * magnitudes(dtype)).astype(dtype) for _ in "ab")
    unit_a, unit_b = (wide(it) / wide(it).max(1, keepdims=True) for it in (a, b))
    np.testing.assert_allclose(op(a, b), (unit_a * unit_b).sum(1), rtol=1e-5)


def test_factors_that_leave_a_sum_do_not_overflow_together(rng):
    op = kgen.jit("""op f(x: f16[M, N], s: f32[M]) -> (y: f32[M]) {
      y[m] = sum(n: square(x[m, n] * s[m]))
    }""")
    x = (rng.uniform(1, 2, (3, 64)) * [[0], [1e-4], [1e4]]).astype(F16)
    s = F32([1e30, 1e21, 1e-22])
    np.testing.assert_allclose(op(x, s), np.square(wide(x) * s[:, None]).sum(1), rtol=1e-5)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize(
    "term", ["(a[m, k] * s[m]) * (b[n, k] * t[n])", "a[m, k] * s[m] * b[n, k] * t[n]"]
)
def test_scales_bring_the_operands_of_a_gemm_into_range(rng, dtype, term):
    op = kgen.jit(f"""op f(a: T[M, K], b: T[N, K], s: f32[M], t: f32[N]) -> (y: f32[M, N]) {{
      y[m, n] = sum(k: {term})
    }}""")
    sizes = np.tile(magnitudes(dtype), (8, 1))
    a, b = ((rng.uniform(-2, 2, (32, 64)) * sizes).astype(dtype) for _ in "ab")
    s = F32(1 / sizes[:, 0])
    assert_rows_close(op(a, b, s, s), (wide(a) * s[:, None]) @ (wide(b) * s[:, None]).T)


# A term, and the sizes of a, b, s and t. Other orders of its factors leave f32. A constant of up to
# 2^16 moves out of the sum, and the results have room for that.
SCALED_TERMS = [
    ("(A * (S * T)) * B", 1e-25, 1e-25, 1, 1e25),
    ("(A * (S * T)) * B", 1e25, 1e25, 1e-15, 1e-15),
    ("(A * T) * B", 1e-30, 1e30, 1, 1e30),
    ("(A * T) * B", 1e30, 1e-30, 1, 1e-30),
    ("A * (B * S)", 1e30, 1e-30, 1e30, 1),
    ("(A * S * A) * (B * T * B)", 1e25, 1e-25, 1e-30, 1e30),
    ("(A * S * S * S) * B", 1e30, 1e37, 1e-10, 1),
    ("(A * S) * B", 1e25, 1e21, 1e-9, 1),
    ("(A * 1e-4 * 1e-4 * 1e-4 * 1e-4) * B", 1e25, 1e22, 1, 1),
    ("A / S * B", 1e-39, 1, 1e-39, 1),
    ("-(A / 3 * B) / T", 1, 1, 1, 7),
]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("case", SCALED_TERMS, ids=str)
def test_a_gemm_is_in_range_wherever_its_terms_are(rng, dtype, case):
    term, *sizes = case
    text = term.translate(str.maketrans({"A": "a[m, k]", "B": "b[n, k]", "S": "s[m]", "T": "t[n]"}))
    op = kgen.jit(f"""op f(a: U[M, K], b: U[N, K], s: f32[M], t: f32[N]) -> (y: f32[M, N]) {{
      y[m, n] = sum(k: {text})
    }}""")
    a, b = ((rng.uniform(-1, 1, (32, 16)) * size).astype(dtype) for size in sizes[:2])
    s, t = (F32(rng.uniform(0.5, 1, 32) * size) for size in sizes[2:])
    values = {
        "A": wide(a)[:, None],
        "B": wide(b),
        "S": wide(s)[:, None, None],
        "T": wide(t)[:, None],
    }
    assert_rows_close(op(a, b, s, t), eval(term, values).sum(2))


@pytest.mark.parametrize("scale", [1e-4, 1e-9, 1e-25])
def test_one_scaled_gemm_has_rows_at_both_ends_of_the_range(rng, scale):
    op = kgen.jit("""op f(a: bf16[M, K], b: bf16[N, K], s: f32) -> (y: f32[M, N]) {
      y[m, n] = sum(k: (a[m, k] * s) * b[n, k])
    }""")
    sizes = np.tile([[3e-40 / scale], [1e30]], (16, 1))
    a = (rng.uniform(0.5, 1, (32, 16)) * sizes).astype(BF16)
    b = (rng.uniform(0.5, 1, (32, 16)) * 1e6 / scale).astype(BF16)
    assert "wgmma" in op.compile(a, b, scale).config
    np.testing.assert_allclose(op(a, b, scale), (wide(a) * scale) @ wide(b).T, rtol=1e-5)


@pytest.mark.parametrize(
    "value", ["sqrt(D)", "sqrt(2 * D)", "pow(D, 0.5)", "log(D + 1e-12) - log(1e-12)"]
)
def test_a_sum_that_cancels_as_written_does_so_under_a_root(rng, value):
    a, b = normal(rng, 2, 256, dtype=F32)
    op = fusion(f"y[n] = {value.replace('D', '(a[n] * b[n] + c[n])')}")
    np.testing.assert_allclose(op(a, b, -(a * b)), 0, atol=1e-5)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("wave", [np.sin, np.cos])
def test_an_exact_product_is_an_angle_of_any_size(rng, dtype, wave):
    op = kgen.jit(f"""op f(x: T[M, N], w: f32[M, N]) -> (y: T[M, N]) {{
      y[m, n] = {wave.__name__}(x[m, n] * w[m, n])
    }}""")
    w = F32(rng.uniform(1, 2, (127, 32)) * 2.0 ** np.arange(127)[:, None])
    x = rng.choice([-1, 1], w.shape).astype(dtype)
    assert_rows_close(op(x, w), wave(wide(x) * w))
    assert np.isnan(wide(op(x, np.full_like(w, np.inf)))).all()


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_an_exact_quotient_is_exact_under_a_root(rng, dtype):
    w = rng.uniform(0.1, 9, (4, 64)).astype(dtype)
    assert not wide(elementwise("sqrt(2 - x[m, n] / w[m, n])")(w + w, w)).any()


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_subnormal_and_huge_divisors(rng, dtype):
    sizes = np.array([[1e-39], [1e-20], [1e20], [1.5e38]])
    x, w = ((rng.uniform(1, 2, (4, 64)) * sizes).astype(dtype) for _ in "xw")
    assert_rows_close(elementwise("x[m, n] / w[m, n]")(x, w), wide(x) / wide(w))


# The text, its NumPy form, the type, and the interval of the operand.
FUNCTIONS = [
    ("exp(X) - 1", np.expm1, BF16, 1e-4, 2e-4),
    ("sqrt(1 - exp(-X))", lambda x: np.sqrt(-np.expm1(-x)), F16, 1e-3, 2e-3),
    ("exp(X) * 1e38", lambda x: np.exp(x) * 1e38, BF16, -92, -88),
    ("X - tanh(X)", lambda x: x - np.tanh(x), BF16, 0.02, 0.04),
    ("tanh(X) / X", lambda x: np.tanh(x) / x, BF16, 1e-39, 2e-39),
    ("tanh(X)", np.tanh, BF16, 1e30, 1e38),
    ("sigmoid(X) - 0.5", lambda x: np.tanh(x / 2) / 2, F16, 0.01, 0.02),
    ("silu(X)", lambda x: x / (1 + np.exp(-x)), F32, -88.5, -87.5),
    ("silu(X)", lambda x: x / (1 + np.exp(-x)), BF16, -92, -89),
    ("sigmoid(X) * 1e38", lambda x: 1e38 / (1 + np.exp(-x)), F32, -91, -89),
    ("log(sigmoid(X))", lambda x: -np.log1p(np.exp(-x)), F16, -100, -89),
    ("sin(X) / X", lambda x: np.sin(x) / x, F16, 1e-5, 1e-4),
    ("sin(X) * 1000", lambda x: np.sin(x) * 1000, F16, 1e-5, 1e-4),
    ("X - sin(X)", lambda x: x - np.sin(x), BF16, 0.02, 0.04),
    ("1 - cos(X)", lambda x: 1 - np.cos(x), BF16, 0.01, 0.02),
    ("sin(X)", np.sin, BF16, 1e10, 1e30),
]


@pytest.mark.parametrize(
    ("value", "formula", "dtype", "low", "high"), FUNCTIONS, ids=[it[0] for it in FUNCTIONS]
)
def test_functions_where_their_error_is_magnified(rng, value, formula, dtype, low, high):
    x = rng.uniform(low, high, (1, 256)).astype(dtype)
    assert_rows_close(elementwise(value.replace("X", "x[m, n]"))(x, x), formula(wide(x)))


@pytest.mark.parametrize("config", [None, "SP2_rows", "plain"])
def test_a_product_has_the_same_bits_in_a_maximum_and_beside_it(rng, config):
    x = normal(rng, 4, 4096, dtype=F32)
    found = kgen.jit(SCALED_SOFTMAX).with_options(config=config)(x, 3.3e13)
    np.testing.assert_array_equal(found, x == x.max(1, keepdims=True))


def test_a_scaled_softmax_on_a_gpu(gpu, rng):
    x = normal(rng, 64, 50000, dtype=BF16)
    op = kgen.jit(SCALED_SOFTMAX).with_options(target=gpu.target)
    peaks = wide(x) == wide(x).max(1, keepdims=True)
    assert_rows_close(op(kgen.to_device(x), 3.3e13).numpy(), peaks / peaks.sum(1, keepdims=True))


def test_a_cross_product_of_equal_vectors_is_zero(rng):
    op = kgen.jit("""op cross(a: f32[N, 2], b: f32[N, 2]) -> (y: f32[N]) {
      y[n] = a[n, 0] * b[n, 1] - a[n, 1] * b[n, 0]
    }""")
    a = normal(rng, 256, 2, dtype=F32)
    assert not op(a, a).any()


FUSIONS = [
    ("y[n] = a[n] * b[n] + c[n]", True),
    ("y[n] = a[n] * b[n] - c[n] * a[n]", False),
    ("p[n] = a[n] * b[n]; y[n] = maximum(p[n] + c[n], p[n])", False),
]


def fusion(statements):
    return kgen.jit(f"op f(a: f32[N], b: f32[N], c: f32[N]) -> (y: f32[N]) {{ {statements} }}")


def test_the_emulator_rounds_once_only_where_a_multiply_and_an_add_fuse(rng):
    a, b, c = normal(rng, 3, 256, dtype=F32)
    expected = F32(wide(a) * b + c), a * b - c * a, np.maximum(a * b + c, a * b)
    assert (expected[0] != a * b + c).any()
    for (statements, _), wanted in zip(FUSIONS, expected, strict=True):
        np.testing.assert_array_equal(fusion(statements)(a, b, c), wanted)


@pytest.mark.parametrize(("statements", "fuses"), FUSIONS)
def test_nvrtc_fuses_only_where_the_ir_does(nvrtc, statements, fuses):
    plan = fusion(statements).with_options(target="sm_90").compile(*[kgen.spec((4096,), "f32")] * 3)
    assert ("math.fma" in plan.ir) == fuses
    assert ("FFMA" in opcodes(plan.kernels[0].binary)) == fuses
    assert ("FMUL" in opcodes(plan.kernels[0].binary)) != fuses


def opcodes(cubin):
    """Which of two opcodes an sm_90 cubin has. They are the low 9 bits of 16-byte instructions."""
    header = np.frombuffer(cubin, "<u8", 8)
    count = int(np.frombuffer(cubin, "<u2", 1, 60)[0])
    sections = np.frombuffer(cubin, "<u8", 8 * count, int(header[5])).reshape(count, 8).tolist()
    found = set()
    for _, flags, _, start, size, *_ in sections:
        if flags & 4:  # SHF_EXECINSTR
            found |= set((np.frombuffer(cubin, "<u2", size // 2, start)[::8] & 0x1FF).tolist())
    return {name for name, code in {"FMUL": 0x20, "FFMA": 0x23}.items() if code in found}


MOMENT_SCHEDULES = [
    ("rows", "C"),
    ("SP4_rows", "C"),
    ("CL2_rows", "C"),
    ("columns", "F"),
    ("SP4_columns", "F"),
    ("plain", "C"),
]


@pytest.mark.parametrize(("config", "order"), MOMENT_SCHEDULES)
def test_moments_under_two_bounds(rng, config, order):
    """`columns` needs a contiguous axis along which the bounds do not vary."""
    op = kgen.jit("""op f(x: T[B, C, H, W], h: i32[B], w: i32[B]) -> (mu: T[B, C], v: T[B, C]) {
      mu[b, c] = mean(i < h[b], j < w[b]: x[b, c, i, j])
      v[b, c] = var(i < h[b], j < w[b]: x[b, c, i, j])
    }""").with_options(config=config)
    h, w = np.int32([[48, 31, 1, 40, 17, 99, 1, 0], [80, 9, 77, 1, 33, 50, 1, 5]])
    x = F32(3e4 + rng.standard_normal((8, 4, 48, 80)))
    x[4] = 9876.543
    live = [wide(x[b, :, : h[b], : w[b]]) for b in range(7)]
    for b in range(8):
        x[b, :, h[b] :], x[b, :, :, w[b] :] = np.nan, -1e30
    if order == "F":
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    mu, v = op(x, h, w)
    empty = [np.full(4, np.nan)]
    np.testing.assert_allclose(mu, [it.mean((1, 2)) for it in live] + empty, rtol=1e-6)
    np.testing.assert_allclose(v, [it.var((1, 2)) for it in live] + empty, rtol=1e-3)


@pytest.mark.parametrize(("config", "order"), MOMENT_SCHEDULES)
def test_moments_with_infinities_and_at_the_ends_of_the_range(rng, config, order):
    op = kgen.jit("""op f(x: f32[M, N]) -> (mu: f32[M], v: f32[M]) {
      mu[m] = mean(n: x[m, n])
      v[m] = var(n: x[m, n])
    }""").with_options(config=config)
    x = normal(rng, 8, 1000, dtype=F32)
    x[0, 0], x[1, -1], x[2, [0, 500]] = np.inf, -np.inf, [np.inf, -np.inf]
    x[3], x[4], x[5] = np.finfo(F32).max, 1e-44, 1e19 + 1e17 * x[5]
    x[6], x[7, 0] = 1e-17 * (x[6] + 1), 1e6
    mu, v = op(np.asarray(x, order=order))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(mu, wide(x).mean(1), rtol=1e-5)
        np.testing.assert_allclose(v, wide(x).var(1), rtol=2e-5)


@pytest.mark.parametrize(("config", "order"), MOMENT_SCHEDULES)
@pytest.mark.parametrize(("length", "clause"), [(96, ""), (2000, "dynamic(N)")])
@pytest.mark.parametrize("bounds", ["n, k", "n < 9999, k < 2"])
def test_a_variance_whose_squares_just_fit(rng, config, order, length, clause, bounds):
    """Only the squares about the mean do: those about the leading zeros overflow."""
    op = kgen.jit(f"""op f(x: f32[M, N, K]) -> (mu: f32[M], v: f32[M]) {clause} {{
      mu[m] = mean({bounds}: x[m, n, k])
      v[m] = var({bounds}: x[m, n, k])
    }}""").with_options(config=config)
    x = rng.uniform(1, 1.01, (8, length))
    for row, zeros in zip(x, [1, 2, 3, 4, 8, 16, 33, length // 2], strict=True):
        row[:zeros] = 0
    x = F32(x * np.sqrt(3e38 / length / x.var(1, keepdims=True)))
    folded = x.reshape(8, -1, 2)
    mu, v = op(folded if order == "C" else np.moveaxis(np.moveaxis(folded, 0, -1).copy(), -1, 0))
    np.testing.assert_allclose(mu, wide(x).mean(1), rtol=1e-5)
    np.testing.assert_allclose(v, wide(x).var(1), rtol=1e-4)


def test_a_mean_of_terms_whose_magnitudes_just_fit(every_emulator):
    op = kgen.jit("op f(x: f32[M, N]) -> (y: f32[M]) { y[m] = mean(n: x[m, n]) }")
    x = np.tile(F32([[8e35, -3e35], [-7e35, 4e35], [0, 1.1e36]]), 300)
    np.testing.assert_allclose(op(x), wide(x).mean(1), rtol=1e-5)


@pytest.mark.parametrize("clause", ["", "dynamic(N)"])
@pytest.mark.parametrize(
    ("config", "order"), [("plain", "C"), ("TX32_SP1_CL1_rows", "C"), ("TY4_SP1_CL1_columns", "F")]
)
def test_moments_of_rows_that_start_with_outliers(rng, config, order, clause):
    op = kgen.jit(f"""op f(x: f32[M, N]) -> (mu: f32[M], v: f32[M]) {clause} {{
      mu[m] = mean(n: x[m, n])
      v[m] = var(n: x[m, n])
    }}""").with_options(config=config)
    # `plain` has one running sum, where any f32 loop would lose more squares beside the outliers'.
    x = normal(rng, 4, 2048 if config == "plain" else 32768, dtype=F32) + 1
    for row, count in zip(x, [2, 3, 16, 300], strict=True):
        row[:count] = 1e4
    mu, v = op(np.asarray(x, order=order))
    np.testing.assert_allclose(mu, wide(x).mean(1), rtol=1e-5)
    np.testing.assert_allclose(v, wide(x).var(1), rtol=2e-5)


@pytest.mark.parametrize("config", ["plain", "V4_TX1_rows", "TX32_rows", "TX8_SP2_rows"])
def test_moments_under_two_bounds_with_an_outlier_first(rng, config):
    op = kgen.jit("""op f(x: f32[M, N, K], a: i32[], b: i32[]) -> (v: f32[M]) {
      v[m] = var(n < a[], k < b[]: x[m, n, k])
    }""").with_options(config=config)
    x = normal(rng, 16, 12, 12, dtype=F32) / 1000 + 1
    x[:, 0, 0] = rng.uniform(50, 100, 16)
    found = op(x, np.array(11, np.int32), np.array(10, np.int32))
    np.testing.assert_allclose(found, wide(x[:, :11, :10]).var((1, 2)), rtol=5e-6)


@pytest.mark.parametrize("config", ["TX32_rows", "TX128_rows", "TX4_SP2_rows", "TX4_CL2_rows"])
def test_a_variance_whose_spread_is_in_the_last_bits(rng, config):
    op = kgen.jit("op f(x: f32[M, N]) -> (v: f32[M]) { v[m] = var(n: x[m, n]) }")
    x = normal(rng, 16, 200, dtype=F32) / 1000 + 700
    np.testing.assert_allclose(op.with_options(config=config)(x), wide(x).var(1), rtol=2e-6)


def test_a_norm_is_not_split_from_the_wider_reduction_that_needs_it(rng):
    op = kgen.jit("""op f(x: T[M, K], w: T[K, N]) -> (y: T[M, N]) {
      u[m, k] = x[m, k] / sum(j: abs(x[m, j]))
      y[m, n] = sum(k: u[m, k] * w[k, n])
    }""")
    x, w = normal(rng, 2, 32768, dtype=F16), normal(rng, 32768, 4, dtype=F16)
    assert_rows_close(op(x, w), wide(x) / abs(wide(x)).sum(1, keepdims=True) @ wide(w))
    with pytest.raises(ValueError, match="SP must be 1"):
        op.with_options(config="SP2_rows")(x, w)


@pytest.mark.parametrize("value", ["x[n]", "bf16(x[n])"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_is_rounded_once_to_bf16(dtype, value):
    """Each is beside a tie, on which a first rounding to f32 would land."""
    cases = {}
    for power in range(25, np.iinfo(dtype).bits - 1):
        base, step = 1 << power, 1 << (power - 7)
        cases[base + step // 2 + 1] = cases[base + 3 * step // 2 - 1] = base + step
        cases[base + step // 2] = base
    cases |= {-key: -nearest for key, nearest in cases.items()}
    op = kgen.jit(f"op f(x: I[N]) -> (y: bf16[N]) {{ y[n] = {value} }}")
    assert [int(it) for it in wide(op(np.array(list(cases), dtype)))] == list(cases.values())
