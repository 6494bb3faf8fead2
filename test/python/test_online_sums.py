"""A sum of exponentials over a long row shares the loop of its maximum."""

import numpy as np
import pytest
from checking import F16, F32, check, normal

import kgen

SPELLINGS = {
    "logsumexp": "y[m] = logsumexp(n: x[m, n])",
    "shifted": "top[m] = max(n: x[m, n])\ny[m] = sum(n: exp(x[m, n] - top[m]))",
    "scaled": "top[m] = max(n: x[m, n])\ny[m] = sum(n: exp2((x[m, n] - top[m]) * 0.3))",
}
CONFIGS = ["U2_TX32_SP1_CL1_rows", "U1_TX64_SP1_CL2_rows", "U2_TY8_SP1_CL1_columns"]


def op_of(body):
    return kgen.jit(f"op f(x: T[M, N]) -> (y: f32[M]) dynamic(N) {{\n{body}\n}}")


def rows_for(rng, config, dtype):
    x = normal(rng, 8, 1003, dtype=dtype) * 4
    x[0], x[1, :900], x[2, 500], x[3, 700] = -np.inf, -np.inf, np.inf, np.nan
    x[4], x[5] = np.sort(x[4]), -6e4
    return np.asfortranarray(x) if "columns" in config else x


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_one_loop_gives_both(name, config, rng):
    plan = check(op_of(SPELLINGS[name]), rows_for(rng, config, F32), config=config)
    assert plan.kernels[0].source.count("#pragma unroll 1") == 1


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_softmax(target, rng):
    op = kgen.jit(
        """op f(x: T[M, N]) -> (y: T[M, N]) {
          p[m, n] = exp(x[m, n] - max(t: x[m, t]))
          y[m, n] = p[m, n] / sum(t: p[m, t])
        }"""
    )
    check(op, rows_for(rng, "rows", F16), target=target, config="U2_TX64_SP1_rows")


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_empty_row(name):
    check(op_of(SPELLINGS[name]), np.zeros((3, 0), F32), config=CONFIGS[0])


@pytest.mark.parametrize(("length", "kernels"), [(200, 2), (5000, 3)])
def test_a_short_softmax_shares_the_kernel_of_the_sum_that_it_weights(length, kernels, rng):
    op = kgen.jit(
        """op f(q: T[H, S], k: T[H, L, S], v: T[H, L, S], n: i32[]) -> (y: T[H, S]) {
          z[h, t] = sum(s: q[h, s] * k[h, t, s])
          p[h, t] = exp(z[h, t] - max(u < n[]: z[h, u]))
          y[h, s] = sum(t < n[]: p[h, t] * v[h, t, s]) / sum(t < n[]: p[h, t])
        }"""
    )
    q, (k, v) = normal(rng, 2, 32, dtype=F32) / 4, normal(rng, 2, 2, length, 32, dtype=F32)
    k[:, 150:] = v[:, 150:] = np.nan
    assert len(check(op, q, k, v, np.array(150, np.int32), config="SP1").kernels) == kernels
