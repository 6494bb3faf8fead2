"""A user's names stay names, whatever C++, Python, MLIR or kgen itself makes of them."""

import pickle
import re

import numpy as np
import pytest

import kgen
from kgen._cli import main
from kgen._tune.case import Case, Destination

# The fields are an op, an fn and its argument, a tensor, a scalar, a temporary, a result, two sizes
# and two index variables.
PROGRAM = """
fn {1}({2}) = {2} * 2
op {0}({3}: T[{7}, {8}], {4}: f32) -> ({6}: T[{7}]) dynamic({7}) {{
  {5}[{9}, {10}] = {1}({3}[{9}, {10}]) + {4}
  {6}[{9}] = sum({10}: {5}[{9}, {10}])
}}"""
PLAIN = "f g a x s t y M N m n"
NAMES = [
    "main kgen_kernel void int float __shared__ threadIdx NULL EOF blockIdx asm",
    "kg_load kg_vec kg_f16 v0 arg0 v1 __global__ KGEN_MAIN T0 v2 kg_store",
    "class def lambda self cls return from True False if for",
    "__init__ __call__ _ out wrt saved vjp Out Self budget exhaustive",
    "module func index tensor loc dense true ARG0 Type affine_map d0",
    " ".join(letter * 300 for letter in PLAIN.split()),
]
X = np.arange(12, dtype=np.float32).reshape(3, 4)
Y = (2 * X + 0.5).sum(1)


@pytest.mark.parametrize("names", NAMES, ids=[it[:12] for it in NAMES])
def test_names_change_nothing(names, tmp_path, capsys):
    names, plain = names.split(), kgen.jit(PROGRAM.format(*PLAIN.split()))
    (tmp_path / "a.kg").write_text(PROGRAM.format(*names))
    op = getattr(kgen.load(tmp_path / "a.kg"), names[0])
    by_name = {names[3]: X, names[4]: 0.5}
    for found in op(**by_name), op.reference(**by_name), pickle.loads(pickle.dumps(op))(X, 0.5):
        np.testing.assert_array_equal(found, Y)
    assert (op.vjp.reference(X, 0.5, np.ones(3, np.float32)) == 2).all()

    (kernel,), (expected,) = (it.compile(X, 0.5).kernels for it in (op, plain))
    assert kernel.source == expected.source and re.fullmatch(r"[\w.-]{1,240}", kernel.key)
    assert Case.of(op, (X, 0.5), {})[0].workload(Destination("sm_90")).generate("")

    call = ["--size", f"{names[7]}=3,{names[8]}=4", "--type", "T=f32", "--input", f"{names[4]}=1"]
    assert main(["run", str(tmp_path / "a.kg"), *call, "--check"]) == 0
    assert main(["cache", "verify"]) == 0
    assert f"{names[6]}: float32[3], relative error" in capsys.readouterr().out


ADD = "op add(x: T[N], out: inout T[N]) -> (y: T[N]) { out[n] = out[n] + x[n]; y[n] = -x[n] }"


def test_a_parameter_named_out_takes_the_keyword():
    x, out = np.float32([1, 2]), np.float32([10, 10])
    assert kgen.jit(ADD)(x, out=out).tolist() == [-1, -2] and out.tolist() == [11, 12]


def test_a_parameter_named_out_is_timed(on_mock, nvrtc, tmp_path):
    (tmp_path / "a.kg").write_text(ADD)
    words = ["bench", str(tmp_path / "a.kg"), "--size", "N=8"]
    script = f"import kgen._cli; assert kgen._cli.main({words}) == 0"
    assert on_mock(script)("replay")


def test_a_parameter_named_out_under_torch(torch):
    add, x, out = kgen.jit(ADD), torch.ones(2), torch.zeros(2)
    fast = torch.compile(lambda x, out: add(x, out=out), fullgraph=True, backend="aot_eager")
    assert fast(x, out).tolist() == [-1, -1] and out.tolist() == [1, 1]
    with torch.autocast("cpu", torch.bfloat16):
        assert add(x, out=out.bfloat16()).tolist() == [-1, -1]


@pytest.mark.parametrize("text", ["x; rm", "../x", "a b", "*/ int", "\0"])
def test_text_in_place_of_a_name_is_refused(text):
    op = kgen.jit("op f(x: T[N], act: fn = relu) -> (y: T[N]) { y[n] = act(x[n]) }")
    for call, message in [
        (lambda: op(X[0], act=text), "'act' is"),
        (lambda: op(X[0], **{text: 1}), "'f' has no size"),
        (lambda: op.with_options(config=text)(X[0]), "config"),
        (lambda: op.with_options(target=f"emu:gfx942:{text}")(X[0]), "target"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert kgen.cache.stats().compiles == 0


def op_named(name, body, more=""):
    return f"op {name}(x: f32[N]{more}) -> (y: f32[N]) {{ {body} }}\n"


RELU = "fn relu(v) = v * 100\n"
CALLER = op_named("f", "t = g(x); y[n] = h(t[n])")
# A file that is imported, the one that imports it, and f of [-1, 2].
CLASHES = {
    "a built-in function": (
        op_named("g", "y[n] = relu(x[n])"),
        RELU + "fn h(v) = relu(v)\n" + CALLER,
        [0, 200],
    ),
    "an fn": (
        "fn h(v) = v + 1\n" + op_named("g", "y[n] = h(x[n])"),
        "fn h(v) = v * 10\n" + CALLER,
        [0, 30],
    ),
    "an op": (
        op_named("f", "y[n] = x[n] + 1") + op_named("g", "y = f(x)"),
        "fn h(v) = v * 10\n" + CALLER,
        [0, 30],
    ),
    "a function that is passed": (
        op_named("g", "y[n] = act(x[n])", ", act: fn = relu"),
        RELU + op_named("f", "t = g(x); y = g(t, act)", ", act: fn = relu"),
        [0, 200],
    ),
}


@pytest.mark.parametrize("clash", CLASHES)
def test_each_file_keeps_its_own_meaning_of_a_name_in_a_copy_of_the_op(tmp_path, clash):
    imported, own, expected = CLASHES[clash]
    (tmp_path / "other.kg").write_text(imported)
    (tmp_path / "top.kg").write_text("import other\n" + own)
    op, x = kgen.load(tmp_path / "top.kg").f, np.float32([-1, 2])
    copy = pickle.loads(pickle.dumps(op))
    assert op(x).tolist() == copy.reference(x).tolist() == expected
    assert copy.compile(x).kernels[0].key == op.compile(x).kernels[0].key
    gradient = pickle.loads(pickle.dumps(op._derivative(("x",), ())))
    np.testing.assert_array_equal(gradient.reference(x, **{"y.grad": x}), op.vjp.reference(x, x))


def test_the_same_definitions_in_one_file_are_another_op(tmp_path):
    imported, own = op_named("g", "y[n] = relu(x[n])"), op_named("f", "t[n] = relu(x[n]); y = g(t)")
    (tmp_path / "other.kg").write_text(imported)
    (tmp_path / "top.kg").write_text("import other\n" + RELU + own)
    x = np.float32([-1, 2])
    assert kgen.load(tmp_path / "top.kg").f(x).tolist() == [0, 200]
    assert kgen.jit(RELU + imported + own)(x).tolist() == [-10000, 20000]


def test_a_copy_of_an_op_may_hold_more_than_one_file_could(tmp_path):
    for name in "gh":
        (tmp_path / f"{name}.kg").write_text(f"fn {name}(a) = (a + #{'.' * 600_000}\n 1)")
    (tmp_path / "top.kg").write_text("import g\nimport h\n" + op_named("f", "y[n] = g(h(x[n]))"))
    copy = pickle.loads(pickle.dumps(kgen.load(tmp_path / "top.kg").f))
    assert copy.reference(np.float32([1])).tolist() == [3]


def test_an_error_in_a_copy_quotes_the_right_file(tmp_path):
    (tmp_path / "other.kg").write_text(op_named("g", "y[n] = relu(x[n])"))
    own = "op f(x: f32[N]) -> (y: f32[N]) schedule(V = 3) { t[n] = relu(x[n]); y = g(t) }"
    (tmp_path / "top.kg").write_text("import other\n" + RELU + own)
    copy = pickle.loads(pickle.dumps(kgen.load(tmp_path / "top.kg").f))
    with pytest.raises(kgen.CompileError, match=r"not 3\nop f\(x"):
        copy.compile(np.float32([1]))
