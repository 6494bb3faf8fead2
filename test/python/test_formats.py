"""What kgen 0.1 wrote and users keep. Never write a sample again: every later build must read it.

test_cache_commands.py opens the bundle, which holds plans and kernels too.
"""

import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from test_cache import SOURCE

import kgen

FORMATS = Path(__file__).with_name("formats")


def tuned_config(cache_folder, **changes):
    fields = json.loads((FORMATS / "tuned-1.json").read_text()) | changes
    (cache_folder / "tuned-v1").mkdir(parents=True)
    (cache_folder / "tuned-v1" / f"{fields['key']}.json").write_text(json.dumps(fields))
    return kgen.jit(SOURCE).compile(kgen.spec((8, 64), "f32")).config


def test_a_tuned_result(cache_folder):
    assert tuned_config(cache_folder) == "V2_U2_nW1_map"


def test_a_tuned_result_of_a_later_format_is_not_used(cache_folder):
    with pytest.warns(RuntimeWarning, match="is not used"):
        assert tuned_config(cache_folder, format=2) != "V2_U2_nW1_map"


def test_cache_entries_start_with_their_format(cache_folder):
    kgen.jit(SOURCE).compile(kgen.spec((8, 64), "f32"))
    found = {path.read_bytes().partition(b"\n")[0] for path in cache_folder.glob("v1/*")}
    assert found == {b"kgen kernel 1", b"kgen plan 1"}


def test_a_pickled_op():
    data, x = (FORMATS / "op-1.pickle").read_bytes(), np.float32([1, 2, 3])
    op = pickle.loads(data)
    assert op(x, 2.5).tolist() == [3.5, 4.5, 5.5] and "gfx942" in op.compile(x, 0).kernels[0].key
    assert pickle.dumps(op, 0).startswith(b"ckgen._calls\nrebuild\n")
    with pytest.raises(ValueError, match="saved by another version of kgen"):
        pickle.loads(data.replace(b'"version": 1', b'"version": 2'))


def test_a_call_in_an_exported_torch_graph(torch):
    import kgen.nn  # noqa: F401

    form = (FORMATS / "torch-call-1.json").read_text()
    (y,) = torch.ops.kgen.call(form, [torch.ones(3)], [], [2.5])
    assert y.tolist() == [3.5] * 3


def test_a_call_in_an_exported_jax_program(on_mock, nvrtc):
    script = f"""
        import fake_xla
        form = json.loads({(FORMATS / "xla-call-1.json").read_text()!r})
        buffers = [(1 << 40, 3)], [(2 << 40, 3), (3 << 40, 1)]
        assert fake_xla.call(form, *buffers, device=0, stream=400) is None
        """
    (launch,) = on_mock(script, MOCK_ARGUMENTS="3")("launch")
    assert set(launch["arguments"]) == {
        1 << 40,
        2 << 40,
        *struct.unpack("I", struct.pack("f", 2.5)),
    }


@pytest.mark.parametrize("text", ["", "fn f(a) = a", "# files\n"])
def test_a_stored_text_with_no_op_is_refused(text):
    with pytest.raises(ValueError, match="the stored text of an op defines none"):
        kgen._core.parse_op_text(text)
