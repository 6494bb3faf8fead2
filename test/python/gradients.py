"""What the tests of gradients share."""

from pathlib import Path

import numpy as np
from evaluators import assert_close, wide

import kgen


def library_op(file, name):
    return getattr(kgen.load(Path(kgen.__file__).parent / "library" / f"{file}.kg"), name)


def vjp_on(op, evaluator):
    return op.vjp.reference if evaluator == "reference" else op.vjp


def as_tuple(values):
    return values if isinstance(values, tuple) else (values,)


def assert_gradients(op, evaluator, rng, inputs, **keywords):
    """Checks the gradient of each f32 input along random directions, against the forward reference.

    Calls round their results to f32, so the differences are only good to about 1e-4.
    """
    results = as_tuple(op.reference(*inputs, **keywords))
    seeds = [
        np.asarray(rng.standard_normal(y.shape), np.float32) if y.dtype.kind == "f" else None
        for y in results
    ]
    floats = [i for i, x in enumerate(inputs) if getattr(x, "dtype", None) == np.float32]
    found = as_tuple(vjp_on(op, evaluator)(*inputs, *seeds, **keywords))

    def loss(which, moved):
        outputs = as_tuple(op.reference(*inputs[:which], moved, *inputs[which + 1 :], **keywords))
        return sum((y * dy).sum() for y, dy in zip(outputs, seeds, strict=True) if dy is not None)

    for which, gradient in zip(floats, found, strict=True):
        x = inputs[which]
        assert gradient.shape == x.shape
        for _ in range(3):
            step = rng.standard_normal(x.shape) * 2.0**-11
            above, below = (np.asarray(x + sign * step, np.float32) for sign in (1, -1))
            terms = wide(gradient) * (wide(above) - below)
            change = loss(which, above) - loss(which, below)
            assert abs(terms.sum() - change) <= 1e-3 * np.sqrt((terms**2).sum()) + 1e-12, which


def group_norm_gradients(xp, x, weight, bias, dy, groups, silu):
    """y, dx, dweight and dbias, from float64 arrays of NumPy or torch (`xp`)."""
    shape, split = x.shape, (x.shape[0], groups, x.shape[1] // groups, -1)
    x, dy = x.reshape(split), dy.reshape(split)
    weight, bias = weight.reshape(*split[1:3], 1), bias.reshape(*split[1:3], 1)

    def mean(values):
        return values.mean((2, 3))[:, :, None, None]

    centred = x - mean(x)
    rstd = 1 / xp.sqrt(mean(centred**2) + 1e-5)
    xhat = centred * rstd
    y, dz = xhat * weight + bias, dy
    if silu:
        gate = 1 / (1 + xp.exp(-y))
        y, dz = y * gate, dy * gate * (1 + y * (1 - gate))
    dx = rstd * (dz * weight - mean(dz * weight) - xhat * mean(xhat * dz * weight))
    dweight, dbias = (dz * xhat).sum((0, 3)), dz.sum((0, 3))
    return y.reshape(shape), dx.reshape(shape), dweight.reshape(-1), dbias.reshape(-1)


def assert_all_close(found, expected, dtype=None):
    for mine, theirs in zip(found, expected, strict=True):
        assert_close(mine, theirs, dtype)
