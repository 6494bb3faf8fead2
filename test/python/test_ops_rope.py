"""rope, rope_qk and qkv_rope, against NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest
from evaluators import LIBRARY_EVALUATORS, assert_close, library, wide
from formulas import frequencies, rotated, tables

import kgen


@pytest.fixture(params=LIBRARY_EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


def uniform(rng, *shape, dtype=np.float32):
    return rng.uniform(-1, 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "interleaved", "dtype"),
    [
        ((9, 8), False, np.float16),
        ((5, 16), True, np.float32),
        ((1, 5, 3, 16), True, ml_dtypes.bfloat16),
        ((2, 5, 1, 16), False, np.float32),
        ((2, 1, 3, 8), True, np.float32),
    ],
)
def test_tables(ops, rng, shape, interleaved, dtype):
    x, (cos, sin) = uniform(rng, 2, 5, 3, 16, dtype=dtype), uniform(rng, 2, *shape, dtype=dtype)
    rows = (cos[:5, None], sin[:5, None]) if len(shape) == 2 else (cos, sin)
    found = ops.rope(x, cos, sin, interleaved=interleaved)
    assert_close(found, rotated(x, *rows, interleaved), dtype)


@pytest.mark.parametrize("shape", [(5,), (2, 5)])
def test_positions_pick_rows(ops, rng, shape):
    x, (cos, sin) = uniform(rng, 2, 5, 3, 8), uniform(rng, 2, 30, 4)
    at = rng.integers(0, 30, shape)
    expected = rotated(x, cos[at][..., None, :], sin[at][..., None, :])
    assert_close(ops.rope(x, cos, sin, positions=at), expected)


def test_a_packed_slice_of_each_head_in_place(ops, rng):
    whole = uniform(rng, 4, 3, 48)
    before, x, at = whole.copy(), whole[..., 32:], np.array([3, 0, 1, 2], np.int32)
    expected = rotated(x, *tables(at, frequencies(16)))
    assert ops.rope(x, positions=at, out=x) is x
    assert_close(x, expected)
    np.testing.assert_array_equal(whole[..., :32], before[..., :32])


def test_theta_counts_positions_from_zero(ops, rng):
    x = uniform(rng, 2, 3, 7, 8).transpose(0, 2, 1, 3)
    expected = rotated(x, *tables(range(7), frequencies(8, 500)), interleaved=True)
    assert_close(ops.rope(x, theta=500, interleaved=True), expected)


@pytest.mark.parametrize(("size", "width"), [(80, 20), (96, 24)])
def test_partial_rotary_keeps_the_tail(ops, rng, size, width):
    x = uniform(rng, 1, 1, 2, size, dtype=np.float16)
    y = ops.rope(x, positions=np.array([700]), rotary_dim=width)
    assert_close(y, rotated(x, *tables([700], frequencies(width)), width=width), np.float16)
    np.testing.assert_array_equal(y[..., width:], x[..., width:])


@pytest.mark.parametrize("position", [4095, 131071, 1048575])
@pytest.mark.usefixtures("every_emulator")
def test_the_error_of_an_angle_is_in_proportion_to_the_position(position):
    x = np.repeat(np.array([1, 0], np.float32), 64).reshape(1, 1, 128)
    y = kgen.ops.rope(x, positions=np.array([position]))
    assert np.abs(y - rotated(x, *tables([position], frequencies(128)))).max() < 1.2e-7 * position


@pytest.mark.usefixtures("every_emulator")
def test_a_token_stride_of_2_to_the_30(rng):
    # Pages that are never touched take no memory.
    x = np.lib.stride_tricks.as_strided(np.empty(2**31 + 64, np.float16), (3, 1, 64), (2**31, 0, 2))
    x[...], at = uniform(rng, 3, 1, 64), np.arange(3)
    assert_close(kgen.ops.rope(x, positions=at), rotated(x, *tables(at, frequencies(64))))


def test_angles_never_pass_through_the_type_of_x(ops, rng):
    x, at = uniform(rng, 3, 1, 128, dtype=ml_dtypes.bfloat16), np.array([256, 257, 4095])
    assert_close(ops.rope(x, positions=at), rotated(x, *tables(at, frequencies(128))), x.dtype)


def llama3(w):
    wavelength = 2 * np.pi / w
    smooth = (64 / wavelength - 1) / (4 - 1)
    between = (1 - smooth) * w / 8 + smooth * w
    return np.select([wavelength > 64, wavelength < 16], [w / 8, w], between)


def yarn(w):
    # Of 16 pairs over 256 positions, pair 0.42 turns 32 times and pair 6.44 once.
    ramp = np.clip(np.arange(16) / 7, 0, 1)
    return w * (1 - ramp) + w / 4 * ramp


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3["original_max_position_embeddings"] = 64
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("scaling", "stretch", "gain"),
    [
        ({"type": "linear", "factor": 2.5}, lambda w: w / 2.5, 1),
        (LLAMA3, llama3, 1),
        (YARN, yarn, 1 + 0.1 * np.log(4)),
        ({**YARN, "attention_factor": 1.0}, yarn, 1),
    ],
)
def test_scaling(ops, rng, scaling, stretch, gain):
    x = uniform(rng, 1, 12, 2, 32)
    expected = rotated(x, *tables(range(12), stretch(frequencies(32)), gain))
    assert_close(ops.rope(x, scaling=scaling), expected)


def test_no_tokens(ops):
    assert ops.rope(np.zeros((2, 0, 3, 8), np.float32)).shape == (2, 0, 3, 8)


@pytest.mark.parametrize("source", ["shared", "per_head", "rows", "theta"])
def test_rope_qk(ops, rng, source):
    q, k = uniform(rng, 2, 5, 4, 8), uniform(rng, 2, 5, 4 if source == "per_head" else 2, 8)
    cos, sin = uniform(rng, 2, 2, 5, 4 if source == "per_head" else 1, 4)
    options = {"cos": cos, "sin": sin}
    if source == "rows":
        q, k, at = q[0], k[0], np.array([4, 4, 0, 1, 2])
        options = {"cos": cos[0, :, 0], "sin": sin[0, :, 0], "positions": at}
        cos, sin = cos[0, at], sin[0, at]
    elif source == "theta":
        options, (cos, sin) = {}, tables(range(5), frequencies(8))
    for found, x in zip(ops.rope_qk(q, k, **options), (q, k), strict=True):
        assert_close(found, rotated(x, cos, sin))


@pytest.mark.parametrize(
    ("source", "rotate_k", "rotate_v", "width"),
    [("shared", True, False, 8), ("rows", True, True, 8), ("theta", False, True, 4)],
)
def test_qkv_rope(ops, rng, source, rotate_k, rotate_v, width):
    x, weight, bias = uniform(rng, 2, 5, 24), uniform(rng, 64, 24), uniform(rng, 64)
    cos, sin = uniform(rng, 2, 5, 1, 4)
    options = {"cos": cos[:, 0], "sin": sin[:, 0]}
    if source == "rows":
        x, at = x[0], np.array([4, 4, 0, 1, 2])
        options["positions"], cos, sin = at, cos[at], sin[at]
    elif source == "theta":
        options, bias, (cos, sin) = {"rotary_dim": width}, None, tables(range(5), frequencies(4))
    found = ops.qkv_rope(
        x, weight, bias, heads=4, kv_heads=2, rotate_k=rotate_k, rotate_v=rotate_v, **options
    )
    heads = (wide(x) @ wide(weight).T + (0 if bias is None else bias)).reshape(*x.shape[:-1], 8, 8)
    parts = np.split(heads, [4, 6], axis=-2)
    for y, part, turns in zip(found, parts, (True, rotate_k, rotate_v), strict=True):
        assert_close(y, rotated(part, cos, sin, width=width) if turns else part)


def test_torch_views(torch, rng):
    x, (cos, sin) = uniform(rng, 2, 5, 3, 8), uniform(rng, 2, 7, 4)
    table = torch.from_numpy(np.stack([cos, sin], axis=1))
    found = kgen.ops.rope(torch.from_numpy(x), table[:, 0], table[:, 1])
    assert_close(found.numpy(), rotated(x, cos[:5, None], sin[:5, None]))


def zeros(*shape):
    return np.zeros(shape, np.float32)


def both(*shape):
    return {"cos": zeros(*shape), "sin": zeros(*shape)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "'x' must be an array, not list"),
        ({"x": zeros(5, 3, 8)}, ValueError, "must be [B, S, H, D], or [tokens, H, D] with"),
        ({"x": zeros(2, 5, 3, 7)}, ValueError, "the head size must be even, not 7"),
        ({"rotary_dim": 3}, ValueError, "'rotary_dim' must be even, not 3"),
        ({"rotary_dim": 10}, ValueError, "'rotary_dim' is 10, but the head size is only 8"),
        ({"rotary_dim": 0.5}, TypeError, "'rotary_dim' must be an integer, not float"),
        ({"cos": zeros(5, 4)}, ValueError, "'cos' and 'sin' must be given together"),
        (both(5, 3, 8), ValueError, "pass cos[:, :, None] for the first, or cos[None] for the"),
        (both(8), ValueError, "'cos' must have 2 or 4 axes, not 1"),
        (both(5, 6), ValueError, "'cos' is 6, but must be 4 (one per pair) or 8 (one per element)"),
        (both(4, 4), ValueError, "'cos' has 4 rows, but the sequence has 5 tokens"),
        (both(1, 5, 2, 8), ValueError, "[1, 5, 2, 8], which does not broadcast to [2, 5, 3, 8]"),
        ({**both(5, 4), "sin": zeros(5, 8)}, ValueError, "shape [5, 4], but 'sin' has [5, 8]"),
        (
            {**both(5, 4), "cos": kgen.spec((5, 4), "f32")},
            TypeError,
            "is a spec, which only compile() takes",
        ),
        ({**both(1, 5, 1, 4), "positions": np.arange(5)}, ValueError, "2 axes when there are"),
        ({**both(5, 4), "positions": zeros(5)}, TypeError, "'positions' is f32, but must hold"),
        ({"positions": np.arange(4)}, ValueError, "[4], which does not broadcast to [2, 5]"),
        ({"theta": 0}, ValueError, "'theta' must be positive and finite, not 0"),
        ({"theta": "big"}, TypeError, "'theta' must be a number, not str"),
        ({**both(5, 4), "scaling": YARN}, ValueError, "'scaling' applies to angles from theta"),
        ({"scaling": 2.0}, TypeError, "'scaling' must be a dict, not float"),
        ({"scaling": {"type": "ntk"}}, ValueError, "longrope, proportional, yarn, not 'ntk'"),
        ({"scaling": {**YARN, "attn_factor": 1}}, ValueError, "yarn scaling has no key 'attn_"),
        ({"scaling": {"type": "linear"}}, ValueError, "linear scaling needs the key 'factor'"),
        ({"scaling": YARN, "theta": 1}, ValueError, "yarn scaling needs a 'theta' other than 1"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kgen.ops.rope(**{"x": zeros(2, 5, 3, 8), **changes})


def test_bad_arguments_of_the_fused_forms():
    q = zeros(2, 5, 3, 8)
    with pytest.raises(TypeError, match="'out' must be a tuple of 2 arrays"):
        kgen.ops.rope_qk(q, q, out=q)
    with pytest.raises(ValueError, match=re.escape("[20, 8], but must be [6 * D, K] for 2 heads")):
        kgen.ops.qkv_rope(q[0], zeros(20, 8), heads=2)
