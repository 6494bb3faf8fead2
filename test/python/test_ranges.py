"""Reductions with lower and upper bounds, against NumPy."""

import numpy as np
import pytest
from checking import F32, check, normal
from gradients import assert_gradients

import kgen

REDUCTIONS = {
    "sum": (np.sum, 0),
    "mean": (np.mean, np.nan),
    "var": (np.var, np.nan),
    "max": (np.max, -np.inf),
    "min": (np.min, np.inf),
    "logsumexp": (np.logaddexp.reduce, -np.inf),
}
STARTS, ENDS = np.int32([[0, 5, 130, -4, 70, 299, 400], [300, 6, 290, 9, 20, 1000, 500]])


def segments(name):
    return kgen.jit(f"""
    op f(x: T[M, D], start: i32[G], end: i32[G]) -> (y: f32[G, D]) dynamic(G) {{
      y[g, d] = {name}(start[g] <= m < end[g]: x[m, d])
    }}""")


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("config", ["plain", "rows", "columns"])
def test_ranges_read_from_tensors(name, config, rng):
    x = normal(rng, 300, 8, dtype=F32)
    x = np.asfortranarray(x) if config == "rows" else x
    formula, empty = REDUCTIONS[name]
    parts = (x[max(a, 0) : b].astype(np.float64) for a, b in zip(STARTS, ENDS, strict=True))
    wanted = [formula(part, axis=0) if len(part) else np.full(8, empty) for part in parts]
    np.testing.assert_allclose(segments(name).reference(x, STARTS, ENDS), wanted)
    check(segments(name), x, STARTS, ENDS, config=config)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_gradients(name, rng):
    inputs = [normal(rng, 40, 3, dtype=F32), np.int32([-2, 7, 20]), np.int32([9, 30, 99])]
    assert_gradients(segments(name), "emulator", rng, inputs)


@pytest.mark.parametrize("config", ["rows", "SP4_rows", "CL2_rows"])
def test_blocks_share_a_long_range(config, rng):
    x = np.asfortranarray(normal(rng, 9000, 2, dtype=F32) + 100)
    check(segments("var"), x, np.int32([3001, 8990]), np.int32([8192, 9000]), config=config)


@pytest.mark.parametrize("name", ["sum", "var", "max"])
def test_what_lies_outside_reaches_nothing(name):
    x, ends = np.full((100, 4), np.nan, F32), (np.int32([33]), np.int32([61]))
    x[33:61] = np.arange(28)[:, None]
    assert np.isfinite(segments(name)(x, *ends)).all()
    dx = segments(name).vjp(x, *ends, np.ones((1, 4), F32))
    assert np.isfinite(dx).all()
    assert not dx[:33].any() and not dx[61:].any()


def test_argmax_counts_from_the_start_of_the_axis():
    x = np.full((50, 1), -np.inf, F32)
    x[[2, 30]] = 1
    assert segments("argmax")(x, np.int32([10, 31]), np.int32([40, 50])).tolist() == [[30], [31]]


@pytest.mark.parametrize(
    ("header", "holds"),
    [
        ("s <= t", lambda s, t: s <= t),
        ("t <= s", lambda s, t: t <= s),
        ("t < s", lambda s, t: t < s),
        ("t - 3 < s <= t", lambda s, t: (t - 3 < s) & (s <= t)),
        ("K <= s", lambda s, t: s >= 4 + 0 * t),
        ("s <= 2147483647", lambda s, t: s + t >= 0),
        ("-1 < s <= 9223372036854775807", lambda s, t: s + t >= 0),
    ],
)
def test_spellings(header, holds, rng):
    op = kgen.jit(f"op f(x: f32[L]) -> (y: f32[L]) sizes(K = 4) {{ y[t] = sum({header}: x[s]) }}")
    x, at = normal(rng, 21, dtype=F32), np.arange(21)
    np.testing.assert_allclose(op.reference(x), holds(at, at[:, None]) @ x.astype(np.float64))
    check(op, x)


def test_a_variable_still_hides_an_outer_one():
    op = kgen.jit("op f(x: f32[L]) -> (y: f32[L, L]) { y[i, j] = sum(i < j: x[i]) }")
    assert op(np.ones(3, F32)).tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("name", ["sum", "var", "argmax"])
def test_ranges_along_two_axes(name, rng):
    op = kgen.jit(f"""
    op f(x: f32[B, H, W], box: i32[B, 4]) -> (y: f32[B]) {{
      y[b] = {name}(box[b, 0] <= h < box[b, 1], box[b, 2] <= w < box[b, 3]: x[b, h, w])
    }}""")
    x, box = normal(rng, 2, 20, 40, dtype=F32), np.int32([[3, 17, 33, 39], [0, 20, 1, 8]])
    inside = np.full(x.shape, np.nan)
    for b, (top, bottom, left, right) in enumerate(box):
        inside[b, top:bottom, left:right] = x[b, top:bottom, left:right]
    np.testing.assert_allclose(
        op.reference(x, box), getattr(np, f"nan{name}")(inside.reshape(2, -1), 1)
    )
    check(op, x, box)


def test_a_reverse_prefix_is_not_the_total_less_the_rest():
    op = kgen.jit("op f(x: f32[L]) -> (y: f32[L]) { y[t] = sum(t <= s: x[s]) }")
    assert op(F32([1e8] * 32 + [1] * 32))[32] == 32


def test_a_lower_bound_goes_first():
    with pytest.raises(kgen.CompileError, match="a lower bound goes before its variable"):
        kgen.jit("op f(x: f32[L]) -> (y: f32[L]) { y[t] = sum(s >= t: x[s]) }")
