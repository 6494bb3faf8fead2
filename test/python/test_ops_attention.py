"""kgen.ops.attention and paged_attention, against NumPy in float64."""

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import LIBRARY_EVALUATORS, assert_near, library, wide
from gradients import library_op, torch_gradients

import kgen


@pytest.fixture(params=LIBRARY_EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


def formula(q, k, v, seed=None, *, lengths=None, mask=None, **options):
    """The result, or with its gradient `seed` those of q, k, v and the scores, query by query."""
    q, k, v = wide(q), wide(k), wide(v)
    (batch, heads, count, size), keys = q.shape, k.shape[2]
    scale, window, cap = options.get("scale", size**-0.5), *map(options.get, ("window", "softcap"))
    mask = np.broadcast_to(True if mask is None else mask, (batch, heads, count, keys))
    o, dz = np.zeros((batch, heads, count, v.shape[3])), np.zeros(mask.shape)
    dq, dk, dv = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape)
    for row in np.ndindex(batch, heads, count):
        b, h, i = row
        g = h * k.shape[1] // heads
        seen = range(keys)[: keys if lengths is None else max(lengths[b], 0)]
        if options.get("causal") or window is not None:
            seen = seen[: max(len(seen) - (count - 1 - i), 0)]
        if window is not None:
            seen = seen[max(len(seen) - window, 0) :]
        bias = np.where(mask[row], 0, -np.inf) if mask.dtype == bool else wide(mask[row])
        seen = [j for j in seen if bias[j] != -np.inf]
        if not seen:
            continue
        z = k[b, g, seen] @ q[row] * scale
        z, slope = (cap * np.tanh(z / cap), np.cosh(z / cap) ** -2) if cap else (z, 1)
        p = np.exp(z + bias[seen] - (z + bias[seen]).max())
        p /= p.sum()
        o[row] = p @ v[b, g, seen]
        if seed is not None:
            dz[b, h, i, seen] = change = p * ((v[b, g, seen] - o[row]) @ wide(seed[row]))
            dq[row] = change * slope * scale @ k[b, g, seen]
            dk[b, g, seen] += np.outer(change * slope * scale, q[row])
            dv[b, g, seen] += np.outer(p, wide(seed[row]))
    return o if seed is None else (dq, dk, dv, dz)


def assert_gradients(found, expected, dtype):
    """A gradient rounds the weights, the incoming gradient and that of the scores."""
    for mine, theirs in zip(found, expected, strict=False):
        assert_near(mine, theirs, dtype, slack=2)


def draw(rng, dtype, queries=9, keys=21, heads=4, groups=2, batch=2):
    """q and k are laid out as a projection leaves them."""
    q = normal(rng, batch, queries, heads, 16, dtype=dtype).swapaxes(1, 2)
    k = normal(rng, batch, keys, groups, 16, dtype=dtype).swapaxes(1, 2)
    return q, k, normal(rng, batch, groups, keys, 24, dtype=dtype)


def spoil(lengths, *arrays):
    for array in arrays:
        for entry, length in zip(array, lengths, strict=True):
            entry[:, max(length, 0) :] = np.nan


BOOL_MASK = np.random.default_rng(1).random((2, 1, 9, 21)) < 0.6
BOOL_MASK[1, 0, 4] = False
BIAS = np.where(BOOL_MASK[1], normal(np.random.default_rng(2), 4, 9, 21, dtype=F32), -np.inf)
LENGTHS = np.int32([17, 5])
VARIANTS = {
    "plain": (F16, {}),
    "causal": (BF16, {"causal": True, "scale": -0.3}),
    "window": (F32, {"window": 4, "softcap": 1.5, "mask": BIAS}),
    "all": (F16, {"causal": True, "mask": BOOL_MASK, "lengths": LENGTHS}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention(ops, rng, variant):
    dtype, options = VARIANTS[variant]
    q, k, v = draw(rng, dtype)
    spoil(options.get("lengths", [21, 21]), k, v)
    assert_near(ops.attention(q, k, v, **options), formula(q, k, v, **options), dtype)


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients(torch, torch_device, rng, variant):
    dtype, options = VARIANTS[variant]
    (q, k, v), seed = draw(rng, dtype), normal(rng, 2, 4, 9, 24, dtype=dtype)
    spoil(options.get("lengths", [21, 21]), k, v)
    found = torch_gradients(torch, torch_device, kgen.ops.attention, (q, k, v), seed, **options)
    assert_gradients(found, formula(q, k, v, seed, **options), dtype)


def test_nothing_past_a_length_reaches_a_gradient(every_emulator, rng):
    (q, k, v), seed = draw(rng, BF16, batch=3), normal(rng, 3, 4, 9, 24, dtype=BF16)
    lengths = np.int64([17, 0, 5])
    spoil(lengths, k, v)
    found = library_op("attention", "attention_ragged").vjp(q, k, v, lengths, seed)
    assert_gradients(found, formula(q, k, v, seed, lengths=lengths), BF16)
    assert not any(it[1].any() for it in found)
    assert not any(it[2, :, 5:].any() for it in found[1:])


def test_an_additive_mask_has_a_gradient(torch, rng):
    (q, k, v), seed = draw(rng, F32), normal(rng, 2, 4, 9, 24, dtype=F32)

    def biased(q, k, v, mask):
        return kgen.ops.attention(q, k, v, mask=mask)

    found = torch_gradients(torch, "cpu", biased, (q, k, v, BIAS), seed)
    *expected, scores = formula(q, k, v, seed, mask=BIAS)
    assert_gradients(found, [*expected, scores.sum(0)], F32)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 0},
        {"window": 1},
        {"window": 2**40},
        {"window": 3, "lengths": np.int64([2**40, -3])},
        {"lengths": np.int32([0, 22])},
        {"mask": BOOL_MASK[0, 0, 0]},
        {"mask": np.array(False)},
        {"mask": BIAS[:, :1].astype(F16), "scale": 0},
    ],
)
def test_the_edges_of_the_options(monkeypatch, rng, options):
    inputs = draw(rng, F32)
    found = library("reference", monkeypatch).attention(*inputs, **options)
    assert_near(found, formula(*inputs, **options), F32)


def test_large_finite_masks(rng):
    q, k, v = draw(rng, F16)
    found = kgen.ops.attention(q, k, v, mask=np.where(BOOL_MASK, 0, -1e30).astype(F32))
    expected = formula(q, k, v, mask=BOOL_MASK)
    expected[1, :, 4] = wide(v[1]).mean(1).repeat(2, 0)
    assert_near(found, expected, F16)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_arrays(rng, empty):
    q, k, v = draw(rng, F16, **{empty: 0})
    found = kgen.ops.attention(q, k, v, causal=True)
    assert found.shape == (*q.shape[:3], 24) and not found.any()


def averaging(queries, values):
    """With q and k of 0, a result is the mean of the values that it sees."""
    v = np.float32(values).reshape(1, 1, -1, 1)
    return np.zeros((1, 1, queries, 8), F32), np.zeros((1, 1, len(values), 8), F32), v


def test_a_fully_masked_row(torch):
    inputs, mask = averaging(2, [1, 3]), np.array([[True, True], [False, False]])
    assert kgen.ops.attention(*inputs, mask=mask).ravel().tolist() == [2, 0]
    seed = np.ones((1, 1, 2, 1), F32)
    dq, dk, dv = torch_gradients(torch, "cpu", kgen.ops.attention, inputs, seed, mask=mask)
    assert dv.ravel().tolist() == [0.5, 0.5] and not dq.any() and not dk.any()


@pytest.mark.parametrize(
    ("values", "expected"), [([0, 1, 2, 3, 4], [1.5, 2]), ([1, 3], [0, 0, 0, 1, 2])]
)
def test_causal_masks_with_unequal_lengths(values, expected):
    found = kgen.ops.attention(*averaging(len(expected), values), causal=True)
    np.testing.assert_allclose(found.ravel(), expected, rtol=1e-6)


def test_groups_of_seven_heads():
    q, k = np.zeros((1, 28, 3, 16), F16), np.zeros((1, 4, 4, 16), F16)
    found = kgen.ops.attention(q, k, k + np.arange(4, dtype=F16)[:, None, None])
    np.testing.assert_array_equal(found, q + (np.arange(28) // 7)[:, None, None])


def test_options_that_are_off_leave_nothing():
    q = kgen.spec((2, 4, 64, 16), "f16")
    ir = library_op("attention", "attention").compile(q, q, q).ir
    assert "tanh" not in ir and "below[" not in ir
    assert ir.count("cmpi") == 1, "only whether there are any keys"


def zeros(*shape, dtype=F16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(2, 3, 5, 8)}, ValueError, "'q' has 3 heads, which the 2 of 'k' do not divide"),
        ({"k": zeros(2, 0, 7, 8)}, ValueError, "4 heads, which the 0 of 'k'"),
        ({"q": zeros(4, 5, 8)}, ValueError, r"'q' has shape \[4, 5, 8\], but must be \[B, H, S, D"),
        ({"k": zeros(2, 2, 7, 16)}, ValueError, "(?=.*'k')(?=.*16)(?=.*8)"),
        ({"v": zeros(2, 2, 6, 8)}, ValueError, "(?=.*'v')(?=.*6)(?=.*7)"),
        ({"v": zeros(2, 2, 7, 8, dtype=F32)}, TypeError, "(?=.*'v')(?=.*f32)(?=.*f16)"),
        ({"q": zeros(2, 4, 5, 8, dtype=np.int8)}, TypeError, "i8, but must be f32, f16 or bf16"),
        ({"q": [1.0]}, TypeError, "'q'"),
        ({"mask": zeros(5, 6)}, ValueError, r"\[5, 6\], which does not broadcast to \[2, 4, 5, 7"),
        ({"mask": zeros(5, 7, dtype=np.int64)}, TypeError, "'mask' is i64, but must be bool, f32"),
        ({"window": -1}, ValueError, "'window' must be at least 0, not -1"),
        ({"window": (3, 0)}, TypeError, "'window' must be an integer, not tuple"),
        ({"softcap": 0}, ValueError, "'softcap' must be positive and finite, not 0"),
        ({"scale": "1"}, TypeError, "'scale' must be a number, not str"),
        ({"lengths": zeros(2)}, TypeError, "'lengths' is f16, but must be i32 or i64"),
        ({"lengths": np.int32([1, 2, 3])}, ValueError, "(?=.*'lengths')(?=.*3)(?=.*2)"),
    ],
)
def test_mistakes(changes, error, message):
    arguments = {"q": zeros(2, 4, 5, 8), "k": zeros(2, 2, 7, 8), "v": zeros(2, 2, 7, 8)}
    with pytest.raises(error, match=message):
        kgen.ops.attention(**arguments | changes)
    assert kgen.cache.stats().compiles == 0


def test_one_torch_graph_serves_all_sizes(torch, rng):
    from torch._dynamo.testing import CompileCounterWithBackend

    def attend(q, k, v, mask, lengths, window):
        return kgen.ops.attention(q, k, v, window=window, mask=mask, lengths=lengths)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for batch, queries, keys, window in [(3, 9, 21, 5), (5, 11, 23, 6)]:
        inputs = [it.copy() for it in draw(rng, F32, queries, keys, batch=batch)]
        seed = normal(rng, batch, 4, queries, 24, dtype=F32)
        options = {"mask": rng.random((queries, keys)) < 0.8, "window": window}
        options["lengths"] = rng.integers(0, keys, batch)
        found = torch_gradients(torch, "cpu", compiled, inputs, seed, **options)
        assert_gradients(found, formula(*inputs, seed, **options), F32)
    assert counter.frame_count == 1


def test_autocast(torch):
    q = torch.empty(1, 2, 3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert kgen.ops.attention(q, q, q).dtype == torch.bfloat16


def test_jax(jax, rng):
    (q, k, v), seed = draw(rng, F32), normal(rng, 2, 4, 9, 24, dtype=F32)

    def loss(q, k, v, mask, lengths):
        return (kgen.ops.attention(q, k, v, causal=True, mask=mask, lengths=lengths) * seed).sum()

    found = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(q, k, v, BIAS, LENGTHS)
    *expected, scores = formula(q, k, v, seed, causal=True, mask=BIAS, lengths=LENGTHS)
    assert_gradients(found, [*expected, scores.sum(0)], F32)


# Entries 0 and 3 share their first page. Pages 0 and 7 are in no one's use, and hold NaN.
TABLE = np.int32([[5, 1, 3, 0], [7, -1, 2**31 - 1, 5], [2, 99, 5, 1], [5, 4, 6, 8]])
PAGED_LENGTHS = np.int32([14, 0, 2, 24])
PAGED = {"plain": (F16, {}), "window": (BF16, {"window": 7, "scale": 0.2, "softcap": 2.0})}


def draw_paged(rng, dtype):
    """The arguments, and the same as those of `formula`."""
    q, *pages = (normal(rng, *it, dtype=dtype) for it in [(4, 6, 16), (9, 6, 2, 16), (9, 6, 2, 8)])
    for each in pages:
        each[[0, 7]] = each[2:4, 2:] = np.nan
    unpaged = [it[TABLE % 9].reshape(4, 24, 2, -1).swapaxes(1, 2) for it in pages]
    return (q, *pages, TABLE, PAGED_LENGTHS), (q[:, :, None], *unpaged)


def paged_gradients(unpaged, seed, options):
    dq, *found, _ = formula(*unpaged, seed[:, :, None], lengths=PAGED_LENGTHS, **options)
    pages = [np.zeros((9, 6, 2, it.shape[3])) for it in found]
    for total, each in zip(pages, found, strict=True):
        np.add.at(total, TABLE % 9, each.swapaxes(1, 2).reshape(4, 4, 6, 2, -1))
    return dq[:, :, 0], *pages


@pytest.mark.parametrize("variant", PAGED)
def test_paged_attention(ops, rng, variant):
    dtype, options = PAGED[variant]
    arguments, unpaged = draw_paged(rng, dtype)
    expected = formula(*unpaged, lengths=PAGED_LENGTHS, **options)[:, :, 0]
    assert_near(ops.paged_attention(*arguments, **options), expected, dtype)


@pytest.mark.parametrize("variant", PAGED)
def test_paged_gradients_in_a_torch_graph(torch, torch_device, rng, variant):
    dtype, options = PAGED[variant]
    (arguments, unpaged), seed = draw_paged(rng, dtype), normal(rng, 4, 6, 8, dtype=dtype)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *arrays: kgen.ops.paged_attention(*arrays, **options),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    found = torch_gradients(torch, torch_device, compiled, arguments, seed)
    assert_gradients(found, paged_gradients(unpaged, seed, options), dtype)


def test_paged_gradients_in_jax(jax, rng):
    (arguments, unpaged), seed = draw_paged(rng, F32), normal(rng, 4, 6, 8, dtype=F32)
    gradient = jax.grad(lambda *it: (kgen.ops.paged_attention(*it) * seed).sum(), (0, 1, 2))
    assert_gradients(jax.jit(gradient)(*arguments), paged_gradients(unpaged, seed, {}), F32)


def test_decoding_at_many_sizes_needs_few_kernels(rng, nvrtc):
    op, sources = library_op("attention", "paged_attention").with_options(target="sm_90"), set()
    for batch, width in zip(rng.integers(1, 65, 300), 2 ** rng.uniform(6, 12, 300), strict=True):
        pages = kgen.spec((batch * int(width), 16, 8, 128), "bf16")
        table, lengths = kgen.spec((batch, int(width)), "i32"), kgen.spec((batch,), "i32")
        plan = op.compile(kgen.spec((batch, 32, 128), "bf16"), pages, pages, table, lengths)
        sources |= {kernel.source for kernel in plan.kernels}
    assert len(sources) <= 12


def test_a_page_or_a_length_out_of_range(rng):
    (*arrays, _), unpaged = draw_paged(rng, F16)
    found = kgen.ops.paged_attention(*arrays, np.int32([14, -5, 7, 2**31 - 1]))
    expected = formula(*unpaged, lengths=PAGED_LENGTHS)[:, :, 0]
    assert np.isnan(found[2]).all()
    assert_near(found[[0, 1, 3]], expected[[0, 1, 3]], F16)


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (0, zeros(4, 5, 16), ValueError, "'q' has 5 heads, which the 2 of 'k_pages' do not divide"),
        (0, zeros(4, 6, 1, 16), ValueError, r"\[4, 6, 1, 16\], but must be \[B, H, D\]"),
        (2, zeros(9, 5, 2, 8), ValueError, "(?=.*'v_pages')(?=.*5)(?=.*6)"),
        (3, zeros(4, 4), TypeError, "'table' is f16, but must be i32 or i64"),
        (3, TABLE[:3], ValueError, "(?=.*'table')(?=.*3)(?=.*4)"),
        (4, None, TypeError, "'lengths'"),
    ],
)
def test_paged_mistakes(rng, place, value, error, message):
    arguments = list(draw_paged(rng, F16)[0])
    arguments[place] = value
    with pytest.raises(error, match=message):
        kgen.ops.paged_attention(*arguments)
    assert kgen.cache.stats().compiles == 0
