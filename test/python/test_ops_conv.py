"""kgen.ops.conv2d, against torch in float64."""

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import LIBRARY_EVALUATORS, assert_near, library, wide
from gradients import torch_gradients

import kgen

CASES = {
    "3x3": ((2, 16, 7, 6), (24, 16, 3, 3), F16, {"padding": 1}),
    "groups": ((2, 12, 9, 8), (6, 4, 3, 2), BF16, {"stride": (2, 3), "padding": [2], "groups": 3}),
    "depthwise": ((1, 8, 6, 9), (8, 1, 3, 3), F32, {"dilation": (1, 2), "groups": 8}),
    "same": ((3, 5, 6), (4, 3, 2, 4), F32, {"padding": "same"}),
}


@pytest.fixture(params=LIBRARY_EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, -3, -1).copy(), -1, -3)


def draw(rng, name):
    image, filters, dtype, options = CASES[name]
    x, weight = (channels_last(normal(rng, *it, dtype=dtype)) for it in (image, filters))
    return (x, weight, normal(rng, filters[0], dtype=dtype)), options


def exact(torch, arrays, options):
    return torch.nn.functional.conv2d(*(torch.tensor(wide(it)) for it in arrays), **options).numpy()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_forward(ops, torch, rng, name):
    arrays, options = draw(rng, name)
    expected = exact(torch, arrays, options)
    residual = normal(rng, *expected.shape, dtype=arrays[0].dtype)
    found = ops.conv2d(*arrays, **options, act="relu", residual=residual)
    assert_near(found, np.maximum(expected, 0) + wide(residual), arrays[0].dtype)


@pytest.mark.parametrize("name", ["3x3", "groups", "depthwise"])
def test_gradients_in_a_torch_graph(torch, torch_device, rng, name):
    arrays, options = draw(rng, name)
    seed = normal(rng, *exact(torch, arrays, options).shape, dtype=arrays[0].dtype)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *it: kgen.ops.conv2d(*it, **options),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    found = torch_gradients(torch, torch_device, compiled, arrays, seed)
    conv = torch.nn.functional.conv2d
    expected = torch_gradients(torch, "cpu", conv, map(wide, arrays), wide(seed), **options)
    for mine, theirs in zip(found, expected, strict=True):
        assert_near(mine, theirs, arrays[0].dtype, slack=2)


@pytest.mark.parametrize("arrange", [np.ascontiguousarray, channels_last])
def test_the_result_has_the_layout_of_the_image(arrange, rng):
    x, weight = normal(rng, 2, 8, 6, 5), normal(rng, 4, 8, 3, 3)
    y = kgen.ops.conv2d(arrange(x), weight, stride=2)
    assert y.strides == arrange(y).strides


def test_channels_last_is_one_kernel_with_tma():
    x = kgen.spec((8, 128, 32, 32), "f16", (131072, 1, 4096, 128))
    weight = kgen.spec((256, 128, 3, 3), "f16", (1152, 1, 384, 128))
    sizes = kgen._library.conv.sizes(x, weight, 1, 1, 1, 1)
    (kernel,) = kgen.ops._file("conv").conv2d.compile(x, weight, **sizes).kernels
    assert ".im2col" in kernel.source


def test_the_gradient_copies_nothing():
    x = kgen.spec((8, 128, 32, 32), "f16", (131072, 1, 4096, 128))
    weight = kgen.spec((128, 128, 3, 3), "f16", (1152, 1, 384, 128))
    sizes = kgen._library.conv.sizes(x, weight, 1, 1, 1, 1)
    plan = kgen.ops._file("conv").conv2d.vjp.compile(x, weight, x, wrt="x", **sizes)
    assert plan.workspace_bytes == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"stride": 0}, ValueError, "'stride' must be at least 1, not 0"),
        ({"stride": (1, 1, 1)}, ValueError, "'stride' must be one number or two, not 3"),
        ({"dilation": 1.5}, TypeError, "'dilation' must be an integer"),
        ({"padding": -1}, ValueError, "'padding' must be at least 0"),
        ({"padding": "full"}, ValueError, "'same' or 'valid', not 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a 'stride' of 1"),
        ({"dilation": 2}, ValueError, "the window's width is 5, but that of 'x' only 4"),
        ({"groups": 4}, ValueError, "'x' has 6 channels, which 4 groups do not divide"),
        ({"groups": 3}, ValueError, "'weight' has 4 filters, which 3 groups do not divide"),
        ({"groups": 2}, ValueError, "its second axis must be 3"),
        ({"x": np.ones((5, 4), F32)}, ValueError, r"must be \[N, C, H, W\] or \[C, H, W\]"),
        ({"weight": np.ones((4, 6, 0, 3), F32)}, ValueError, "its window is empty"),
        ({"bias": np.ones(5, F32)}, ValueError, "'bias'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((1, 6, 5, 4), F32), "weight": np.ones((4, 6, 3, 3), F32), **changes}
    with pytest.raises(error, match=message):
        kgen.ops.conv2d(**arguments)
