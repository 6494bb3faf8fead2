"""Fusion keeps the meaning of statements that share memory, and the library's launch counts."""

import re

import numpy as np
import pytest
from checking import F32, check, normal

import kgen

CENTER = "op center(x: f32[M, N]) -> (y: f32[M, N]) { y[m, n] = x[m, n] - max(k: x[m, k]) }"
UPDATE = "op center(x: inout f32[M, N]) { x[m, n] = x[m, n] - max(k: x[m, k]) }"


@pytest.mark.parametrize("config", [None, "TX32_U1_SP3_rows", "TX32_U1_CL2_rows"])
def test_a_row_is_reduced_before_it_is_overwritten(rng, config):
    x = normal(rng, 3, 700, dtype=F32)
    expected, y = x - x.max(axis=1, keepdims=True), x.copy()
    kgen.jit(CENTER).with_options(config=config)(x, out=x)
    kgen.jit(UPDATE).with_options(config=config)(y)
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(y, expected)


def test_plain_threads_do_not_overwrite_the_row_that_they_all_reduce(rng):
    x = normal(rng, 3, 700, dtype=F32)
    with pytest.raises(ValueError, match="this op cannot do that in place"):
        kgen.jit(CENTER).with_options(config="plain")(x, out=x)
    with pytest.raises(ValueError, match="plain cannot update a tensor in the kernel that reduces"):
        kgen.jit(UPDATE).with_options(config="plain")(x)


def test_a_small_update_of_reduced_rows_beside_a_large_kernel(rng):
    op = kgen.jit("""
    op both(a: f32[K], x: inout f32[M, N]) -> (b: f32[K]) {
      b[k] = 2 * a[k]
      x[m, n] = x[m, n] - max(k: x[m, k])
    }""")
    a, x = normal(rng, 8192, dtype=F32), normal(rng, 9, 40, dtype=F32)
    expected = x - x.max(axis=1, keepdims=True)
    np.testing.assert_array_equal(op(a, x), 2 * a)
    np.testing.assert_array_equal(x, expected)


def test_an_indexed_update_reads_memory_as_it_was_even_where_subscripts_repeat():
    op = kgen.jit("op mark(c: inout i32[L], at: i32[N]) { c[at[n]] = c[at[n]] + 1 }")
    counts = np.zeros(4, np.int32)
    with pytest.warns(RuntimeWarning, match="only one update"):
        op(counts, np.arange(5000, dtype=np.int32) % 3)
    assert counts.tolist() == [1, 1, 1, 0]


def test_two_tensors_trade_places(rng):
    op = kgen.jit("""
    op trade(a: inout f32[M, N], b: inout f32[N, M], total: inout f32[M]) {
      t[m, n] = a[m, n]
      a[m, n] = b[n, m] + total[m]
      b[n, m] = t[m, n]
      total[m] = max(n: t[m, n])
    }""")
    a, b, total = (normal(rng, *shape, dtype=F32) for shape in [(20, 33), (33, 20), (20,)])
    expected = b.T + total[:, None], a.T.copy(), a.max(axis=1)
    op(a, b, total)
    for found, wanted in zip((a, b, total), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def chain(step, length):
    steps = [f"t{i + 1}[m, n] = {step.replace('@', f't{i}')}" for i in range(length)]
    lines = ["t0[m, n] = x[m, n]", *steps, f"y[m, n] = t{length}[m, n]"]
    return kgen.jit("op chain(x: f32[N, N]) -> (y: f32[N, N]) {\n" + "\n".join(lines) + "\n}")


@pytest.mark.parametrize(
    "step",
    [
        "@[m, n] * 0.5 + @[n, m] * 0.5 + x[m, n]",
        "@[m, n] * 0.5 + x[m, n] - max(k: @[m, k]) * 0.25",
    ],
)
def test_the_plan_of_a_long_chain_grows_as_the_chain_does(rng, step):
    x = normal(rng, 12, 12, dtype=F32)
    check(chain(step, 16), x, limit=1e-4)
    short, long = (len(chain(step, n).compile(x).ir.splitlines()) for n in (60, 240))
    assert long < 5 * short


def half(*shape):
    return np.zeros(shape, np.float16)


X, TABLE, AT = half(2, 8, 4, 64), half(8, 32), np.zeros((2, 8), np.int32)
ROWS, WEIGHT, TOKENS = half(256, 128), half(512, 128), half(2, 128, 128)
ANGLES = [
    {"cos": TABLE, "sin": TABLE},
    {"cos": TABLE, "sin": TABLE, "positions": AT, "interleaved": True},
    {"positions": AT, "rotary_dim": 32},
    {"scaling": {"rope_type": "linear", "factor": 2.0}},
]


@pytest.mark.parametrize("target", ["emu:sm_90", "emu:gfx942"])
@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        *[("rope", (X,), angles) for angles in ANGLES],
        *[("rope_qk", (X, half(2, 8, 2, 64)), angles) for angles in ANGLES[1:3]],
        ("qkv_rope", (TOKENS, WEIGHT, half(512)), {"heads": 4, "kv_heads": 2}),
        ("swiglu", (ROWS, WEIGHT), {}),
        ("linear", (ROWS, WEIGHT, half(512)), {"act": "gelu", "residual": half(256, 512)}),
        ("rms_norm", (ROWS, half(128)), {}),
        ("layer_norm", (ROWS, half(128), half(128)), {}),
        ("softmax", (ROWS,), {}),
    ],
)
def test_library_ops_are_one_launch(target, name, arguments, keywords):
    with kgen.options(target=target):
        getattr(kgen.ops, name)(*arguments, **keywords)
    # Each kernel of a new plan is either compiled or found.
    stats = kgen.cache.stats()
    assert (stats.compiles, stats.memory_hits, stats.disk_hits) == (1, 0, 0)


NORMED = """op normed(x: f32[M, K], w: f32[N, K]) -> (y: f32[M, N]) {
  y[m, n] = sum(k: w[n, k] * x[m, k]) * rsqrt(mean(k: square(x[m, k])))
}"""
AVERAGED = """op averaged(p: f32[H, L], v: f32[H, L, S], at: i32[]) -> (y: f32[H, S]) {
  y[h, s] = sum(t < at[]: exp(p[h, t]) * v[h, t, s]) / sum(t < at[]: exp(p[h, t]))
}"""


@pytest.mark.parametrize(
    ("config", "launches"),
    [
        *[(config, 1) for config in (None, "plain", "rows", "columns", "CL2_rows", "CL2_columns")],
        ("SP3_rows", 2),
        ("SP3_columns", 2),
    ],
)
def test_a_reduction_that_reads_nothing_more_rides_along(rng, config, launches):
    w = normal(rng, 700, 37, dtype=F32).T
    calls = [(NORMED, normal(rng, rows, 700, dtype=F32), w) for rows in (1, 3)]
    p, v = normal(rng, 3, 700, dtype=F32), normal(rng, 3, 700, 10, dtype=F32)
    v[:, 601:] = np.nan
    for source, *arguments in [*calls, (AVERAGED, p, v, np.array(601, np.int32))]:
        assert len(check(kgen.jit(source), *arguments, config=config).kernels) == launches


ATTEND = """op attend(q: f32[H, S], k: f32[H, L, S], v: f32[H, L, S], at: i32[{}])
    -> (y: f32[H, S]) {{
  score[h, t] = sum(s: q[h, s] * k[h, t, s])
  weight[h, t] = exp(score[h, t] - max(u < at[{axis}]: score[h, u]))
  y[h, s] = sum(t < at[{axis}]: weight[h, t] * v[h, t, s]) / sum(t < at[{axis}]: weight[h, t])
}}"""


@pytest.mark.parametrize("bounds", [0, 37, 200, 999, [5, 200, 61]], ids=str)
@pytest.mark.parametrize(
    "first", ["", "plain", "TX64_TY2_rows", "TX8_TY5_rows", "CL2_rows", "SP2_rows+", "columns"]
)
def test_a_reduction_that_is_read_below_a_bound(rng, bounds, first):
    at = np.array(bounds, np.int32)
    op = kgen.jit(ATTEND.format("H" * at.ndim, axis="h" * at.ndim))
    q, k, v = (normal(rng, *shape, dtype=F32) for shape in [(3, 72), (3, 200, 72), (3, 200, 72)])
    # With one multiprocessor, each block takes several turns.
    plan = check(op, q / 8, k, v, at, config=f"{first}++", options={"sm_margin": 1000})
    assert "kg.needed" in plan.ir


def test_the_grids_do_not_grow_with_the_capacity():
    def grids(capacity):
        op, cache = kgen.jit(ATTEND.format("", axis="")), kgen.spec((32, capacity, 128), "f32")
        op = op.with_options(config="V4_U1_TX32_TY4_SP1_CL1_rows+SP1_CL1_TY1_rows+SP1_CL1_TX8_V4")
        plan = op.compile(kgen.spec((32, 128), "f32"), cache, cache, kgen.spec((), "i32"))
        return re.findall(r"blocks (\d+)\(", plan.ir)

    assert grids(1 << 12) == grids(1 << 18) == ["2112", "32", "128"]


@pytest.mark.parametrize("config", [None, "SP2_rows", "SP2_columns"])
def test_a_rider_may_be_written_before_its_host(rng, config):
    op = kgen.jit("""op f(x: f32[K], w: f32[N, K]) -> (y: f32[N]) {
      top[] = max(k: x[k])
      y[n] = sum(k: w[n, k] * x[k]) / top[]
    }""")
    check(op, normal(rng, 600, dtype=F32), normal(rng, 600, 5, dtype=F32).T, config=config)


def test_a_rounded_value_that_is_read_below_a_bound(rng):
    op = kgen.jit("""op f(a: T[M, K], b: T[N, K], c: T[M, J], d: T[N, J], at: i32[]) -> (y: T[M]) {
      s[m, n] = T(sum(k: a[m, k] * b[n, k]) + sum(j: c[m, j] * d[n, j]))
      y[m] = max(n < at[]: s[m, n])
    }""")
    arrays = [normal(rng, 16, width) for width in (32, 32, 16, 16)]
    check(op, *arrays, np.array(9, np.int32))


@pytest.mark.parametrize(("rows", "kind"), [(4, "rows"), (16, "rows"), (64, "wgmma")])
def test_a_gemm_of_few_rows_skips_the_columns_past_a_bound(rng, rows, kind):
    op = kgen.jit("""op f(q: f16[G, Q, S], k: f16[G, L, S], at: i32[]) -> (y: f32[G, Q]) {
      y[g, h] = max(t < at[]: sum(s: q[g, h, s] * k[g, t, s]))
    }""")
    # A sum this long makes no chain of a few rows.
    plan = check(op, normal(rng, 2, rows, 320), normal(rng, 2, 128, 320), np.array(70, np.int32))
    assert plan.config.partition("+")[0].endswith(f"_{kind}")


def test_a_long_reduction_is_not_repeated_by_each_block_that_stores(rng):
    op = kgen.jit("""op f(x: T[M, N], p: i32[S]) -> (y: T[M, N]) {
      y[m, n] = x[m, n] * max(s: p[s]) }""")
    x, p = normal(rng, 64, 1024), rng.integers(0, 9, 4096).astype(np.int32)
    plan = check(op, x, p)
    assert plan.config.endswith("_map") and "would compute it again" in plan.explain()
    assert len(op.compile(x, p[:100]).kernels) == 1
    # A config that was written for one kernel still gives the right result.
    check(op, x, p, config="V8_U4_TX128_TY1_SP16_CL1_rows")
