"""Prefixes and suffixes in linear time, against NumPy. Small integers make every sum exact."""

import numpy as np
import pytest
from checking import F16, F32, normal
from evaluators import assert_close
from machine_code import disassemble

import kgen


def scan(value, clause=""):
    return kgen.jit(f"op f(x: T[M, L]) -> (y: T[M, L]) {clause} {{ y[m, t] = {value} }}")


def reverse_cumsum(x, axis):
    return np.cumsum(x[:, ::-1], axis)[:, ::-1]


def count_scans(op, *arrays):
    return op.compile(*arrays).ir.count("kg.scan")


@pytest.fixture(params=["sm_90", "gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """Calls an op with NumPy's arrays, in their layout."""
    if request.param != "gpu":
        return lambda op, x: op.with_options(target=f"emu:{request.param}")(x)
    request.getfixturevalue("gpu")
    torch = request.getfixturevalue("torch")
    return lambda op, x: op(torch.from_numpy(x).cuda()).cpu().numpy()


PREFIXES = {
    "sum(s <= t: x[m, s])": np.cumsum,
    "sum(s < t: x[m, s])": lambda x, axis: np.cumsum(x, axis) - x,
    "sum(t <= s: x[m, s])": reverse_cumsum,
    "sum(t < s: x[m, s])": lambda x, axis: reverse_cumsum(x, axis) - x,
    "sum(s: where(s <= t and x[m, s] > 0, x[m, s], 0))": lambda x, axis: x.clip(0).cumsum(axis),
    "sum(s: where(s > t - 1, 2 * x[m, s], 0))": lambda x, axis: 2 * reverse_cumsum(x, axis),
    "max(s <= t: x[m, s])": np.maximum.accumulate,
    "min(t <= s: x[m, s])": lambda x, axis: np.minimum.accumulate(x[:, ::-1], axis)[:, ::-1],
}
# The shape, type, order and clause, and how many kernels scan.
LAYOUTS = {
    "rows": ((3, 4999), F32, "C", "", 1),
    "short rows": ((37, 24), np.int32, "C", "dynamic(M, L)", 1),
    "segments": ((2, 20008), F32, "C", "dynamic(L)", 3),
    "columns": ((40, 99), F32, "F", "", 1),
    "segments of columns": ((18, 4200), np.int32, "F", "dynamic(M, L)", 5),
}


@pytest.mark.parametrize(
    ("value", "layout"),
    [
        (value, layout)
        for i, value in enumerate(PREFIXES)
        for j, layout in enumerate(LAYOUTS)
        if (i + j) % 3 == 0
    ],
)
def test_prefixes_and_suffixes(value, layout, run, rng):
    shape, dtype, order, clause, kernels = LAYOUTS[layout]
    x, op = np.array(rng.integers(-99, 99, shape), dtype, order=order), scan(value, clause)
    assert count_scans(op, x) == len(op.compile(x).kernels) == kernels
    np.testing.assert_array_equal(run(op, x), PREFIXES[value](x, axis=1))


@pytest.mark.parametrize("config", ["V1_U3_TX4_TY8", "V4_U1_TX512", "V2_U2_TX64_TY4", "columns"])
@pytest.mark.parametrize("value", ["sum(s <= t: x[m, s])", "sum(t < s: x[m, s])"])
def test_other_schedules(config, value, rng):
    x, op = F32(rng.integers(-9, 9, (5, 17000))), scan(value).with_options(config=config)
    assert count_scans(op, x) == 3
    np.testing.assert_array_equal(op(x), PREFIXES[value](x, axis=1))


def test_a_config_for_a_plain_reduction_still_works(rng):
    x, op = F32(rng.integers(-9, 9, (2, 300))), scan("sum(s <= t: x[m, s])")
    for config in ("plain", "V1_U1_TX32_TY4_SP2_CL1_rows"):
        np.testing.assert_array_equal(op.with_options(config=config)(x), x.cumsum(1))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("body", "formula", "kernels"),
    [
        (
            "y[m, t] = x[m, t] * exp(sum(s <= t: -abs(x[m, s]) / 64))",
            lambda x: x * np.exp(np.cumsum(-abs(x) / 64, 1)),
            1,
        ),
        (
            "y[m, t] = sum(s <= t: x[m, s]) / sum(s <= t: 1 + abs(x[m, s]))",
            lambda x: x.cumsum(1) / (1 + abs(x)).cumsum(1),
            2,
        ),
        (
            "p[m, t] = exp(x[m, t]) / sum(u: exp(x[m, u])); y[m, t] = sum(s <= t: p[m, s])",
            lambda x: softmax(x).cumsum(1),
            2,
        ),
        (
            "c[m, t < L] = sum(s <= t: x[m, s]); y[m, t] = max(t <= s: c[m, s]) - mean(u: c[m, u])",
            lambda x: (
                np.maximum.accumulate(x.cumsum(1)[:, ::-1], 1)[:, ::-1]
                - x.cumsum(1).mean(1, keepdims=True)
            ),
            None,
        ),
    ],
)
def test_what_fuses(body, formula, kernels, rng):
    op, x = kgen.jit(f"op f(x: T[M, L]) -> (y: T[M, L]) {{ {body} }}"), normal(rng, 3, 520)
    assert count_scans(op, x) > 0 and kernels in (None, len(op.compile(x).kernels))
    assert_close(op(x), formula(x.astype(np.float64)))


def segment_sums(x):
    totals = x.cumsum(1)
    return np.tril(totals[:, :, None] - totals[:, None, :])


@pytest.mark.parametrize(
    ("shape", "value", "formula"),
    [
        ("[M, L]", "y[m, t] = sum(t <= s < 7 * m: x[m, s])", None),
        ("[M, L]", "y[m, t] = sum(u <= m, s <= t: x[u, s])", lambda x: x.cumsum(0).cumsum(1)),
        ("[L]", "y[t] = max(m, s <= t: x[m, s])", lambda x: np.maximum.accumulate(x.max(0))),
        ("[M, L, L]", "y[m, i, j] = sum(j < s <= i: x[m, s])", segment_sums),
    ],
)
def test_further_bounds_and_axes(shape, value, formula, rng):
    op = kgen.jit(f"op f(x: T[M, L]) -> (y: T{shape}) {{ {value} }}")
    x = F32(rng.integers(-9, 9, (12, 70)))
    below = np.arange(70) < 7 * np.arange(12)[:, None]
    assert count_scans(op, x) > 0 and "below" not in op.compile(x).ir
    np.testing.assert_array_equal(op(x), formula(x) if formula else reverse_cumsum(x * below, 1))


def test_the_columns_of_a_gemm_are_scanned_in_segments():
    op = kgen.jit("""op f(x: T[M, K], w: T[N, K]) -> (y: T[M, N]) {
      y[m, n] = sum(s <= m: sum(k: x[s, k] * w[n, k]))
    }""").with_options(target="sm_90")
    plan = op.compile(kgen.spec((8192, 1024), F16), kgen.spec((1024, 1024), F16))
    assert "segment = 32" in plan.ir and "rows" not in plan.config


def test_compaction(rng):
    op = kgen.jit("""op f(x: i32[L], y: inout i32[L]) {
      at[t] = where(x[t] > 0, sum(s < t: x[s] > 0), -1)
      y[at[t]] = x[t]
    }""")
    x, y = np.int32(rng.integers(-9, 9, 3000)), np.zeros(3000, np.int32)
    assert count_scans(op, x, y) == 1
    op(x, y)
    np.testing.assert_array_equal(np.trim_zeros(y), x[x > 0])


@pytest.mark.parametrize("bound", ["s < ends[j]", "ends[j] <= s"])
def test_any_other_edge_reads_a_stored_scan(bound, rng):
    op = kgen.jit(f"op f(x: f32[L], ends: i32[J]) -> (y: f32[J]) {{ y[j] = max({bound}: x[s]) }}")
    x, ends = normal(rng, 5000, dtype=F32), np.int32(rng.integers(-99, 5099, 4000))
    assert count_scans(op, x, ends) == 1
    parts = [x[: max(end, 0)] if bound[0] == "s" else x[max(end, 0) :] for end in ends]
    np.testing.assert_array_equal(op(x, ends), [it.max(initial=-np.inf) for it in parts])


@pytest.mark.parametrize(("header", "formula"), [("s <= t", reverse_cumsum), ("t <= s", np.cumsum)])
def test_gradients(header, formula, rng):
    vjp, dy = scan(f"sum({header}: x[m, s])").vjp, F32(rng.integers(-9, 9, (2, 4096)))
    assert count_scans(vjp, dy, dy) == 1
    np.testing.assert_array_equal(vjp(dy, dy), formula(dy, 1))


@pytest.mark.parametrize("length", [5000, 20000])
def test_a_prefix_may_update_its_own_row(length):
    op = kgen.jit("op f(x: inout i32[L]) { x[t] = sum(s <= t: x[s]) }")
    op(x := np.ones(length, np.int32))
    np.testing.assert_array_equal(x, np.arange(1, length + 1))


def test_a_nan_reaches_only_the_prefixes_that_hold_it():
    x = np.ones((1, 20000), F32)
    x[0, 5003] = np.nan
    assert np.isnan(scan("sum(s <= t: x[m, s])")(x)).argmax() == 5003


def test_batch_invariance(rng):
    op = scan("sum(s <= t: x[m, s])", "dynamic(M, L)").with_options(batch_invariant=True)
    x = normal(rng, 20, 9000, dtype=F32)
    whole = op(np.asfortranarray(x))
    np.testing.assert_array_equal(op(x[:1]), whole[:1])
    np.testing.assert_array_equal(op(x[:3, :1001]), whole[:3, :1001])


@pytest.mark.parametrize("value", ["sum(s <= t: x[m, s])", "max(t <= s: x[m, s])"])
@pytest.mark.parametrize("strides", [(4096, 1), (1, 1 << 20)])
def test_all_accesses_are_vectors(value, strides):
    op = scan(value).with_options(target="sm_90")
    (kernel,) = op.compile(kgen.spec((1 << 20, 4096), F16, strides)).kernels
    moves = [it for it in disassemble(kernel.binary).values() if "LDG" in it or "STG" in it]
    assert moves and all(".128" in it for it in moves) and not kernel.spill_bytes
