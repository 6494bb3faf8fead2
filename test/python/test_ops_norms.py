"""group_norm, rms_norm, layer_norm and softmax, against NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest
from checking import channels_last
from evaluators import LIBRARY_EVALUATORS, assert_close, library, wide
from formulas import by_group, standardized

import kgen


@pytest.fixture(params=LIBRARY_EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((2, 40, 3, 5), channels_last, np.float16),
        ((2, 12, 2, 3, 5), np.asarray, ml_dtypes.bfloat16),
        ((3, 12), np.asarray, np.float32),
    ],
)
def test_group_norm_with_silu(ops, rng, shape, layout, dtype):
    x = layout(rng.normal(-2.3, 0.5, shape).astype(dtype))
    weight, bias = rng.random((2, shape[1]), np.float32)
    z = np.moveaxis(np.moveaxis(by_group(x, 4), 1, -1) * weight + bias, -1, 1)
    assert_close(ops.group_norm(x, 4, weight, bias, act="Swish"), z / (1 + np.exp(-z)), dtype)


@pytest.mark.usefixtures("every_emulator")
def test_group_norm_keeps_the_layout(rng):
    x = channels_last(rng.random((2, 8, 3, 4), np.float32))
    y = kgen.ops.group_norm(x, 2, act="", sm_margin=32)
    assert y.strides == x.strides
    assert_close(y, by_group(x, 2))


@pytest.mark.parametrize("shape", [(3, 2, 2), (12,)])
def test_mean_var_out(ops, rng, shape):
    x, stats = rng.random((3, 6, 7), np.float32), np.zeros(shape, np.float32)
    assert_close(ops.group_norm(x, 2, mean_var_out=stats), by_group(x, 2))
    groups = wide(x).reshape(3, 2, -1)
    assert_close(stats, np.stack([groups.mean(2), groups.var(2)], axis=2).reshape(shape))


def test_variance_does_not_cancel(ops):
    x = np.resize(np.array([100.01, 99.99], np.float32), (1, 2, 32, 32))
    np.testing.assert_allclose(ops.group_norm(x, 1), by_group(x, 1), atol=1e-3)


@pytest.mark.usefixtures("every_emulator")
def test_a_long_sum_does_not_drift(rng):
    x = rng.random((1, 8, 64, 64, 18), np.float32)
    np.testing.assert_allclose(kgen.ops.group_norm(x, 1), by_group(x, 1), atol=2e-6)


def test_the_largest_documented_deviations(ops):
    x = np.array([[[1e18, -1e18], [-1e18, 1e18]]], np.float32)
    np.testing.assert_allclose(ops.group_norm(x, 1), np.sign(x), rtol=1e-6)


def test_silu_at_the_extremes(ops):
    bias = np.array([-np.inf, -1e4, -89, 0, 89, 1e4, np.nan], np.float32)
    y = ops.group_norm(np.zeros((1, 7), np.float32), 1, None, bias, act="silu")
    np.testing.assert_allclose(y[0], [np.nan, 0, 0, 0, 89, 1e4, np.nan], atol=1e-30)


def test_an_empty_batch(ops):
    assert ops.group_norm(np.zeros((0, 6, 4, 4), np.float32), 2).shape == (0, 6, 4, 4)


def test_rms_norm(ops, rng):
    x, weight = rng.standard_normal((2, 3, 40)).astype(np.float16), rng.random(40, np.float32)
    expected = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 0.1) * weight
    assert_close(ops.rms_norm(x, weight, 0.1), expected)


def test_layer_norm(ops, rng):
    x, weight, bias = rng.random((3, 37), np.float32)
    assert_close(ops.layer_norm(x, weight, bias), standardized(x) * weight + bias)


def test_softmax_of_large_and_masked_values(ops, rng):
    x = rng.normal(1000, 3, (4, 50)).astype(np.float32)
    x[1, :20] = -np.inf
    powers = np.exp(wide(x) - 1000)
    assert_close(ops.softmax(x), powers / powers.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_groups": 4}, ValueError, "6 is not a multiple of 4"),
        ({"num_groups": 0}, ValueError, "'num_groups' must be at least 1, not 0"),
        ({"x": np.zeros(6, np.float32)}, ValueError, "must have at least 2 axes, not 1"),
        ({"weight": np.zeros(4, np.float32)}, ValueError, "axis 0 of 'weight' is 4, but must be 6"),
        ({"act": abs}, TypeError, "'act' must be a function's name or None"),
        ({"act": "mish"}, ValueError, "'act' is 'mish', which is neither"),
        ({"sm_margin": -1}, ValueError, "'sm_margin' must be at least 0, not -1"),
        ({"mean_var_out": np.zeros(7, np.float32)}, ValueError, "7 elements, but must have 8"),
        ({"mean_var_out": np.zeros(8, np.float16)}, TypeError, "is f16, but must be f32"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kgen.ops.group_norm(**{"x": np.zeros((2, 6, 4), np.float32), "num_groups": 2, **changes})
