"""The library's operators in float64, written with no help from kgen."""

import numpy as np
from evaluators import wide


def rotated(x, cos, sin, interleaved=False, width=None):
    """The tables broadcast against x, with an entry per pair or per element."""
    y, cos, sin = wide(x), wide(cos), wide(sin)
    width = width or x.shape[-1]
    first = np.arange(0, width, 2) if interleaved else np.arange(width // 2)
    second = first + (1 if interleaved else width // 2)
    i, j = (first, second) if cos.shape[-1] == width else (slice(None),) * 2
    u, v = y[..., first], y[..., second]
    y[..., first] = u * cos[..., i] - v * sin[..., i]
    y[..., second] = v * cos[..., j] + u * sin[..., j]
    return y


def frequencies(width, theta=1e4):
    return theta ** (-np.arange(0, width, 2) / width)


def tables(positions, frequency, gain=1):
    angle = np.asarray(positions)[..., None, None] * frequency
    return gain * np.cos(angle), gain * np.sin(angle)


def standardized(x, eps=1e-5):
    x = wide(x)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def by_group(x, groups):
    return standardized(x.reshape(len(x), groups, -1)).reshape(x.shape)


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
