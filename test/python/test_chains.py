"""Chains of GEMMs, such as attention: any spelling is one kernel, and agrees with float64."""

import numpy as np
import pytest
from checking import BF16, F16, check, normal

import kgen

HEAD = "op f(q: T[H, S, D], k: T[H, L, D], v: T[H, L, E]{extra}) -> (o: T[H, S, E]) {{\n{body}\n}}"
PRODUCT = "sum(d: q[h, i, d] * k[h, j, d])"
SOFTMAX = """p[h, i, j] = exp(z[h, i, j] - max(t: z[h, i, t]))
o[h, i, e] = sum(j: T(p[h, i, j]) * v[h, j, e]) / sum(j: p[h, i, j])"""
CHIPS = ["sm_90", "sm_80", "gfx942"]


def op_of(body, extra=""):
    return kgen.jit(HEAD.format(body=body.replace("QK", PRODUCT), extra=extra))


def attention(score, extra=""):
    return op_of(f"z[h, i, j] = {score}\n{SOFTMAX}", extra)


def operands(rng, queries=150, keys=200, head=32, values=None, heads=2, dtype=F16):
    shapes = (queries, head), (keys, head), (keys, values or head)
    return [normal(rng, heads, *shape, dtype=dtype) for shape in shapes]


def check_fused(op, *arguments, **options):
    plan = check(op, *arguments, **options)
    assert len(plan.kernels) == 1, plan.explain()
    assert "chained GEMM" in plan.explain()
    assert plan.workspace_bytes == 0
    return plan


SPELLINGS = {
    "division last": f"z[h, i, j] = QK * rsqrt(D)\n{SOFTMAX}",
    "division first": """z[h, i, j] = QK / sqrt(D)
        top[h, i] = max(j: z[h, i, j])
        w[h, i, j] = exp(z[h, i, j] - top[h, i])
        total[h, i] = sum(j: w[h, i, j])
        p[h, i, j] = T(w[h, i, j] / total[h, i])
        o[h, i, e] = sum(j: v[h, j, e] * p[h, i, j])""",
    "logsumexp": """z[h, j, i] = sum(d: k[h, j, d] * q[h, i, d] * 0.25)
        o[h, i, e] = sum(j: T(exp(z[h, j, i] - logsumexp(t: z[h, t, i]))) * v[h, j, e])""",
    "scale in the exponent": """z[h, i, j] = QK
        p[h, i, j] = exp2((z[h, i, j] - max(t: z[h, i, t])) * 0.3)
        o[h, i, e] = sum(j: T(p[h, i, j]) * v[h, j, e]) * (1 / sum(j: f32(T(p[h, i, j]))))""",
    "range": """z[h, i, j] = QK * rsqrt(D)
        p[h, i, j] = exp(z[h, i, j] - max(t <= i: z[h, i, t]))
        o[h, i, e] = sum(j <= i: T(p[h, i, j]) * v[h, j, e]) / sum(j <= i: p[h, i, j])""",
    "added mask": f"z[h, i, j] = QK * rsqrt(D) + where(j > i, -inf, 0)\n{SOFTMAX}",
    "sink": """z[h, i, j] = QK * rsqrt(D)
        top[h, i] = maximum(max(j: z[h, i, j]), 2)
        p[h, i, j] = exp(z[h, i, j] - top[h, i])
        o[h, i, e] = sum(j: T(p[h, i, j]) * v[h, j, e]) / (exp(2 - top[h, i]) + sum(j: p[h, i, j]))""",
    "sigmoid": "o[h, i, e] = sum(j: T(where(j <= i, sigmoid(QK * rsqrt(D)), 0)) * v[h, j, e])",
}


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_is_one_kernel(name, target, rng):
    check_fused(op_of(SPELLINGS[name]), *operands(rng), target=target, config="SK1")
