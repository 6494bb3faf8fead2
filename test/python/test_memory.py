"""Long runs leave host and device memory bounded. The mock driver counts what the device holds."""

import textwrap

import pytest

pytestmark = pytest.mark.usefixtures("nvrtc")

MEASURE = """
import gc
os.environ["MOCK_LOG"] = ""
mock.mockHeapBytes.restype = ctypes.c_long

def held():
    gc.collect()
    return {
        "heap bytes": mock.mockHeapBytes(),
        "Python blocks": sys.getallocatedblocks(),
        "device blocks": mock.mockCount(b"allocate") - mock.mockCount(b"release"),
        "modules": mock.mockCount(b"load"),
    }

def assert_steady(work, values):
    '''A hash table may be rebuilt once, but a plan or an object for each value is too much.'''
    before = held()
    for value in values:
        work(value)
    grown = {name: count - before[name] for name, count in held().items()}
    assert grown["heap bytes"] < 256 << 10 and grown["Python blocks"] < 700, grown
    assert grown["device blocks"] == grown["modules"] == 0, grown

def array(*shape):
    return kgen.to_device(np.zeros(shape, np.float16))
"""


@pytest.fixture
def measured(on_mock):
    return lambda script: on_mock(MEASURE + textwrap.dedent(script))


def test_a_million_warm_calls(measured):
    measured("""
        x, split = kgen.to_device(ones), total.with_options(config="SP2")
        row, a, heads, table = array(4096), array(256, 256), array(1, 4, 2, 64), array(4, 32)

        def others(turn):
            split(row), kgen.ops.matmul(a, a), kgen.ops.rope(heads, table, table)
            kgen.ops.rms_norm(a, eps=turn * 1e-9), scale.vjp(x, 2, x)

        scale(x, 0), others(0)
        launches = mock.mockCount(b"launch")
        assert_steady(lambda turn: scale(x, turn), range(1_000_000))
        assert mock.mockCount(b"launch") == launches + 1_000_000
        assert_steady(others, range(3000))
        """)


def test_a_thousand_shapes(measured):
    """The first of them fill the caches of plans and of views, which hold 512 and 1,024."""
    measured("""
        table = array(8000, 4)
        for work, kept in [
            (lambda rows: scale(array(rows, 8), 2), 600),
            (lambda rows: kgen.ops.rope(array(1, rows, 1, 8), table, table), 1100),
        ]:
            for rows in range(4000 - kept, 4000):
                work(rows)
            assert_steady(work, range(4000, 5000))
        assert kgen.cache.stats().compiles == mock.mockCount(b"load") == 2
        """)


def test_what_is_made_and_dropped(measured):
    measured("""
        x, heads = kgen.to_device(ones), array(1, 4, 2, 64)
        text = "op f(x: T[M, N]) -> (y: T[M, N]) { y[m, n] = x[m, n] * 2 }"

        def work(turn):
            kgen.jit(text)(x)
            kgen.jit(text.replace("2", str(turn))).vjp
            with kgen.options(tf32=True), kgen.record() as step:
                scale.with_options(batch_invariant=True)(x, turn)
            step()
            kgen.ops.rope(heads, theta=turn)

        for turn in range(1, 1100):
            kgen.ops.rope(heads, theta=turn)
        work(1100)
        assert_steady(work, range(2000, 3000))
        """)
