"""On Hopper, TMA loads a GEMM's windowed operand in im2col mode, whatever the window's spelling."""

import numpy as np
import pytest
from checking import F16, as_tuple, normal
from test_windows import CONV, CONV1D

import kgen

DILATED = """op f(x: T[N, H, W, C], w: T[R, S, C, O]) -> (y: T[N, H, W, O]) {
  y[n, p, q, o] = sum(c, s, r: w[r, s, c, o] * pad(x[n, p + 3 * (r - 1), q - 2 * s + 1, c], 0))
}"""
CAUSAL = """op f(x: T[L, C], w: T[O, R, C]) -> (y: T[L, O]) dynamic(L) {
  y[t, o] = relu(sum(r, c: pad(x[t - r, c], 0) * w[o, r, c]))
}"""
DOWN_ONLY = """op f(x: T[N, H, W, C], w: T[O, R, C]) -> (y: T[N, H, W, O]) {
  y[n, p, q, o] = sum(r, c: pad(x[n, p + r - 1, q, c], 0) * w[o, r, c])
}"""
VOLUME = """op f(x: T[N, D, H, W, C], w: T[O, A, R, S, C]) -> (y: T[N, D, H, W, O]) {
  y[n, d, p, q, o] = sum(a, r, s, c:
      pad(x[n, d + a, p + r - 1, q + s - 1, c], 0) * w[o, a, r, s, c])
}"""
SAME = {"Down": 1, "Across": 1, "Pad": 1}
CASES = {
    "3x3": (CONV, [(3, 9, 11, 64), (64, 3, 3, 64)], SAME),
    "one image": (CONV, [(1, 5, 7, 128), (24, 3, 2, 128)], SAME),
    "strided": (CONV, [(2, 12, 17, 64), (64, 3, 3, 64)], {"Down": 2, "Across": 3, "Pad": 2}),
    "1x1": (CONV, [(2, 9, 11, 72), (40, 1, 1, 72)], {"Down": 2, "Across": 2, "Pad": 0}),
    "one axis": (CONV1D, [(2, 99, 64), (64, 4, 64)], {"Stride": 4}),
    "dilated": (DILATED, [(2, 9, 11, 64), (3, 2, 64, 64)], {}),
    "causal": (CAUSAL, [(150, 64), (64, 4, 64)], {}),
    "down only": (DOWN_ONLY, [(2, 9, 5, 64), (64, 3, 64)], {}),
    "volume": (VOLUME, [(2, 3, 4, 5, 64), (64, 2, 3, 3, 64)], {}),
}


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """Calls a function on the emulator or on a GPU, with NumPy's arrays."""
    if request.param == "gpu" and request.getfixturevalue("gpu").target != "sm_90":
        pytest.skip("needs wgmma")
    return on_gpu if request.param == "gpu" else lambda f, *arrays, **sizes: f(*arrays, **sizes)


def on_gpu(function, *arrays, **sizes):
    return tuple(it.numpy() for it in as_tuple(function(*map(kgen.to_device, arrays), **sizes)))


def check(run, function, *arrays, **sizes):
    """Returns how many of the kernels use im2col."""
    expected = as_tuple(function.reference(*arrays, **sizes))
    for found, wanted in zip(as_tuple(run(function, *arrays, **sizes)), expected, strict=True):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(found), finite)
        assert np.linalg.norm(found[finite] - wanted[finite]) < 1e-3 * np.linalg.norm(
            wanted[finite]
        )
    return sum(".im2col" in it.source for it in function.compile(*arrays, **sizes).kernels)


@pytest.mark.parametrize("name", CASES)
def test_forward(name, run, rng):
    text, shapes, sizes = CASES[name]
    assert check(run, kgen.jit(text), *(normal(rng, *it) for it in shapes), **sizes) == 1


@pytest.mark.parametrize(("name", "count"), [("3x3", 2), ("dilated", 2), ("strided", 1)])
def test_gradients(name, count, run, rng):
    text, shapes, sizes = CASES[name]
    op, arrays = kgen.jit(text), [normal(rng, *it) for it in shapes]
    seed = normal(rng, *op.reference(*arrays, **sizes).shape)
    assert check(run, op.vjp, *arrays, seed, **sizes) == count


@pytest.mark.parametrize("config", ["BM128_BN64_CL2_SK1", "BM64_BK128_SK2", "BM256_BN64_BK32_SK1"])
def test_a_nan_reaches_only_the_windows_that_hold_it(config, run, rng):
    x, w = normal(rng, 2, 9, 11, 64), normal(rng, 64, 3, 3, 64)
    x[1, 5, 4, 7] = np.nan
    assert check(run, kgen.jit(CONV).with_options(config=f"{config}_wgmma"), x, w, **SAME) == 1


def test_the_weights_gradient_in_clusters(run, rng):
    op = kgen.jit(CONV).with_options(config="BM64_BN192_CL2_SK1_wgmma")
    x, dy = normal(rng, 2, 9, 11, 64), normal(rng, 2, 9, 11, 128)
    assert check(run, op.vjp, x, normal(rng, 128, 3, 3, 64), dy, wrt="w", **SAME) == 1


@pytest.mark.parametrize(
    "sizes", [{"Down": 9, "Across": 1, "Pad": 1}, {"Down": 8, "Across": 8, "Pad": 130}]
)
def test_a_window_beyond_tmas_limits_takes_cp_async(sizes, rng):
    x, w = normal(rng, 1, 12, 9, 64), normal(rng, 8, 3, 3, 64)
    assert check(lambda f, *it, **sizes: f(*it, **sizes), kgen.jit(CONV), x, w, **sizes) == 0


def test_a_stored_plan_keeps_its_windows(rng):
    x, w = normal(rng, 1, 9, 11, 64), normal(rng, 8, 3, 3, 64)
    first = kgen.jit(CONV)(x, w, Down=2, Across=1, Pad=1)
    kgen._core.reset()
    np.testing.assert_array_equal(kgen.jit(CONV)(x, w, Down=2, Across=1, Pad=1), first)
    assert first.dtype == F16 and kgen.cache.stats().compiles == 0


def test_the_gradient_of_two_in_a_row_copies_no_windows(run, rng):
    op = kgen.jit("""
    op conv(x: T[N, H, W, C], w: T[O, 3, 3, C]) -> (y: T[N, H, W, O]) {
      y[n, p, q, o] = sum(r, s, c: pad(x[n, p + r - 1, q + s - 1, c], 0) * w[o, r, s, c])
    }
    op f(x: T[N, H, W, C], w: T[C, 3, 3, C], u: T[C, 3, 3, C]) -> (y: T[N, H, W, C]) {
      h = conv(x, w)
      y = conv(h, u)
    }""")
    x, w = normal(rng, 2, 9, 11, 64), normal(rng, 64, 3, 3, 64) / 16
    assert check(run, op.vjp, x, w, w, x) == 5
