"""Computed subscripts, `pad` and `sizes`, against NumPy."""

import random

import numpy as np
import pytest
from checking import F16, F32, check, normal
from conftest import ROOT
from evaluators import assert_close
from fuzz.programs import SUBSCRIPTS
from gradients import assert_gradients
from machine_code import disassemble, main_loop, mnemonics
from numpy.lib.stride_tricks import sliding_window_view

import kgen

CONV = """
op conv(x: T[N, H, W, C], w: T[O, R, S, C]) -> (y: T[N, P, Q, O])
    sizes(P = (H + 2 * Pad - R) // Down + 1, Q = (W + 2 * Pad - S) // Across + 1) dynamic(N, H) {
  y[n, p, q, o] = sum(r, s, c:
      pad(x[n, Down * p + r - Pad, Across * q + s - Pad, c], 0) * w[o, r, s, c])
}
"""
CONV1D = """
op conv(x: T[N, L, C], w: T[O, R, C]) -> (y: T[N, P, O]) sizes(P = (L - R) // Stride + 1) {
  y[n, p, o] = sum(r, c: x[n, Stride * p + r, c] * w[o, r, c])
}
"""


def convolve(x, w, down, across, pad):
    x = np.pad(x.astype(np.float64), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = sliding_window_view(x, w.shape[1:3], (1, 2))[:, ::down, ::across]
    return np.einsum("npqcrs,orsc->npqo", windows, w.astype(np.float64))


def row_op(body, clause="", length="L"):
    return kgen.jit(f"op f(x: T[M, L]) -> (y: T[M, {length}]) {clause} {{ {body} }}")


def shifted(x, by, fill):
    return np.pad(x, [(0, 0), (8, 8)], constant_values=fill)[:, 8 + by :][:, : x.shape[1]]


ROWS = {
    "shift": (row_op("y[m, i] = pad(x[m, i + 1], 0) - x[m, i]"), lambda x: shifted(x, 1, 0) - x),
    "flip": (row_op("y[m, i] = x[m, L - 1 - i]"), lambda x: x[:, ::-1]),
    "roll": (row_op("y[m, i] = x[m, (i - 3) % L]"), lambda x: np.roll(x, 3, 1)),
    "last": (row_op("y[m, i] = x[m, i] * x[m, L - 1]"), lambda x: x * x[:, -1:]),
    "replicate": (
        row_op("y[m, i] = x[m, clamp(i - 2, 0, L - 1)]", "sizes(P = L + 4)", "P"),
        lambda x: np.pad(x, [(0, 0), (2, 2)], "edge"),
    ),
    "upsample": (
        row_op("y[m, i] = x[m, i // 3]", "sizes(P = 3 * L) dynamic(L)", "P"),
        lambda x: np.repeat(x, 3, 1),
    ),
    "pool": (
        row_op("y[m, p] = max(r < 2: x[m, 2 * p + r])", "sizes(P = L // 2)", "P"),
        lambda x: sliding_window_view(x, 2, 1)[:, ::2].max(-1),
    ),
    "centred": (
        row_op("y[m, i] = sum(-1 <= r <= 1: (r + 2) * pad(x[m, i + r], 0))"),
        lambda x: shifted(x, -1, 0) + 2 * x + 3 * shifted(x, 1, 0),
    ),
    "centred max": (
        row_op("y[m, i] = max(-5 < r < 5: pad(x[m, i + r], -inf))"),
        lambda x: np.max([shifted(x, r, -np.inf) for r in range(-4, 5)], 0),
    ),
    "offset of the max": (
        row_op("y[m, i] = x[m, i] * argmax(-1 <= r < 2: pad(x[m, i + r], -inf))"),
        lambda x: x * (np.argmax([shifted(x, r, -np.inf) for r in (-1, 0, 1)], 0) - 1),
    ),
    "padding that varies": (
        row_op("y[m, i] = pad(x[m, i - 2], 3 * x[m, i])"),
        lambda x: np.concatenate([3 * x[:, :2], x[:, :-2]], 1),
    ),
    "padded temporary": (
        row_op("e[m, i] = exp(x[m, i]); y[m, i] = pad(e[m, i - 1], 0)"),
        lambda x: shifted(np.exp(x), -1, 0),
    ),
    "longer temporary": (
        row_op("c[m, t < L + 2] = pad(x[m, t], 5); y[m, i] = c[m, i + 2]", "dynamic(L)"),
        lambda x: shifted(x, 2, 5),
    ),
    "shorter temporary": (
        row_op("c[m, t < L // 2] = x[m, t]; y[m, i] = x[m, i] * sum(t: c[m, t])"),
        lambda x: x * x[:, : x.shape[1] // 2].sum(1, keepdims=True),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_subscripts(name, rng):
    op, formula = ROWS[name]
    x = normal(rng, 3, 37, dtype=F32)
    np.testing.assert_allclose(op.reference(x), formula(x.astype(np.float64)), atol=1e-12)
    check(op, x)
    for evaluator in ("reference", "emulator"):
        assert_gradients(op, evaluator, rng, [x])


@pytest.mark.parametrize("subscript", ["i - 4", "i + 2147483647", "(i + 1) * 4294967296", "L"])
def test_out_of_range_reads_nan_or_zero(subscript):
    op = row_op(f"y[m, i] = x[m, {subscript}]")
    assert np.isnan(op(np.ones((2, 4), F32))).all()
    assert not op(np.ones((2, 4), np.int32)).any()


def test_an_omitted_tensor_is_padded_too():
    op = kgen.jit(
        "op f(x: f32[L], b: f32[L] = 7) -> (y: f32[L]) { y[i] = x[i] + pad(b[i - 1], 0) }"
    )
    assert op(np.zeros(3, F32)).tolist() == [0, 7, 7]


def test_a_program_may_have_its_own_pad_and_sizes():
    op = kgen.jit(
        "fn pad(a, b) = a + b\nop f(sizes: f32[L]) -> (y: f32[L]) { y[i] = pad(sizes[i], 1) }"
    )
    assert op(np.zeros(2, F32)).tolist() == [1, 1]


@pytest.mark.parametrize("target", ["sm_90", "sm_75", "gfx942", "gfx1100"])
@pytest.mark.parametrize(("down", "across", "pad"), [(1, 1, 1), (2, 3, 0), (2, 1, 2)])
def test_convolution_runs_on_tensor_cores(target, down, across, pad, rng):
    op, sizes = kgen.jit(CONV), {"Down": down, "Across": across, "Pad": pad}
    x, w = normal(rng, 2, 9, 11, 16), normal(rng, 24, 3, 3, 16)
    np.testing.assert_allclose(op.reference(x, w, **sizes), convolve(x, w, down, across, pad))
    assert check(op, x, w, target=target, **sizes).config.endswith(("mma", "mfma16"))


@pytest.mark.parametrize(
    ("text", "shapes", "sizes"),
    [
        (CONV, [(2, 9, 11, 64), (64, 3, 3, 64)], {"Down": 1, "Across": 1, "Pad": 1}),
        (CONV1D, [(2, 99, 64), (64, 3, 64)], {"Stride": 2}),
    ],
)
def test_a_window_is_copied_by_cp_async(text, shapes, sizes, rng, nvrtc):
    x, w = (normal(rng, *shape) for shape in shapes)
    check(kgen.jit(text), x, w, target="sm_80", **sizes)
    (kernel,) = kgen.jit(text).with_options(target="sm_80").compile(x, w, **sizes).kernels
    loop = main_loop(disassemble(kernel.binary))
    assert mnemonics(loop, r"LDGSTS.*\.128") and not mnemonics(loop, r"LDG\.|STS")


def test_gradients_of_a_convolution_are_gemms(rng):
    op, sizes = kgen.jit(CONV), {"Down": 2, "Across": 1, "Pad": 1}
    x, w = normal(rng, 2, 8, 7, 16), normal(rng, 24, 3, 3, 16)
    assert_gradients(op, "emulator", rng, [x.astype(F32), w.astype(F32)], **sizes)
    dy = normal(rng, 2, 4, 7, 24)
    for found, wanted in zip(
        op.vjp(x, w, dy, **sizes), op.vjp.reference(x, w, dy, **sizes), strict=True
    ):
        assert_close(found, wanted)
    assert op.vjp.compile(x, w, dy, **sizes).explain().count("tensor cores") == 2


def test_a_rounded_temporary_feeds_the_tensor_cores(rng):
    op = kgen.jit("""
    op f(x: T[L, C], w: T[O, R, C]) -> (y: T[L, O]) {
      a[t, c] = T(silu(x[t, c]))
      y[t, o] = sum(r, c: pad(a[t + r - 1, c], 0) * w[o, r, c])
    }""")
    assert check(op, normal(rng, 50, 32), normal(rng, 24, 3, 32)).config.endswith("_mma")


def test_pooling_is_elementwise_work(rng):
    op = kgen.jit("""
    op f(x: T[H, W, C]) -> (y: T[P, Q, C]) sizes(P = (H + 1) // 2, Q = (W + 1) // 2) {
      y[p, q, c] = max(r < 3, s < 3: pad(x[2 * p + r - 1, 2 * q + s - 1, c], -inf))
    }""")
    assert check(op, normal(rng, 9, 12, 16)).config.endswith("_map")
    assert_gradients(op, "emulator", rng, [F32(rng.permutation(9 * 12 * 2).reshape(9, 12, 2) / 50)])


def test_a_stride_that_leaves_a_remainder():
    op, x, w = kgen.jit(CONV1D), np.ones((1, 11, 1), F32), F32([1, 2, 3, 4]).reshape(1, 4, 1)
    y = op(x, w, Stride=4)
    assert y.ravel().tolist() == [10, 10]
    dx, _ = op.vjp(x, w, np.ones_like(y), Stride=4)
    assert dx.ravel().tolist() == [1, 2, 3, 4, 1, 2, 3, 4, 0, 0, 0]
    x, w = np.ones((1, 32, 32, 1), F16), np.ones((1, 3, 3, 1), F16)
    assert kgen.jit(CONV)(x, w, Down=2, Across=3, Pad=0).shape == (1, 15, 10, 1)


@pytest.mark.parametrize("seed", range(30))
def test_gradients_of_random_subscripts(seed, rng):
    """The reference scatters each term where it goes, so it inverts no subscript."""
    pick = random.Random(seed)
    dtype = pick.choice([F16, F32])

    def subscript(own):
        a, b = pick.choice([own] * 4 + ["i", "j"]), pick.choice(["r", "r", "i", "j", "1"])
        return own if pick.random() < 0.25 else pick.choice(SUBSCRIPTS).format(a=a, b=b)

    load = f"pad(x[{subscript('i')}, {subscript('j')}, c], {pick.choice('001')})"
    value = pick.choice(
        [f"sum(r, c: {load} * w[o, r, c])"] * 2
        + [f"max(r, c: {load} + w[o, r, c])", f"relu(sum(r, c: square({load}) * w[o, r, c]))"]
        + [f"max(r < 4: {load.replace(', c]', ', 0]')}) + sum(r, c: w[o, r, c])"]
        + [
            f"square(sum(r, c: {load} * w[o, r, c]) / 8)"
            if dtype == F32
            else f"abs(sum(c, r < 3: {load}))"
        ]
        + [f"sum(r <= i, c: where(j != r, {load}, i) * w[o, r, c])"]
    )
    dynamic = pick.choice(["", "H", "H, R"])
    op = kgen.jit(f"""
    op f(x: T[H, W, C], w: T[O, R, C]) -> (y: T[H, W, O]) dynamic({dynamic}) {{
      y[i, j, o] = {value}
    }}""").with_options(target=f"emu:{pick.choice(['sm_90', 'sm_80', 'gfx942'])}")
    h, wide, r = (pick.choice([0, 1, 2, 3, 3, 5, 5, 9, 9, 12]) for _ in "hwr")
    c, o = pick.choice([1, 3, 8]), pick.choice([1, 8, 16])
    shapes = (h, wide, c), (o, r, c), (h, wide, o)
    x, w, dy = (rng.integers(-1, 2, it).astype(dtype) for it in shapes)
    found = op(x, w), *op.vjp(x, w, dy)
    for mine, wanted in zip(found, (op.reference(x, w), *op.vjp.reference(x, w, dy)), strict=True):
        np.testing.assert_array_equal(mine, wanted.astype(dtype))


@pytest.mark.parametrize(
    "value", ["max(r < 4: x[m, Step * p + r])", "tanh(sum(r < 4: x[m, Step * p + r] * (r + 1)))"]
)
@pytest.mark.parametrize(("length", "clause"), [(6, ""), (20, "dynamic(Step)")])
def test_a_gradient_may_solve_for_the_tap(value, length, clause, rng):
    op = row_op(f"y[m, p] = {value}", f"sizes(P = (L - 4) // Step + 1) {clause}", "P")
    assert_gradients(op, "emulator", rng, [normal(rng, 2, length, dtype=F32) / 4], Step=2)


@pytest.mark.parametrize(
    "value",
    [
        "sum(r < 49: pad(x[m, i + r], 0) * x[0, r + 0])",
        "mean(i - 8 < s <= i: x[m, s])",
        "max(s <= i: x[m, s])",
    ],
)
@pytest.mark.filterwarnings("error")
def test_long_rows_need_no_warning_and_little_workspace(value):
    plan = row_op(f"y[m, i] = {value}").compile(kgen.spec((128, 65536), "f16"))
    assert plan.workspace_bytes < 2**24


def test_a_callee_works_its_sizes_out(rng):
    op = kgen.jit(
        CONV1D
        + """
        op twice(x: T[N, L, C], w: T[C, R, C]) -> (y: T[N, Q, C])
            sizes(P = L - R + 1, Q = (P - R) // 2 + 1) dynamic(L) {
          h = conv(x, w, Stride = 1)
          y = conv(h, w, Stride = 2)
        }"""
    )
    once, x, w = kgen.jit(CONV1D), normal(rng, 2, 20, 8, dtype=F32), normal(rng, 8, 3, 8, dtype=F32)
    assert_close(op(x, w), once.reference(once(x, w, Stride=1), w, Stride=2))
    assert_gradients(op, "emulator", rng, [x, w])


def test_a_size_made_from_a_dynamic_one_is_not_compiled_in():
    op = ROWS["upsample"][0].with_options(target="sm_90")
    sources = {op.compile(kgen.spec((4, n), "f16")).kernels[0].source for n in (1032, 1048)}
    assert len(sources) == 1


def test_a_defined_size_splits_an_axis():
    op = kgen.jit("op f(x: T[(G, C)]) -> (y: T[G]) sizes(C = 2 * K) { y[g] = sum(c: x[g, c]) }")
    assert op(np.ones(12, F32), K=2).tolist() == [4, 4, 4]
    with pytest.raises(ValueError, match="12 is not a multiple of 10; C is 10 from its definition"):
        op(np.ones(12, F32), K=5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"Stride": 0}, "size P divides by 0; L is 2 from 'x'; R is 5 from 'w'; Stride is 0"),
        ({"Stride": 1}, r"size P is negative \(-2\); L is 2 from 'x'; R is 5 from 'w'"),
        ({"Stride": 3, "P": 4}, "size P is defined as 0; P is 4 from its keyword"),
        ({}, "leave size Stride open"),
    ],
)
def test_bad_sizes_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        kgen.jit(CONV1D)(np.ones((1, 2, 1), F32), np.ones((1, 5, 1), F32), **keywords)


@pytest.mark.parametrize(
    ("clause", "body", "message"),
    [
        ("sizes(P = L / 2)", "y[m, i] = 0", "size 'P' must be made of sizes"),
        ("sizes(P = Q, Q = 2)", "y[m, i] = 0", "'Q' is used before it is defined"),
        ("sizes(P = 1, P = 2)", "y[m, i] = 0", "'P' is defined twice"),
        ("sizes(P = x)", "y[m, i] = 0", "'x' is not a size"),
        ("", "y[m, i + 1] = x[m, i]", "only loads take index arithmetic"),
        ("", "y[m, i] = x[m, i / 2]", "'//' divides integers"),
        ("", "y[m, i] = sum(r: x[m, i + r])", "'r' subscripts no tensor .* as in 'r < 3'"),
        ("", "y[m, i] = sum(r <= i: x[m, i - r])", "gives 'r' its extent must be made of sizes"),
        ("", "y[m, i < L] = 0", "'y' has declared axes"),
        ("", "y[m, i] = pad(2 * x[m, i], 0)", "'pad' takes an element of a tensor"),
        ("", "y[m, i] = pad(x[m, i])", "'pad' takes 2 arguments"),
    ],
)
def test_mistakes_are_located(clause, body, message):
    with pytest.raises(kgen.CompileError, match=r"<string>:1:\d+: .*" + message):
        row_op(body, clause)


def test_temporaries_follow_channels_last_data_in_a_channels_first_program():
    op = kgen.load(ROOT / "examples" / "resnet_block.kg").resnet_block.with_options(target="sm_90")

    def channels_last(n, c, h, w):
        return kgen.spec((n, c, h, w), "f16", (c * h * w, 1, w * c, c))

    vector = kgen.spec((128,), "f16")
    stage = vector, vector, channels_last(128, 128, 3, 3), vector
    plan = op.compile(channels_last(8, 128, 32, 32), kgen.spec((8, 128), "f16"), *stage * 2, G=32)
    assert sum(".im2col" in it.source for it in plan.kernels) == 2 and "rows" not in plan.config
