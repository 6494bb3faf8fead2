"""kgen.record on the emulator and on a GPU. test_drivers.py has it on the mock driver."""

import gc
import threading
import weakref

import numpy as np
import pytest

import kgen

STEP = "op step(x: inout f32[N], by: f32) { x[n] = 2 * x[n] + by }"
TOTAL = "op total(x: f32[N]) -> (y: f32[]) schedule(SP = 2) { y[] = sum(n: x[n]) }"


def test_calls_run_only_when_replayed_and_in_order(every_emulator):
    step, x = kgen.jit(STEP), np.zeros(4096, np.float32)
    with kgen.record() as replay:
        step(x, 1)
        step(x, 3)
        y = kgen.jit(TOTAL)(x)
    assert not x.any()
    assert replay() is None
    assert y == 5 * 4096
    x[:] = 1
    replay()
    assert y == 9 * 4096


def test_on_a_gpu(gpu):
    step, x = kgen.jit(STEP), kgen.to_device(np.zeros(4096, np.float32))
    with kgen.record() as replay:
        step(x, 1)
        y = kgen.jit(TOTAL)(x)
    replay()
    assert y.numpy() == 4096
    x.write(np.ones(4096, np.float32))
    step(x, 0)
    replay()
    assert y.numpy() == 5 * 4096


def test_arrays_live_as_long_as_the_recording():
    x = np.ones(4096, np.float32)
    with kgen.record() as replay:
        arrays = [weakref.ref(x), weakref.ref(kgen.jit(TOTAL)(x))]
    del x
    gc.collect()
    replay()
    assert arrays[1]() == 4096
    del replay
    assert [array() for array in arrays] == [None, None]


def test_other_threads_are_not_recorded():
    x = np.zeros(4, np.float32)
    with kgen.record() as replay:
        thread = threading.Thread(target=kgen.jit(STEP), args=(x, 1))
        thread.start()
        thread.join()
    replay()
    assert (x == 1).all()


def test_a_bad_call_fails_where_it_is_made():
    x = np.zeros(8, np.float32)
    flip = kgen.jit("op flip(x: f32[N]) -> (y: f32[N]) { y[n] = -x[n] }")

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    with kgen.record():
        with pytest.raises(ValueError, match="overlaps 'x'"):
            flip(x[:4], out=x[1:5])
        with pytest.raises(ValueError, match="flip: 'x' cannot be recorded, since it is misalign"):
            flip(x.astype(">f4"))
        with pytest.raises(TypeError, match="takes only arrays from kgen.to_device or NumPy"):
            flip(Foreign())


def test_misuse():
    with kgen.record() as done:
        with pytest.raises(ValueError, match="blocks cannot be nested"), kgen.record():
            pass
        with pytest.raises(ValueError, match="cannot be replayed inside kgen.record"):
            done()
    with pytest.raises(ValueError, match="a recording is made once"), done:
        pass
    with pytest.raises(ValueError, match="must end on the thread that began it"):
        done.__exit__(None, None, None)
    with pytest.raises(KeyError), kgen.record() as broken:
        raise KeyError
    with pytest.raises(ValueError, match="its 'with' block did not finish"):
        broken()
