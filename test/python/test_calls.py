"""Calling an op with NumPy arrays."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kgen

PROGRAM = """
op pair(q: T[M, N], k: T[M, N]) -> (a: T[M, N], b: T[M, N]) dynamic(M, N) {
  a[m, n] = q[m, n] * 2
  b[m, n] = k[m, n] * 2
}
op transpose(x: T[N, N]) -> (y: T[N, N]) { y[i, j] = x[j, i] }
op shift(x: i32[N], by: i32) -> (y: i32[N]) { y[n] = x[n] + by }
op grouped(x: T[(G, C)], act: fn = identity) -> (y: U[G]) { y[g] = act(sum(c: x[g, c])) }
op put(row: T[D], at: i32[], rows: inout T[L, D]) -> (y: T[D]) {
  rows[at[], d] = row[d]
  y[d] = row[d]
}
op scale(x: T[M, N], s: f32 = 2) -> (y: T[M, N]) dynamic(M) { y[m, n] = x[m, n] * s }
"""
scale = kgen.jit(PROGRAM)
pair, transpose, shift, grouped, put = (
    kgen.jit(PROGRAM, name=name) for name in ["pair", "transpose", "shift", "grouped", "put"]
)
X = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_arguments_by_position_name_and_default():
    for y, factor in [(scale(X), 2), (scale(X, 3), 3), (scale(s=np.float32(0.5), x=X), 0.5)]:
        np.testing.assert_array_equal(y, X * factor)
    np.testing.assert_array_equal(scale(X, None, out=None), X * 2)


def test_sizes_types_and_functions_by_keyword():
    x = np.float32([-1, -2, 3, 4])
    for dtype in ["f16", "float16", np.float16, np.dtype("float16")]:
        y = grouped(x, G=np.int64(2), U=dtype, act="relu")
        assert (y.dtype, y.tolist()) == (np.float16, [0, 7])
    assert grouped(x, "identity", G=2, U="f16").tolist() == [-3, 7]
    assert grouped(x, G=1, U="f16").tolist() == [4]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_narrow_types(dtype):
    x = X.astype(dtype)
    y = scale(x)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype(np.float64), x.astype(np.float64) * 2)


def misaligned(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, ::-2],
        lambda x: x.T,
        lambda x: np.broadcast_to(x[0], (4, 6)),
        lambda x: x.astype(">f4"),
        lambda x: x[:0],
        misaligned,
    ],
)
def test_any_numpy_view_is_an_input(view):
    np.testing.assert_array_equal(scale(view(X)), view(X) * 2)
    np.testing.assert_array_equal(scale.reference(view(X)), view(X) * 2)


def test_alignment_picks_the_kernel():
    buffer = np.arange(257, dtype=np.float32)
    for x in (buffer[:256].reshape(4, 64), buffer[1:].reshape(4, 64)):
        np.testing.assert_array_equal(scale(x), x * 2)


def test_a_new_output_keeps_the_inputs_axis_order():
    assert scale(np.asfortranarray(X)).flags.f_contiguous


def test_out_is_written_and_returned():
    big = np.zeros((4, 12), np.float32)
    out = big[::-1, 1::2]
    assert scale(X, out=out) is out
    np.testing.assert_array_equal(out, X * 2)
    assert not big[:, ::2].any()
    a, b = pair(X, X + 1, out=(None, out))
    assert b is out and (a == X * 2).all() and (b == X * 2 + 2).all()


def test_inout_is_written_by_a_call_but_not_by_the_reference():
    rows, at = np.zeros((3, 6), np.float32), np.array(1, np.int32)
    assert put.reference(X[1], at, rows).dtype == np.float64 and not rows.any()
    put(X[1], at, rows)
    np.testing.assert_array_equal(rows, [[0] * 6, X[1], [0] * 6])


def test_interleaved_slices_run_in_place():
    packed = np.arange(36, dtype=np.float32).reshape(4, 9)
    expected = packed * ([2] * 6 + [1] * 3)
    q, k = packed[:, :3], packed[:, 3:6]
    pair(q, k, out=(q, k))
    np.testing.assert_array_equal(packed, expected)


def test_overlap_is_refused_exactly_when_memory_is_shared():
    buffer = np.zeros(200, np.float32)
    op = scale.with_options(target="emu:sm_90")
    for strides, start in itertools.product([(9, 1), (-13, 2), (2, 9), (5, 7)], range(40, 90)):
        x = as_strided(buffer[60:], (3, 3), (36, 4))
        out = as_strided(buffer[start:], (3, 3), [4 * stride for stride in strides])
        if np.shares_memory(x, out) and (strides, start) != ((9, 1), 60):
            with pytest.raises(ValueError, match="'y' is written, but overlaps 'x' without being"):
                op(x, out=out)
        else:
            assert op(x, out=out) is out


def read_only():
    array = X.copy()
    array.flags.writeable = False
    return array


SQUARE, INTEGERS = np.zeros((4, 4), np.float32), np.zeros(4, np.int32)
BAD_CALLS = [
    (lambda: scale(X, 1, 2), TypeError, "scale takes 2 arguments, but was given 3"),
    (lambda: scale(X, x=X), TypeError, "scale: 'x' was given twice"),
    (lambda: scale([[1.0]]), TypeError, "'x' must be an array, not list"),
    (lambda: scale(X, "2"), TypeError, "'s' must be a number, not str"),
    (lambda: scale(X, 2**64), ValueError, "'s' does not fit in 64 bits"),
    (lambda: scale(X, z=X), TypeError, "no parameter 'z', and this numpy.ndarray is neither a"),
    (lambda: scale(X, N=1.5), TypeError, "a size must be an int"),
    (lambda: scale(X, T="f17"), TypeError, "no parameter 'T', and 'f17' is neither a size nor"),
    (lambda: scale(np.ones((2, 2))), TypeError, "'x' has elements of type float64; the types are"),
    (lambda: scale(kgen.spec((2, 2), "f32")), TypeError, "'x' is a spec, which only compile"),
    (lambda: scale(X, out=(X, X)), ValueError, "scale has 1 results, but 'out' holds 2"),
    (lambda: scale(X, out=read_only()), ValueError, "'y' is written, but is read-only"),
    (lambda: scale(X, out=X.astype(">f4")), ValueError, "not in this machine's byte order"),
    (lambda: scale(X, out=as_strided(X.copy(), strides=(12, 4))), ValueError, "at one address"),
    (lambda: pair(X, X, out=(X.copy(),) * 2), ValueError, "'b' is written, but is the same memory"),
    (lambda: transpose(SQUARE, out=SQUARE), ValueError, "as 'x', and this op cannot do that in"),
    (lambda: grouped(X[0], abs, G=2), TypeError, "'act' must be the name of a function, not"),
    (lambda: shift(INTEGERS, 1.5), TypeError, "'by' is an i32, but was given a float"),
    (lambda: shift(INTEGERS, 2**31), ValueError, "'by' is an i32, which cannot hold 2147483648"),
    (lambda: scale.with_options(tf=1), TypeError, "unknown option 'tf'; the options are target,"),
    (lambda: scale.with_options(tf32="1"), TypeError, "'tf32' must be of type bool, not str"),
    (lambda: scale.with_options(sm_margin=-1), ValueError, "must be at least 0, but is -1"),
    (lambda: scale.with_options(sm_margin=2**40), ValueError, "'sm_margin' is out of range"),
    (lambda: scale.with_options(target="emu:sm_9"), ValueError, "unknown target 'sm_9'"),
    (lambda: kgen.jit(PROGRAM, "x"), ValueError, "there is no op 'x'; the program defines pair,"),
    (lambda: kgen.jit("# empty"), ValueError, "the program defines no op"),
    (lambda: kgen.jit(b""), TypeError, "'source' must be the text of a program, not bytes"),
    (lambda: kgen.spec((2,), "f64"), ValueError, "unknown element type 'f64'; the types are f32"),
    (lambda: kgen.spec((-1,), "f32"), ValueError, "'shape' has a negative size"),
    (lambda: kgen.spec(3, "f32"), TypeError, "'shape' must be a sequence of integers, not 3"),
    (lambda: kgen.spec((2**63,), "f32"), ValueError, "'shape' does not fit in 64 bits"),
    (lambda: kgen.spec((2,), "f32", (1, 1)), ValueError, "has 1 axes, but 'strides' has 2"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[it[2] for it in BAD_CALLS])
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_compile_errors_have_a_place():
    with pytest.raises(kgen.CompileError, match="^<string>:2:3: ") as caught:
        kgen.jit("\n  $")
    assert (caught.value.line, caught.value.column) == (2, 3)


def test_load_finds_imports_beside_the_file(tmp_path):
    (tmp_path / "base.kg").write_text(PROGRAM)
    text = "import base\nop twice(x: T[M, N]) -> (y: T[M, N]) { y = scale(x) }"
    (tmp_path / "top.kg").write_text(text)
    ops = kgen.load(tmp_path / "top.kg")
    np.testing.assert_array_equal(ops.twice.reference(X), X * 2)
    with pytest.raises(AttributeError, match="there is no op 'thrice'; the program defines twice"):
        ops.thrice  # noqa: B018


def test_options_nest_and_the_ops_own_win():
    def target(op):
        return "amd" if "amdgcn" in op.compile(X).kernels[0].source else "nvidia"

    assert target(scale) == "nvidia"
    with kgen.options(target="emu:gfx942"):
        with kgen.options(tf32=True):
            assert target(scale) == "amd"
        assert target(scale.with_options(target="emu:sm_90").with_options(tf32=True)) == "nvidia"
    assert target(scale) == "nvidia"


def test_the_emulator_warns_once_unless_asked_for(monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scale.with_options(target="emu:sm_90")(X)
    with pytest.warns(RuntimeWarning, match="host memory run on the emulator") as caught:
        scale(X), scale(X[:2])
    assert len(caught) == 1
    monkeypatch.setenv("KGEN_TARGET", "h100")
    with pytest.raises(ValueError, match="KGEN_TARGET: unknown target 'h100'"):
        scale(X[:3])


def test_forgotten_plans_come_back_without_a_compile():
    tall = np.ones((2600, 6), np.float32)
    for rows in [*range(2048, 2600), 2048]:
        assert scale(tall[:rows]).sum() == rows * 12
    assert kgen.cache.stats().compiles < 16


class Foreign:
    """An array that is known only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return np


def test_any_dlpack_producer_works():
    np.testing.assert_array_equal(scale(Foreign(X.T)), X.T * 2)
    with pytest.raises(ValueError, match="'y' is written, but is read-only"):
        scale(X, out=Foreign(read_only()))
    with pytest.raises(TypeError, match="'x' cannot be read as a strided array: .*byte order"):
        scale(Foreign(X.astype(">f4")))
