"""Importing kgen, and finding and running the run-time compilers."""

import pytest

import kgen

SOURCE = "op scale(x: f32[M, N]) -> (y: f32[M, N]) { y[m, n] = x[m, n] * 2 }"


def compile_for(target):
    return kgen.jit(SOURCE).with_options(target=target).compile(kgen.spec((8, 64), "f32"))


@pytest.fixture
def only_folder(tmp_path):
    """Makes a folder the only one in which libraries are sought."""
    before = kgen._core.library_folders()
    kgen._core.set_library_folders([str(tmp_path)])
    yield tmp_path
    kgen._core.set_library_folders(before)


def test_import_loads_no_framework_or_vendor_library(run_python):
    printed = run_python(
        f"import sys, kgen; kgen.jit({SOURCE!r}); kgen.ops\n"
        "maps = open('/proc/self/maps').read()\n"
        "print([name for name in ('numpy', 'torch', 'ml_dtypes') if name in sys.modules],"
        " [name for name in ('libcuda', 'nvrtc', 'hiprtc', 'amdhip', 'libLLVM') if name in maps])"
    )
    assert printed == "[] []\n"


def test_nvrtc_makes_a_cubin(nvrtc):
    plan = compile_for("sm_90")
    (kernel,) = plan.kernels
    assert kernel.binary[:4] == b"\x7fELF" and kernel.binary[18] == 190
    assert f"Used {kernel.registers} registers" in kernel._log and "sm_90a" in kernel._log
    assert kernel.spill_bytes == 0
    assert "kgen_kernel" in kernel.source and "#include" not in kernel.source
    assert "func" in plan.ir


@pytest.mark.parametrize("target", ["gfx90a", "gfx942:sramecc+:xnack-"])
def test_hiprtc_makes_a_code_object(hiprtc, target):
    (kernel,) = compile_for(target).kernels
    assert f"amdgcn-amd-amdhsa--{target}".encode() in kernel.binary
    assert 0 < kernel.registers <= 512
    assert (kernel.spill_bytes, kernel._scratch_bytes) == (0, 0)


def test_a_forked_child_compiles(nvrtc, run_python):
    script = f"""
import os, kgen
def compile(target):
    kgen.jit({SOURCE!r}).with_options(target=target).compile(kgen.spec((8, 64), "f32"))
compile("sm_90")
if os.fork() == 0:
    compile("sm_80")
    os._exit(40 + kgen.cache.stats().compiles)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(script) == "42\n"


@pytest.mark.parametrize(("target", "name"), [("sm_90", "NVRTC"), ("gfx942", "HIPRTC")])
def test_a_missing_compiler_says_where_it_was_sought(only_folder, target, name):
    pattern = f"(?s){name} was not found.*sought lib{name.lower()}.so.* in:\n  {only_folder}$"
    with pytest.raises(kgen.ToolchainError, match=pattern):
        compile_for(target)


def test_a_broken_compiler_is_named_each_time(only_folder):
    (only_folder / "libnvrtc.so.13").write_text("not a library")
    for _ in range(2):
        with pytest.raises(kgen.ToolchainError, match=f"cannot load {only_folder}/libnvrtc.so.13"):
            compile_for("sm_90")


def test_nvrtc_needs_no_variable_and_no_header(nvrtc, run_python):
    script = f"""
import kgen
op = kgen.jit({SOURCE.replace("f32[", "T[")!r}).with_options(target="sm_90")
for name in ("f16", "bf16"):
    print("#include" in op.compile(kgen.spec((8, 64), name)).kernels[0].source)
"""
    blank = dict.fromkeys(["LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CPATH"], "")
    assert run_python(script, **blank).split() == ["False", "False"]
