"""The arguments that the library shares with torch: vectors, `dim` and `normalized_shape`."""

import re
import warnings

import numpy as np
import pytest
from checking import F32, normal
from evaluators import EVALUATORS, assert_close, library, wide
from formulas import standardized

import kgen


@pytest.fixture(params=EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


@pytest.fixture
def interpreted(monkeypatch):
    return library("reference", monkeypatch)


VECTORS = [((24,), (24,)), ((24,), (24, 5)), ((2, 3, 24), (24,)), ((24,), (2, 24, 5))]


@pytest.mark.parametrize(("left", "right"), VECTORS)
def test_matmul_with_a_vector(ops, rng, left, right):
    a, b = normal(rng, *left), normal(rng, *right)
    assert_close(ops.matmul(a, b), np.asarray(wide(a) @ wide(b)))


@pytest.mark.parametrize(("left", "right"), VECTORS)
def test_vectors_with_scales_and_integers(interpreted, rng, left, right):
    a, b = (rng.integers(-128, 128, it, np.int8) for it in (left, right))
    exact = np.asarray(a.astype(np.int64) @ b)
    out = np.zeros(exact.shape, np.int32)
    assert interpreted.matmul(a, b, out=out) is out and (out == exact).all()
    rows, columns = (rng.random(it or (1, 1), F32) for it in (left[-2:-1], right[1:][-1:]))
    scaled = (a * rows.reshape(-1, 1).squeeze(0 if a.ndim == 1 else ())) @ (b * columns.ravel())
    assert_close(interpreted.matmul(a, b, scale_a=rows, scale_b=columns), np.asarray(scaled), F32)
    assert_close(interpreted.matmul(a, b, scale_a=0.5, scale_b=3), np.asarray(exact * 1.5))


@pytest.mark.parametrize("dim", [0, -2])
def test_softmax_along_an_axis(ops, rng, dim):
    x = normal(rng, 5, 2, 4, 3, dtype=F32).transpose(0, 3, 2, 1)
    powers = np.exp(wide(x))
    assert_close(ops.softmax(x, dim), powers / powers.sum(dim, keepdims=True))


def test_softmax_with_no_axes(ops):
    for dim in (0, -1):
        y = ops.softmax(np.array(-3, F32), dim=dim)
        assert y.shape == () and y == 1


def test_rows_of_several_axes(ops, rng):
    x, (weight, bias) = (
        normal(rng, 3, 5, 4, dtype=F32).transpose(0, 2, 1),
        rng.random((2, 4, 5), F32),
    )
    expected = standardized(x.reshape(3, -1), 0.5).reshape(x.shape) * weight + bias
    assert_close(ops.layer_norm(x, (4, 5), weight, bias, 0.5), expected)
    assert_close(ops.layer_norm(x, weight, bias, 0.5, normalized_shape=[4, 5]), expected)
    assert_close(ops.rms_norm(x, x.shape, eps=0.5), x / np.sqrt((wide(x) ** 2).mean() + 0.5))


def test_a_shape_of_one_axis_changes_nothing(interpreted, rng):
    x, weight = normal(rng, 3, 4, dtype=F32), rng.random(4, F32)
    for shape in (4, (4,), [np.int64(4)]):
        found = interpreted.rms_norm(x, shape, weight=weight)
        np.testing.assert_array_equal(found, interpreted.rms_norm(x, weight))


def test_eps_of_none_stays_what_it_was_and_warns_each_time(torch):
    x = torch.full((2, 4), 1e-3)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="kgen: rms_norm takes eps=None as 1e-5") as caught:
            y = kgen.ops.rms_norm(x, None, None)
        assert [it.filename for it in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(y, kgen.ops.rms_norm(x))
    assert y[0, 0].item() == pytest.approx(11**-0.5)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("softmax", [2], ValueError, "'dim' must be at most 1, not 2"),
        ("softmax", [-3], ValueError, "'dim' must be at least -2, not -3"),
        ("softmax", [0.5], TypeError, "'dim' must be an integer, not float"),
        ("rms_norm", [(2,)], ValueError, "is [2], but must be one or more of the last axes"),
        ("rms_norm", [()], ValueError, "of 'x', which has shape [2, 3]"),
        ("layer_norm", [(1, 2, 3)], ValueError, "'normalized_shape' is [1, 2, 3]"),
        ("layer_norm", [[3.0]], TypeError, "'normalized_shape' must be an integer, not float"),
        ("layer_norm", [(2, 3), np.ones(3, F32)], ValueError, "must have 2 axes, not 1"),
        ("matmul", [np.ones(4, F32)], ValueError, "axis 0 of 'b' is 4, but must be 3"),
    ],
)
def test_bad_arguments(name, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        getattr(kgen.ops, name)(np.ones((2, 3), F32), *arguments)
