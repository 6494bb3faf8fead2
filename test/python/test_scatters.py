"""`+=`, and the gradient of a gather, against NumPy."""

import numpy as np
import pytest
from checking import F16, F32, check, normal
from evaluators import assert_close
from gradients import assert_gradients

import kgen

INDEX_ADD = """
op index_add(at: I[M], x: T[M, D], total: inout T[V, D]) dynamic(M) { total[at[m], d] += x[m, d] }
"""
EMBED = "op embed(w: T[V, D], at: i32[B, S]) -> (y: T[B, S, D]) { y[b, s, d] = w[at[b, s], d] }"


def summed(at, x, rows):
    total, inside = np.zeros((rows, *x.shape[at.ndim :])), (at >= 0) & (at < rows)
    np.add.at(total, at[inside], x[inside])
    return total


def sorts(plan):
    return ".sorted" in plan.ir


def indices(rng, kind, rows, count):
    if kind == "zipf":
        return rng.zipf(1.2, count).astype(np.int64) % rows
    return np.full(count, 77) if kind == "equal" else rng.integers(-3, rows + 3, count)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("kind", ["even", "zipf", "equal"])
@pytest.mark.parametrize(("rows", "count", "sorted_"), [(100, 70, False), (900, 4999, True)])
def test_index_add(target, kind, rows, count, sorted_, rng):
    op = kgen.jit(INDEX_ADD).with_options(target=f"emu:{target}")
    at, x, total = indices(rng, kind, rows, count), normal(rng, count, 8), normal(rng, rows, 8)
    wanted = total + summed(at, x, rows)
    np.testing.assert_allclose(op._reference((at, x, total), {})[1]["total"], wanted)
    assert sorts(op.compile(at, x, total)) == sorted_
    op(at, x, total)
    assert_close(total, wanted)


def test_gradient_of_an_embedding(rng):
    op, w, dy = kgen.jit(EMBED), normal(rng, 2000, 16), normal(rng, 3, 500, 16)
    at = indices(rng, "zipf", 2000, 1500).astype(np.int32).reshape(3, 500)
    assert sorts(op.vjp.compile(w, at, dy))
    assert_close(op.vjp(w, at, dy), summed(at, dy, 2000))


@pytest.mark.parametrize("kind", ["zipf", "equal"])
def test_long_runs_are_summed_in_chunks_of_chunks(kind, rng):
    op, w, dy = kgen.jit(EMBED), normal(rng, 2000, 8), normal(rng, 3, 3001, 8)
    at = indices(rng, kind, 2000, 9003).astype(np.int32).reshape(3, 3001)
    plan = op.vjp.compile(w, at, dy)
    assert plan.ir.count('term.chunks"') == 2 and ".terms" not in plan.ir
    assert_close(op.vjp(w, at, dy), summed(at, dy, 2000))


def test_wide_rows_with_few_terms_need_no_shared_memory(rng):
    op, w, dy = kgen.jit(EMBED), normal(rng, 1500, 1000), normal(rng, 2, 150, 1000)
    at = indices(rng, "zipf", 1500, 300).astype(np.int32).reshape(2, 150)
    plan = op.vjp.compile(w, at, dy)
    assert sorts(plan) and plan.kernels[-1].shared_bytes == 0
    assert_close(op.vjp(w, at, dy), summed(at, dy, 1500))


@pytest.mark.parametrize(
    ("value", "is_stored"), [("x[source[e], d] * e", False), ("sum(c: x[source[e], c]) * d", True)]
)
def test_gathered_values_are_not_stored(value, is_stored, rng):
    op = kgen.jit(f"""op f(x: f32[V, D], source: i32[E], at: i32[E]) -> (y: f32[V, D]) {{
      y[v, d] = 0
      y[at[e], d] += {value}
    }}""")
    x, (source, at) = normal(rng, 900, 12, dtype=F32), rng.integers(0, 900, (2, 4000), np.int32)
    rows = x[source].astype(np.float64)
    terms = rows.sum(1)[:, None] * np.arange(12) if is_stored else rows * np.arange(4000)[:, None]
    plan = op.compile(x, source, at)
    assert sorts(plan) and (is_stored or plan.workspace_bytes < terms.size * 4)
    assert_close(op(x, source, at), summed(at, terms, 900))


def test_a_gather_with_an_offset_is_sorted_too(rng):
    op = kgen.jit("""
    op f(x: T[L, C], at: i32[P]) -> (y: T[P, C]) { y[p, c] = sum(a < 2: x[at[p] + a, c]) }""")
    x, at, dy = (
        normal(rng, 2000, 8),
        rng.integers(0, 2000, 40_000, np.int32),
        normal(rng, 40_000, 8),
    )
    assert sorts(op.vjp.compile(x, at, dy))
    assert_close(op.vjp(x, at, dy), summed(at, dy, 2000) + summed(at + 1, dy, 2000))


def test_each_row_has_its_own_subscripts(rng):
    op = kgen.jit("""
    op count(at: i32[B, M, 2]) -> (y: i32[B, H, W]) dynamic(B) {
      y[b, h, w] = 0
      y[b, at[b, m, 0], at[b, m, 1]] += 1
    }""")
    at = rng.integers(-1, 41, (3, 8000, 2), np.int32)
    bins = [np.arange(41) - 0.5] * 2
    assert sorts(op.compile(at, H=40, W=40))
    np.testing.assert_array_equal(op(at, H=40, W=40), [np.histogram2d(*it.T, bins)[0] for it in at])


def test_ten_times_the_indices_take_about_ten_times_the_workspace():
    op = kgen.jit(EMBED).with_options(target="sm_90").vjp

    def workspace(count):
        shapes = ((50_000, 64), "f16"), ((1, count), "i32"), ((1, count, 64), "f16")
        return op.compile(*(kgen.spec(*it) for it in shapes)).workspace_bytes

    assert workspace(400_000) <= 12 * workspace(40_000)


def test_the_sum_is_rounded_once():
    total = F16([[2048]])
    kgen.jit(INDEX_ADD)(np.zeros(6, np.int32), np.ones((6, 1), F16), total)
    assert total == 2054


def test_a_result_is_added_to_and_has_a_gradient(rng):
    op = kgen.jit("""
    op f(x: f32[M, D], at: i32[M], base: f32[V, D]) -> (y: f32[V, D]) {
      y[v, d] = base[v, d]
      y[at[m], d] += square(x[m, d])
      y[0, d] += 2 * y[1, d]
    }""")
    x, base = normal(rng, 30, 4, dtype=F32), normal(rng, 5, 4, dtype=F32)
    at = rng.integers(-1, 6, 30, np.int32)
    wanted = base + summed(at, x.astype(np.float64) ** 2, 5)
    wanted[0] += 2 * wanted[1]
    np.testing.assert_allclose(op.reference(x, at, base), wanted)
    check(op, x, at, base)
    for evaluator in ("reference", "emulator"):
        assert_gradients(op, evaluator, rng, [x, at, base])


def test_what_is_dropped_has_no_gradient():
    op = kgen.jit("op f(x: f32[M], at: i32[M]) -> (y: f32[2]) { y[v] = 0; y[at[m]] += log(x[m]) }")
    assert op.vjp(F32([2, 0]), np.int32([1, 9]), F32([1, 1])).tolist() == [0.5, 0]


def test_a_diagonal_a_segment_and_a_temporary():
    op = kgen.jit("""
    op f(x: i32[N]) -> (y: f32[N, N + 2]) {
      t[i] = x[i]
      t[i] += 0.5
      y.0[i, j] = 0; y.1[i, j] = 9
      y.0[i, i] += t[i]
    }""")
    assert op(np.int32([1, 2])).tolist() == [[1.5, 0, 9, 9], [0, 2.5, 9, 9]]


def test_an_omitted_subscript_takes_every_term():
    op = kgen.jit("op f(x: f32[M], y: inout f32[V], at: i32[M] = 1) { y[at[m]] += x[m] }")
    op(F32([1, 2, 3]), y := np.zeros(2, F32))
    assert y.tolist() == [0, 6]


def test_a_gathered_update_warns():
    op = kgen.jit("op f(at: i32[M], t: inout f32[V]) { t[at[m]] = t[at[m]] + 1 }")
    with pytest.warns(RuntimeWarning, match=r"line 1: .* 't' .* '\+='"):
        op(np.int32([1, 1]), t := np.zeros(2, F32))
    assert t.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] += x[i]", "'y' is read before it is written"),
        ("t[i] += x[i]", "'t' must be written with '=' before"),
        ("x[i] += 1", "'x' is an input"),
        ("y += x", "give 'y' subscripts"),
        ("y[i] = 0; y[i] += 1; y[i] = 2", "already wrote"),
    ],
)
def test_mistakes_are_located(body, message):
    with pytest.raises(kgen.CompileError, match=r"<string>:1:\d+: .*" + message):
        kgen.jit(f"op f(x: f32[L]) -> (y: f32[L]) {{ {body} }}")
