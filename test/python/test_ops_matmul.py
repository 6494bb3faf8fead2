"""matmul, linear and swiglu, against NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest
from checking import normal
from evaluators import LIBRARY_EVALUATORS, assert_close, library, wide

import kgen


@pytest.fixture(params=LIBRARY_EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((33, 24), (24, 17), np.float16),
        ((2, 5, 20), (20, 8), ml_dtypes.bfloat16),
        ((2, 1, 5, 7), (3, 7, 4), np.float32),
        ((5, 16), (2, 16, 8), np.float16),
        ((2, 0), (0, 3), np.float16),
    ],
)
def test_matmul(ops, rng, left, right, dtype):
    a, b = normal(rng, *left, dtype=dtype), normal(rng, *right, dtype=dtype)
    assert_close(ops.matmul(a, b), wide(a) @ wide(b))


def test_one_row_of_odd_length(ops, rng):
    """No row of either operand but the first is aligned."""
    a, b = (normal(rng, *shape, dtype=ml_dtypes.bfloat16) for shape in [(1, 1001), (1001, 273)])
    assert_close(ops.matmul(a, b), wide(a) @ wide(b))


@pytest.mark.parametrize("transposed", [False, True])
def test_one_row_of_odd_length_times_a_vocabulary(torch_gpu, transposed):
    torch = torch_gpu
    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in [(1, 1001), (1001, 50257)])
    b = b.t().contiguous().t() if transposed else b
    found = kgen.ops.matmul(a, b)
    assert found.dtype == torch.bfloat16
    expected = (a.double() @ b.double()).cpu().numpy()
    assert_close(found.double().cpu().numpy(), expected, ml_dtypes.bfloat16)


def test_a_wider_result_into_a_transposed_view(ops, rng):
    a, b, out = normal(rng, 9, 32), normal(rng, 8, 32).T, np.zeros((8, 9), np.float32).T
    assert ops.matmul(a, b, out=out) is out
    assert_close(out, wide(a) @ wide(b))


def test_i8_sums_exactly(ops):
    a = np.full((2, 1101), 127, np.int8)
    found = ops.matmul(a, a.T)
    assert found.dtype.kind == "i"
    assert found.tolist() == [[127 * 127 * 1101] * 2] * 2


@pytest.mark.parametrize(("rows", "columns"), [((6,), (1, 5)), ((), (5,)), ((6, 1), None)])
def test_scales(ops, rng, rows, columns):
    a = normal(rng, 6, 32, dtype=ml_dtypes.float8_e4m3fn)
    b = normal(rng, 5, 32, dtype=ml_dtypes.float8_e5m2).T
    scale_a = rng.random(rows, np.float32)
    scale_b = 0.25 if columns is None else rng.random(columns, np.float32)
    found = ops.matmul(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype="f16")
    assert found.dtype in (np.float16, np.float64)
    assert_close(found, wide(a) @ wide(b) * scale_a.reshape(-1, 1) * scale_b)


def test_linear(ops, rng):
    x, weight, residual = normal(rng, 2, 3, 40), normal(rng, 24, 40), normal(rng, 2, 3, 24)
    bias = normal(rng, 24, dtype=np.float32)
    expected = np.maximum(wide(x) @ wide(weight).T + bias, 0) + residual
    assert_close(ops.linear(x, weight, bias, act="relu", residual=residual), expected)
    assert_close(ops.linear(x[0, 0], weight), wide(weight) @ wide(x[0, 0]))


def test_swiglu(ops, rng):
    x, weight = normal(rng, 7, 32), normal(rng, 48, 32)
    gate, up = np.split(wide(x) @ wide(weight).T, 2, axis=1)
    assert_close(ops.swiglu(x, weight), gate / (1 + np.exp(-gate)) * up)


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": zeros(5, 2)}, ValueError, "axis 0 of 'b' is 5, but must be 4; K is 4 from 'a'"),
        ({"b": zeros()}, ValueError, "'a' and 'b' need at least 1 axis, not 3 and 0"),
        ({"b": zeros(5, 4, 2)}, ValueError, "'a' [2, 3, 4] and 'b' [5, 4, 2] do not broadcast"),
        ({"b": zeros(4, 2, dtype="f4")}, TypeError, "'b' is f32, but must be f16"),
        ({"b": zeros(2, 4, 2, dtype="f4")}, TypeError, "'a' is f16, but 'b' is f32"),
        ({"scale_a": zeros(1, 4)}, ValueError, "[1, 4], which does not broadcast to [2, 3, 1]"),
        ({"scale_b": "half"}, TypeError, "'scale_b' must be a number or an array, not str"),
        ({"out_dtype": "f64"}, ValueError, "unknown element type 'f64'"),
        ({"out_dtype": "f32", "out": zeros(2, 3, 2)}, TypeError, "is f16, but must be f32"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kgen.ops.matmul(**{"a": zeros(2, 3, 4), "b": zeros(4, 2), **changes})
