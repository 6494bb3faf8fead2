"""JAX arrays, on JAX's default device: a GPU if it has one, and otherwise the emulator."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import kgen

wave = kgen.jit("""
op wave(x: T[M, N], w: T[N], s: f32 = 2, act: fn = sin) -> (y: T[M, N], peak: i32[M]) dynamic(M) {
  y[m, n] = act(x[m, n] * s) * w[n]
  peak[m] = argmax(n: x[m, n])
}""")


@pytest.fixture
def normal(jax, rng):
    return lambda *shape: jax.numpy.asarray(rng.standard_normal(shape, np.float32))


def assert_same(jax, ours, theirs, *arrays):
    """Compares the values, and the gradients of a loss for every array."""

    def results(function):
        def loss(*arrays):
            y = function(*arrays)
            return jax.numpy.sin(y).sum(), y

        step = jax.grad(loss, range(len(arrays)), has_aux=True)
        return jax.tree.leaves(jax.jit(step)(*arrays))

    for a, b in zip(results(ours), results(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_eager_jit_grad_and_vmap(jax, normal):
    def ours(x, w):
        return wave(x, w, 3.0, "tanh")[0]

    def theirs(x, w):
        return jax.numpy.tanh(3 * x) * w

    x, w = normal(2, 4, 6), normal(6)
    y, peak = wave(x[0], w, act="tanh", s=3.0)
    assert isinstance(y, jax.Array) and (peak == x[0].argmax(1)).all()
    np.testing.assert_allclose(y, wave.reference(x[0], w, 3, "tanh")[0], atol=1e-5)
    assert_same(jax, ours, theirs, x[0], w)
    assert_same(jax, jax.vmap(ours, (0, None)), jax.vmap(theirs, (0, None)), x, w)
    assert "callback" not in jax.jit(ours).lower(x[0], w).as_text()


def test_views_of_tables_and_packed_tokens(jax, normal):
    at = jax.numpy.array([4, 0, 4])

    def theirs(x, cos, sin):
        (a, b), cos, sin = jax.numpy.split(x, 2, -1), cos[at, None], sin[at, None]
        return jax.numpy.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def ours(x, cos, sin):
        return kgen.ops.rope(x, cos, sin, positions=at)

    assert_same(jax, ours, theirs, normal(3, 2, 8), normal(5, 4), normal(5, 4))


def test_group_norm(jax, normal):
    def theirs(x, weight):
        groups = x.reshape(2, 2, -1)
        unit = (groups - groups.mean(2, keepdims=True)) / (
            groups.var(2, keepdims=True) + 1e-5
        ) ** 0.5
        return unit.reshape(x.shape) * weight[:, None]

    assert_same(jax, lambda x, w: kgen.ops.group_norm(x, 2, w), theirs, normal(2, 4, 5), normal(4))


def test_a_workspace_in_a_chain_of_calls(jax):
    """A chain, run several times, is what XLA turns into a CUDA graph."""
    total = kgen.jit("op total(x: T[N]) -> (y: T[]) { y[] = sum(n: x[n]) }")
    size = 1 << (17 if jax.default_backend() == "cpu" else 22)

    @jax.jit
    def chain(x):
        for _ in range(4):
            x = x + total(x) / size
        return x

    for start in (1.0, 2.0, 0.25):
        assert (np.asarray(chain(jax.numpy.full(size, start, "float32"))) == 16 * start).all()


def test_an_inout_tensor_comes_back_after_the_results(jax, normal):
    add = kgen.jit("""op add(x: T[N], at: i32, sums: inout T[L, N]) -> (y: T[N]) {
        sums[1, n] = sums[1, n] + x[n] * at; y[n] = -x[n] }""")
    x, sums = normal(4), normal(3, 4)
    before = np.array(sums)
    y, after = add(x, 2, sums)
    np.testing.assert_allclose(after, sums.at[1].add(2 * x), atol=1e-6)
    assert (y == -x).all() and (sums == before).all()
    with pytest.raises(ValueError, match="'add' cannot be differentiated: 'sums' is inout"):
        jax.grad(lambda x: add(x, 2, sums)[0].sum())(x)


def test_mistakes_are_named_while_tracing(jax, normal):
    x, w = normal(4, 6), normal(6)
    with pytest.raises(ValueError, match="'w'"):
        jax.jit(wave)(x, w[:5])
    with pytest.raises(TypeError, match="JAX arrays cannot be written, so there can be no 'out'"):
        wave(x, w, out=(x, None))
    with pytest.raises(TypeError, match="'s' must be a number, not .*; make it static"):
        jax.jit(wave)(x, w, 2.0)


def test_an_exported_program_runs_in_another_process(jax, tmp_path, run_python):
    from jax import export

    check = export.DisabledSafetyCheck.custom_call("kgen")
    step = jax.jit(jax.grad(lambda x: kgen.ops.rms_norm(x, eps=1.0).sum()))
    text = export.export(step, disabled_checks=[check])(np.zeros(4, np.float32)).mlir_module()
    (tmp_path / "step.mlir").write_text(text)
    script = f"""
import jax, jax.extend, kgen
kgen.jit("op other(x: f32[N]) -> (y: f32[N]) {{ y[n] = x[n] }}")(x := jax.numpy.zeros(4))
program = jax.extend.backend.get_backend().compile_and_load(
    open("{tmp_path}/step.mlir").read(), jax.devices()[:1])
print(program.execute([x])[0])
"""
    assert run_python(script).strip() == "[1. 1. 1. 1.]"


def test_declarations_match_jaxlibs_header():
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    here = Path(__file__).parent
    folders = [f"-I{jax.ffi.include_dir()}", f"-I{here.parents[1] / 'python/src'}"]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", *folders, here / "mock/xla.cpp"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
