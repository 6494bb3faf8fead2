"""A huge temporary is taken in chunks. With KGEN_CHUNK_ALL, so is one of any size."""

import numpy as np
import pytest
from checking import F16, F32, as_tuple, check, normal
from gradients import library_op

import kgen

MLP = """op mlp(x: T[M, K], up: T[N, K], down: T[K, N]) -> (y: T[M, K]) {dynamic} {{
  h[m, n] = T(relu(sum(k: x[m, k] * up[n, k])) + n / 512)
  y[m, c] = x[m, c] + sum(n: h[m, n] * down[c, n])
}}"""


@pytest.fixture
def chunk_all(monkeypatch):
    monkeypatch.setenv("KGEN_CHUNK_ALL", "1")


def mlp_arrays(rng):
    return normal(rng, 50, 264), normal(rng, 301, 264) / 16, normal(rng, 264, 301) / 16


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dynamic", ["", "dynamic(M)"])
def test_an_axis_that_is_kept_or_summed(dynamic, target, chunk_all, rng):
    plan = check(kgen.jit(MLP.format(dynamic=dynamic)), *mlp_arrays(rng), target=target)
    assert len(plan.kernels) >= 6


@pytest.mark.parametrize("dynamic", ["", "dynamic(M)"])
def test_a_result_may_still_overwrite_an_input(dynamic, chunk_all, rng):
    op, (x, *weights) = kgen.jit(MLP.format(dynamic=dynamic)), mlp_arrays(rng)
    expected = op(x, *weights)
    op(x, *weights, out=x)
    np.testing.assert_array_equal(x, expected)


def loss_gradient(x, weight, classes, peak, total, seed, how=lambda vjp: vjp, **options):
    vjp = library_op("losses", "linear_cross_entropy_stats").with_options(**options).vjp
    return how(vjp)(x, weight, classes, seed, None, None, saved={"peak": peak, "total": total})


def test_the_gradient_of_a_linear_cross_entropy(chunk_all, rng):
    x, weight = normal(rng, 70, 264), normal(rng, 301, 264) / 16
    target = rng.integers(0, 301, 70)
    target[:3], x[0] = [-100, 0, 300], np.nan
    _, peak, total = library_op("losses", "linear_cross_entropy_stats")(x, weight, target)
    arguments = x, weight, target, peak, total, np.array(70, F32)
    assert "in chunks" in loss_gradient(*arguments, lambda vjp: vjp.compile).explain()
    expected = loss_gradient(*arguments, lambda vjp: vjp.reference)
    for found, wanted in zip(as_tuple(loss_gradient(*arguments)), expected, strict=True):
        assert np.linalg.norm(found - wanted) <= 1e-3 * np.linalg.norm(wanted)


def test_a_large_vocabulary_needs_little_workspace_and_few_kernels(nvrtc):
    rows = kgen.spec((8192,), F32)
    arrays = kgen.spec((8192, 4096), F16), kgen.spec((128256, 4096), F16), kgen.spec((8192,), "i64")
    plan = loss_gradient(
        *arrays, rows, rows, kgen.spec((), F32), lambda vjp: vjp.compile, target="sm_90"
    )
    assert plan.workspace_bytes < 512e6
    assert len({kernel.source for kernel in plan.kernels}) <= 12
