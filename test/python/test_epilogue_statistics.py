"""A GEMM's epilogue starts the statistics of a norm that would otherwise read its input twice."""

import numpy as np
import pytest
from checking import normal
from test_im2col import on_gpu

import kgen

LINEAR = """
op linear(x: T[B, S, K], w: T[N, K], bias: f32[N]) -> (h: T[B, S, N]) {
  h[b, s, n] = sum(k: x[b, s, k] * w[n, k]) + bias[n]
}
op norm(h: T[B, S, (G, C)]) -> (y: T[B, S, (G, C)], r: f32[B, G]) {
"""
BOTH = """
op f(x: T[B, S, K], w: T[N, K], bias: f32[N]) -> (y: T[B, S, N], r: f32[B, G]) dynamic(B) {
  h = linear(x, w, bias)
  y, r = norm(h, G = G)
}"""
GROUP_NORM = """
  r[b, g] = rsqrt(var(s, c: h[b, s, g, c]) + 1e-5)
  mu[b, g] = mean(s, c: h[b, s, g, c])
  y[b, s, g, c] = (h[b, s, g, c] - mu[b, g]) * r[b, g]
}"""
OTHERS = """
  r[b, g] = max(s, c: abs(h[b, s, g, c])) - min(s, c: h[b, s, g, c])
  e[b, g] = sum(s, c: square(h[b, s, g, c])) / 1000
  y[b, s, g, c] = h[b, s, g, c] * r[b, g] / e[b, g]
}"""


def arguments(rng, rows=48, columns=40, offset=0):
    bias = (rng.standard_normal(columns) + offset).astype(np.float32)
    return normal(rng, 3, rows, 32), normal(rng, columns, 32) / 4, bias


def group_norm(h, groups):
    h = h.astype(np.float64).reshape(*h.shape[:2], groups, -1)
    r = 1 / np.sqrt(h.var((1, 3), keepdims=True) + 1e-5)
    return ((h - h.mean((1, 3), keepdims=True)) * r).reshape(*h.shape[:2], -1), r[:, 0, :, 0]


def check(op, arrays, groups, call=lambda f, *it, **sizes: f(*it, **sizes)):
    wanted = op.reference(*arrays, G=groups)
    for found, right in zip(call(op, *arrays, G=groups), wanted, strict=True):
        assert np.linalg.norm(found - right) < 2e-3 * np.linalg.norm(right)
    return op.compile(*arrays, G=groups).config


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_75", "gfx942", "gfx1100", "gfx1201"])
def test_each_instruction(target, rng):
    op = kgen.jit(LINEAR + GROUP_NORM + BOTH).with_options(target=f"emu:{target}", config="ES1")
    assert "ES1" in check(op, arguments(rng), 4)


@pytest.mark.parametrize("groups", [1, 8, 40])
@pytest.mark.parametrize("tail", [GROUP_NORM, OTHERS], ids=["moments", "others"])
def test_groups_of_any_width(tail, groups, rng):
    assert "ES1" in check(
        kgen.jit(LINEAR + tail + BOTH).with_options(config="ES1"), arguments(rng), groups
    )


def test_a_large_mean_does_not_cancel(rng):
    x, w, bias = arguments(rng, offset=1000)
    x, w = np.round(x), np.round(w * 2)
    y, r = kgen.jit(LINEAR + GROUP_NORM + BOTH).with_options(config="ES1")(
        x, w, np.round(bias), G=4
    )
    right, scale = group_norm(x.astype(np.float64) @ w.T + np.round(bias), 4)
    np.testing.assert_allclose(r, scale, rtol=1e-5)
    np.testing.assert_allclose(y, right, atol=4e-3)


def test_rows_that_do_not_fill_blocks_keep_their_own_pass(rng):
    op = kgen.jit(LINEAR + GROUP_NORM + BOTH).with_options(config="ES1")
    assert "ES1" not in check(op, arguments(rng, rows=40), 4)


def test_it_is_the_default_only_where_the_norm_would_read_dram_twice():
    op = kgen.jit(LINEAR + GROUP_NORM + BOTH).with_options(target="sm_90")

    def config(op, rows):
        shapes = kgen.spec((2, rows, 256), "f16"), kgen.spec((320, 256), "f16")
        return op.compile(*shapes, kgen.spec((320,), "f32"), G=32).config

    large = config(op, 65536)
    assert "ES1" in large and large.endswith("map")
    assert config(op.with_options(config=large), 65536) == large
    assert "ES" not in config(op, 16384)
    apart = config(op.with_options(config="ES0"), 65536)
    assert "ES" not in apart and config(op.with_options(config=apart), 65536) == apart


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("config", ["ES1", "ES1_mma"])
@pytest.mark.parametrize("tail", [GROUP_NORM, OTHERS], ids=["moments", "others"])
def test_on_a_gpu(tail, config, rng):
    op = kgen.jit(LINEAR + tail + BOTH).with_options(config=config)
    assert "ES1" in check(op, arguments(rng, 1040, 320), 32, on_gpu)
