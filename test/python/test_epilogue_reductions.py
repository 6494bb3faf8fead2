"""Reductions of the rows of a GEMM with a long sum. Its epilogue does them, tile by tile."""

import numpy as np
import pytest
from checking import BF16, F16, check, normal
from gradients import library_op

import kgen

CHIPS = ["sm_90", "sm_80", "gfx942", "gfx1100"]
REDUCTIONS = {
    "max": ("f32", "max(n: s[m, n])"),
    "min": ("T", "min(n: s[m, n] + bias[n])"),
    "sum": ("f32", "sum(n: square(s[m, n]))"),
    "logsumexp": ("f32", "logsumexp(n: s[m, n] / 8)"),
    "spread": ("f32", "max(n: s[m, n]) - min(n: s[m, n])"),
    "range": ("f32", "max(m // 2 <= n < 2 * m + 1: s[m, n])"),
    "argmax": ("i32", "argmax(n: s[m, n])"),
    "argmin": ("i32", "argmin(n: bias[n] - 2 * s[m, n])"),
}


def op_of(result, value):
    return kgen.jit(f"""op f(x: T[M, K], w: T[N, K], bias: T[N]) -> (y: {result}[M]) dynamic(M) {{
      s[m, n] = sum(k: x[m, k] * w[n, k])
      y[m] = {value}
    }}""")


def operands(rng, rows=70, columns=300, depth=264, dtype=F16):
    """Small whole numbers, so that sums are exact and maxima tie."""
    shapes = (rows, depth), (columns, depth), (columns,)
    return [rng.integers(-1, 2, shape).astype(dtype) for shape in shapes]


def stores_no_results(plan, x, w):
    return plan.workspace_bytes < x.shape[0] * w.shape[0]


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_the_results_are_never_stored(name, target, rng):
    x, w, bias = operands(rng)
    plan = check(op_of(*REDUCTIONS[name]), x, w, bias, target=target, config="BN64+")
    assert stores_no_results(plan, x, w), plan.explain()


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("sm_90", "BM128_BN256_CL2_PP0_wgmma+"),
        ("sm_90", "BM128_BN128_CL1_PP1_wgmma+"),
        ("sm_90", "BM64_BN128_nW4_PP0_wgmma+"),
        ("sm_80", "BM128_BN128_nW8_mma+"),
        ("gfx942", "BM64_BN128_mfma32+"),
        ("gfx1201", "BM64_BN128_wmma+"),
    ],
)
@pytest.mark.parametrize("name", ["logsumexp", "argmax"])
def test_schedules(name, target, config, rng):
    x, w, bias = operands(rng, 150, 520, dtype=BF16)
    options = {"target": target, "config": config, "options": {"sm_margin": 130}}
    assert stores_no_results(check(op_of(*REDUCTIONS[name]), x, w, bias, **options), x, w)


@pytest.mark.parametrize("depth", [32, 264])
@pytest.mark.parametrize("name", ["max", "logsumexp", "argmax", "argmin"])
def test_nan_and_infinity_count_as_they_do_unfused(name, depth, rng):
    x, w, bias = operands(rng, depth=depth)
    x[3, 0], x[:, 1], w[:, 1] = np.nan, 1, 0
    x[5, 1], x[6, 1], w[[130, 290], 1] = np.inf, -np.inf, 1
    check(op_of(*REDUCTIONS[name]), x, w, bias)


@pytest.mark.parametrize("target", CHIPS[:3])
@pytest.mark.parametrize("config", ["SK1", "SK2_BK32"])
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_a_chain_finds_the_first_of_equal_scores(name, config, target, rng):
    arrays = operands(rng, depth=16)
    plan = check(op_of(*REDUCTIONS[name]), *arrays, target=target, config=config)
    assert "chained" in plan.explain()


def test_a_reduction_that_waits_for_another_does_not_run_the_gemm_twice(rng):
    op = op_of("f32", "sum(n: abs(s[m, n] - max(t: s[m, t])))")
    plan = check(op, *operands(rng))
    assert sum(config.endswith("mma") for config in plan.config.split("+")) == 1


def test_a_config_that_splits_the_sum_still_works(rng):
    assert "SK2" in check(op_of(*REDUCTIONS["max"]), *operands(rng), config="SK2").config


def test_linear_cross_entropy_holds_no_logits(rng):
    x, weight = normal(rng, 80, 272), normal(rng, 1000, 272) / F16(16)
    target = rng.integers(0, 1000, 80)
    target[::7] = -100
    op = library_op("losses", "linear_cross_entropy")
    assert stores_no_results(check(op, x, weight, target), x, weight)
