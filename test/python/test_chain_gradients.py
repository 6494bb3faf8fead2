"""The gradients of chains are chains, and agree with float64."""

import numpy as np
import pytest
from checking import F16, F32, as_tuple, normal
from gradients import library_op
from test_chains import CHIPS, SOFTMAX, SPELLINGS, attention, op_of, operands

import kgen

LONG = kgen.spec((1, 32768, 64), F16)


def check_gradients(op, *arguments, target="sm_90"):
    vjp = op.with_options(target=f"emu:{target}").vjp
    for found, wanted in zip(
        *map(as_tuple, (vjp(*arguments), vjp.reference(*arguments))), strict=True
    ):
        assert np.linalg.norm(found - wanted) <= 1e-3 * np.linalg.norm(wanted)


def workspace_of(op, *arguments, target="sm_90"):
    return op.with_options(target=f"emu:{target}").vjp.compile(*arguments).workspace_bytes


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(
    "name", ["division last", "division first", "logsumexp", "range", "sigmoid"]
)
def test_gradients_store_no_scores(name, target, rng):
    op = op_of(SPELLINGS[name])
    check_gradients(op, *operands(rng, 70, 90, 32, 16), normal(rng, 2, 70, 16), target=target)
    assert workspace_of(op, *[LONG] * 4, target=target) < 64 << 20


@pytest.mark.parametrize(
    "term", ["q[h, i, d] * k[h, j, d] * rsqrt(D)", "(q[h, i, d] / 5) * k[h, j, d]"]
)
def test_a_scale_may_be_inside_the_sum(term, rng):
    op = attention(f"sum(d: {term})")
    check_gradients(op, *operands(rng, 70, 90), normal(rng, 2, 70, 32))
    assert workspace_of(op, *[LONG] * 4) < 64 << 20


def test_a_learned_temperature(rng):
    op = attention("QK * scale[h]", ", scale: f32[H]")
    check_gradients(op, *operands(rng, 70, 90), F32([0.2, 0.1]), normal(rng, 2, 70, 32))
    assert workspace_of(op, *[LONG] * 3, kgen.spec((1,), F32), LONG) < 64 << 20


def test_a_norm_after_the_chain(rng):
    op = op_of(f"""z[h, i, j] = QK * rsqrt(D)
        {SOFTMAX.replace("o[h", "u[h")}
        o[h, i, e] = u[h, i, e] * rsqrt(mean(c: square(u[h, i, c])))""")
    check_gradients(op, *operands(rng, 70, 90), normal(rng, 2, 70, 32))
    assert workspace_of(op, *[LONG] * 4) < 64 << 20


@pytest.mark.parametrize("count", [0, 50])
def test_nan_past_a_range_reaches_no_gradient(count, rng):
    op = op_of(
        """z[h, i, j] = QK * rsqrt(D)
        o[h, i, e] = sum(j < n: T(exp(z[h, i, j] - logsumexp(t < n: z[h, i, t]))) * v[h, j, e])""",
        ", n: i32",
    )
    q, k, v = operands(rng, 40, 90)
    k[:, count:] = v[:, count:] = np.nan
    check_gradients(op, q, k, v, count, normal(rng, 2, 40, 32))


def test_the_difference_of_two_attentions(rng):
    op = kgen.jit("""op f(q: T[2, S, D], k: T[2, S, D], v: T[S, D]) -> (o: T[S, D]) {
      z[a, i, j] = sum(d: q[a, i, d] * k[a, j, d]) * rsqrt(D)
      p[a, i, j] = exp(z[a, i, j] - logsumexp(t: z[a, i, t]))
      u[a, i, e] = sum(j: T(p[a, i, j]) * v[j, e])
      o[i, e] = u[0, i, e] - 0.5 * u[1, i, e]
    }""")
    check_gradients(op, *normal(rng, 2, 2, 40, 128), *normal(rng, 2, 40, 128))


def test_saved_sums_spare_the_librarys_gradient_its_forward_pass():
    q, row = kgen.spec((1, 2, 512, 64), F16), kgen.spec((1, 2, 512), F32)
    saved = {"shift": row, "total": row, "weighted": kgen.spec((1, 2, 512, 64), F32)}
    vjp = library_op("attention", "attention_stats").vjp
    assert vjp.compile(q, q, q, q, None, None, None, saved=saved).config.count("wgmma") == 2
