"""Gradients of the library's ops, against NumPy formulas and central differences."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from checking import as_tuple, channels_last
from evaluators import FURTHER_CHIPS, LIBRARY_EVALUATORS, assert_close, select, wide
from formulas import group_norm_gradients
from gradients import (
    assert_all_close,
    assert_gradients,
    library_op,
    vjp_on,
)

import kgen

QKV = {"H": 2, "KR": 1, "KP": 0, "VR": 0, "VP": 1, "A": 1, "P": 3, "R": 2}
PAIRS, TABLE, ROWS = {"A": 1, "P": 3}, (2, 3, 1, 2, 3), (5, 1, 2, 3)
POSITIONS = np.array([[4, 0, 4], [1, 2, 3]], np.int32)
HEADS, KEYS = (2, 3, 2, 8), (2, 3, 1, 8)
# A tuple stands for a random f32 tensor of that shape.
CALLS = {
    "rows.rms_norm": ([(2, 3, 20), (20,)], {}),
    "rows.layer_norm": ([(10, 20), (20,), (20,)], {}),
    "rows.softmax": ([(3, 20)], {}),
    "group_norm.group_norm": ([(3, 12)], {"G": 2, "act": "gelu"}),
    "group_norm.group_norm_stats": ([(2, 6, 17), (6,), (6,)], {"G": 2}),
    "matmul.gemm": ([(2, 5, 9), (9, 11)], {}),
    "matmul.gemm_scaled": ([(2, 9, 10), (2, 10, 11), (2, 9, 1), (2, 1, 11), 0.5], {"O": "f32"}),
    "matmul.linear": ([(9, 10), (11, 10), (11,), (9, 11), "gelu"], {}),
    "matmul.swiglu": ([(9, 10), (22, 10)], {}),
    "rope.rope_at": ([HEADS, ROWS, ROWS, POSITIONS], {}),
    "rope.rope_theta": ([HEADS], PAIRS),
    "rope_qk.rope_qk": ([HEADS, KEYS, TABLE, TABLE], {}),
    "qkv_rope.qkv_rope": ([(2, 3, 9), (32, 9), (32,), TABLE, TABLE], QKV),
}
# These differ from one of the above only in which ops they call.
COMPOSED = {
    "rope.rope_per_head": ([HEADS, (2, 3, 2, 1, 2, 3), (2, 3, 2, 1, 2, 3)], {}),
    "rope_qk.rope_qk_per_head": ([HEADS, HEADS, (2, 3, 2, 1, 2, 3), (2, 3, 2, 1, 2, 3)], {}),
    "rope_qk.rope_qk_at": ([HEADS, KEYS, ROWS, ROWS, POSITIONS], {}),
    "rope_qk.rope_qk_theta": ([HEADS, KEYS], PAIRS),
    "qkv_rope.qkv_rope_at": ([(2, 3, 9), (32, 9), (32,), ROWS, ROWS, POSITIONS], QKV),
    "qkv_rope.qkv_rope_theta": ([(2, 3, 9), (32, 9), (32,)], QKV),
}


@pytest.fixture(params=LIBRARY_EVALUATORS)
def evaluator(request, monkeypatch):
    return select(request.param, monkeypatch)


def draw(rng, dtype, *shapes):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "evaluator"),
    [(name, each) for name in CALLS for each in LIBRARY_EVALUATORS]
    + [(name, "reference") for name in COMPOSED],
    indirect=["evaluator"],
)
def test_against_differences(name, evaluator, rng):
    arguments, keywords = (CALLS | COMPOSED)[name]
    inputs = [draw(rng, np.float32, x)[0] if isinstance(x, tuple) else x for x in arguments]
    assert_gradients(library_op(*name.split(".")), evaluator, rng, inputs, **keywords)


@pytest.mark.parametrize(
    ("any_chip", "dtype"),
    [("gfx90a", "f16"), ("gfx942", "bf16"), *itertools.product(FURTHER_CHIPS, ["f16", "bf16"])],
)
@pytest.mark.parametrize("name", CALLS | COMPOSED)
def test_the_vendor_compiles_forward_and_backward(compiler_for, name, any_chip, dtype):
    compiler_for(any_chip)
    arguments, keywords = (CALLS | COMPOSED)[name]
    op = library_op(*name.split(".")).with_options(target=any_chip)
    inputs = [np.ones(x, np.float32) if isinstance(x, tuple) else x for x in arguments]
    results = as_tuple(op.reference(*inputs, **keywords))
    types = op._slots.result_types
    seeds = [
        kgen.spec(y.shape, "f32" if "f32" in (kind, keywords.get(kind)) else dtype)
        for y, kind in zip(results, types, strict=True)
    ]
    specs = [kgen.spec(x, dtype) if isinstance(x, tuple) else x for x in arguments]
    for plan in op.compile(*specs, **keywords), op.vjp.compile(*specs, *seeds, **keywords):
        assert plan.kernels
        for kernel in plan.kernels:
            assert (
                any_chip.encode() in kernel.binary + kernel._log.encode() and not kernel.spill_bytes
            )


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "saves"),
    [
        ((2, 40, 6, 6), channels_last, np.float16, True),
        ((2, 4, 3, 5), np.asarray, np.float32, True),
        ((2, 4, 2, 3, 5), np.asarray, ml_dtypes.bfloat16, False),
    ],
)
def test_group_norm_with_silu(evaluator, rng, shape, layout, dtype, saves):
    x, dy = (layout(rng.normal(mean, 0.5, shape).astype(dtype)) for mean in (-2.3, 0))
    weight, bias = rng.random((2, shape[1]), np.float32)
    groups = wide(x).reshape(2, 2, -1)
    stats = np.stack([groups.mean(2), groups.var(2)], 2).astype(np.float32)
    vjp = vjp_on(library_op("group_norm", "group_norm_stats"), evaluator)
    saved = {"mean_var_out": stats} if saves else None
    found = vjp(x, weight, bias, dy, None, G=2, act="silu", saved=saved)
    _, *expected = group_norm_gradients(np, *map(wide, (x, weight, bias, dy)), 2, silu=True)
    assert_all_close(found, expected, dtype)
    assert evaluator == "reference" or found[0].strides == x.strides


def test_group_norm_when_the_mean_dwarfs_the_spread(evaluator, rng):
    x = np.resize(np.array([100.01, 99.99], np.float32), (1, 2, 32, 32))
    dy, ones = rng.standard_normal(x.shape, np.float32), np.ones(2, np.float32)
    found = vjp_on(library_op("group_norm", "group_norm"), evaluator)(x, ones, ones, dy, G=1)
    _, *expected = group_norm_gradients(np, *map(wide, (x, ones, ones, dy)), 1, silu=False)
    assert_all_close(found, expected, np.float16)


def test_an_empty_batch_gives_zero_weight_gradients(evaluator):
    x, weight = np.zeros((0, 6, 4, 4), np.float32), np.ones(6, np.float32)
    dx, *rest = vjp_on(library_op("group_norm", "group_norm"), evaluator)(x, weight, weight, x, G=2)
    assert dx.shape == x.shape
    assert_all_close(rest, np.zeros((2, 6)))


def test_rope_takes_the_partners_sine(evaluator, rng):
    x, dy, cos, sin = draw(rng, np.float16, *[(2, 3, 2, 8)] * 2, *[(3, 2, 8)] * 2)
    tables = [np.broadcast_to(t.reshape(3, 2, 4, 2, 1), (2, 3, 2, 4, 2, 1)) for t in (cos, sin)]
    dx = vjp_on(library_op("rope", "rope_per_head"), evaluator)(x, *tables, dy, wrt="x")
    expected, turned = wide(dy) * cos, wide(dy) * sin
    expected[..., ::2] += turned[..., 1::2]
    expected[..., 1::2] -= turned[..., ::2]
    assert_close(dx, expected)


def test_an_expanded_gradient_and_a_table_with_one_entry_per_pair(evaluator, rng):
    x, cos, sin = draw(rng, np.float32, (2, 1, 1, 8), 4, 4)
    tables = [np.broadcast_to(table, (2, 1, 1, 2, 4)) for table in (cos, sin)]
    ones = np.broadcast_to(np.float32(1), x.shape)
    dx, dcos, _ = vjp_on(library_op("rope", "rope"), evaluator)(x, *tables, ones)
    assert_close(dx, np.resize(np.r_[wide(cos) + sin, wide(cos) - sin], x.shape))
    assert_close(dcos, wide(x).reshape(dcos.shape))


@pytest.mark.usefixtures("every_emulator")
def test_misaligned_tensors_after_aligned_ones(rng):
    op = library_op("rows", "rms_norm")
    aligned = draw(rng, np.float16, (4, 64), 64, (4, 64))
    shifted = [np.r_[x.flat[:1], x.flat][1:].reshape(x.shape) for x in aligned]
    x, weight, dy = map(wide, aligned)
    scale = 1 / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    dx = scale * (dy * weight - x * scale**2 * (dy * weight * x).mean(1, keepdims=True))
    for arguments in (aligned, shifted):
        assert_all_close(op.vjp(*arguments), (dx, (dy * x * scale).sum(0)))


def test_swiglu_in_16_bits(evaluator, rng):
    x, weight, dy = draw(rng, np.float16, (24, 32), (48, 32), (24, 24))
    weight /= 4
    gate, up = np.split(wide(x) @ wide(weight).T, 2, axis=1)
    s = 1 / (1 + np.exp(-gate))
    dh = np.hstack([dy * up * s * (1 + gate * (1 - s)), dy * gate * s])
    found = vjp_on(library_op("matmul", "swiglu"), evaluator)(x, weight, dy)
    assert_all_close(found, (dh @ wide(weight), dh.T @ wide(x)))


@pytest.mark.parametrize(
    ("name", "shapes", "keywords", "gemms"),
    [
        ("matmul.gemm", [(256, 128), (128, 512), (256, 512)], {}, 2),
        ("matmul.linear", [(256, 128), (512, 128), (512,), (256, 512)], {"act": "gelu"}, 3),
        ("matmul.swiglu", [(256, 128), (512, 128), (256, 256)], {}, 3),
        (
            "qkv_rope.qkv_rope_theta",
            [(2, 128, 128), (256, 128), (2, 128, 2, 64), (2, 128, 1, 64), (2, 128, 1, 64)],
            {**QKV, "P": 32, "R": 0},
            6,
        ),
    ],
)
def test_gemms_run_on_tensor_cores(nvrtc, name, shapes, keywords, gemms):
    op = library_op(*name.split(".")).with_options(target="sm_90")
    plan = op.vjp.compile(*(kgen.spec(shape, "bf16") for shape in shapes), **keywords)
    assert plan.ir.count("kg.tile k[") == gemms
    assert sum("wgmma" in part for part in plan.config.split("+")) == gemms
