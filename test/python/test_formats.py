"""What kgen 0.1 wrote and users keep. Never write a sample again: every later build must read it.

test_cache_commands.py opens the bundle, which holds plans and kernels too.
"""

import json
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from checking import F16, F32, check, normal
from test_cache import SOURCE

import kgen
from kgen._cli import main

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


GEMM = "op gemm(a: T[M, K], b: T[N, K]) -> (y: T[M, N]) { y[m, n] = sum(k: a[m, k] * b[n, k]) }"
# A target and a type, the config that was tuned under, and the result.
TUNED_GEMMS = [
    "sm_80 f16 BM32_BN64_BK64_nW4_SK2 BM32_BN64_BK64_GM8_SK2_nW4_nS3_kP2_mma+V2_U1_nW4_map",
    "sm_90 f32 BM64_BN32_nW8_nS3_SK1 BM64_BN32_BK32_GM8_SK1_nW8_nS3_kP4_fma",
    "gfx942 f16 BM32_BN32_BK64_nW4_SK1 BM32_BN32_BK64_GM8_SK1_nW4_nS2_EU0_kP2_mfma16",
    "sm_90 f16 BM64_BN64_nW4_SK1_CL1_PP0 BM64_BN64_BK128_GM8_SK1_nW4_nS6_CL1_PP0_wgmma",
]


@pytest.mark.parametrize("line", TUNED_GEMMS)
def test_a_tuned_gemm_and_its_config(rng, cache_folder, line):
    target, dtype, given, tuned = line.split()
    a, b = normal(rng, 2, 72, 512, dtype=F16 if dtype == "f16" else F32)
    assert check(kgen.jit(GEMM), a, b, target=target, config=tuned).config == tuned
    shutil.copytree(FORMATS / "tuned-gemm-1", cache_folder / "tuned-v1")
    assert check(kgen.jit(GEMM), a, b, target=target, config=given).config == tuned


def test_a_bundled_gemm():
    assert main(["cache", "import", str(FORMATS / "bundle-gemm-1.zip")]) == 0
    a = kgen.spec((72, 512), "f16")
    plan = kgen.jit(GEMM).with_options(target="sm_80").compile(a, a)
    assert plan.config == "BM16_BN16_BK64_GM8_SK1_nW4_nS4_kP2_mma"
    assert (
        plan.kernels[0].binary.startswith(b"\x7fELF") and "ldmatrix" not in plan.kernels[0].source
    )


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
