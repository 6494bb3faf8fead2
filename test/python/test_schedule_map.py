"""Every map schedule gives the reference's answer."""

import numpy as np
import pytest
from checking import BF16, F16, F32, check, normal

import kgen

TARGETS = ["sm_90", "gfx942"]
ADD = kgen.jit("""
op add(x: T[M, N], r: U[M, N], bias: T[N]) -> (y: T[M, N]) dynamic(M, N) {
  y[m, n] = x[m, n] + 2 * r[m, n] + bias[n]
}""")
TURN = kgen.jit("""
op turn(x: T[B, S, H, (P, 2)], c: U[S, P], s: U[S, P]) -> (y: T[B, S, H, (P, 2)]) dynamic(B, S) {
  y[b, t, h, p, 0] = x[b, t, h, p, 0] * c[t, p] - x[b, t, h, p, 1] * s[t, p]
  y[b, t, h, p, 1] = x[b, t, h, p, 1] * c[t, p] + x[b, t, h, p, 0] * s[t, p]
}""")


def vector_loads(plan, kind):
    return plan.kernels[0].source.count(f"= kg_load<kg_vec<{kind}>>")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (9, 64), (0, 8)])
@pytest.mark.parametrize("dtype", [F16, F32])
def test_shapes(rng, target, shape, dtype):
    x, r = normal(rng, *shape, dtype=dtype), normal(rng, *shape, dtype=BF16)
    check(ADD, x, r, normal(rng, shape[1], dtype=dtype), target=target)


@pytest.mark.parametrize("config", ["V1_U1_nW1", "V2_U3_nW2", "V8_U4_nW8", "plain", "PDL0"])
def test_configs(rng, config):
    check(ADD, normal(rng, 37, 40), normal(rng, 37, 40), normal(rng, 40), config=config)
    check(TURN, normal(rng, 2, 5, 7, 24), normal(rng, 5, 12), normal(rng, 5, 12), config=config)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:24, :40],
        lambda a: a[:24, 1:41],
        lambda a: a[:40, :24].T,
        lambda a: a[1:41, 1:25].T,
        lambda a: a[:48:2, :80:2],
        lambda a: a[23::-1, 39::-1],
        lambda a: np.broadcast_to(a[0, :40], (24, 40)),
        lambda a: np.broadcast_to(a[:24, :1], (24, 40)),
    ],
)
def test_strides(rng, view):
    other = view(normal(rng, 48, 80))
    check(ADD, normal(rng, 24, 40), other, normal(rng, 40))
    check(ADD, other, normal(rng, 24, 40), normal(rng, 40))


def test_a_transposed_input_is_read_in_vectors(rng):
    plan = check(ADD, normal(rng, 64, 64), normal(rng, 64, 64).T, normal(rng, 64))
    assert vector_loads(plan, "kg_f16, 8") == 8 + 8 + 1


@pytest.mark.parametrize("target", TARGETS)
def test_pairs_are_read_as_one_vector_and_tables_once(rng, target):
    tables = normal(rng, 5, 16, dtype=F32), normal(rng, 5, 16, dtype=F32)
    plan = check(TURN, normal(rng, 2, 5, 4, 32), *tables, target=target, config="U4")
    assert (vector_loads(plan, "kg_f16, 8"), vector_loads(plan, "float, 4")) == (4, 2)


def test_dynamic_sizes_share_one_kernel(rng):
    for batch, length in [(1, 1), (2, 16), (3, 41)]:
        check(TURN, normal(rng, batch, length, 4, 32), *normal(rng, 2, length, 16))
    assert kgen.cache.stats().compiles == 1


def test_different_domains_share_a_launch(rng):
    op = kgen.jit("""
    op two(a: T[M], b: T[N, K]) -> (x: T[M], y: T[N, K]) dynamic(M) {
      x[m] = -a[m]
      y[n, k] = b[n, k] * k
    }""")
    assert len(check(op, normal(rng, 1500), normal(rng, 70, 24)).kernels) == 1


def test_a_large_table_is_walked_in_pieces(rng):
    op = kgen.jit("op scale(x: T[B, N], t: T[N]) -> (y: T[B, N]) { y[b, n] = x[b, n] * t[n] }")
    plan = check(op, normal(rng, 3, 131075), normal(rng, 131075))
    assert "threads = 1024" in plan.ir
