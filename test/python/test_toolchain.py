"""Importing kgen, and finding and running the run-time compilers."""

import glob
import platform
import re
import subprocess
from pathlib import Path

import pytest
from mock_driver import CXX

import kgen

SOURCE = "op scale(x: f32[M, N]) -> (y: f32[M, N]) { y[m, n] = x[m, n] * 2 }"
FAKE_COMGR = """extern "C" {
    int amd_comgr_get_isa_count(long *count) { *count = 1; return 0; }
    int amd_comgr_get_isa_name(long, const char **name) { *name = "hsa--gfx942"; return 0; } }"""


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


def build_library(path, source):
    path.parent.mkdir(exist_ok=True)
    command = [*CXX, "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def fake_nvrtc(folder, version, chips):
    """One whose binary is its version and the architecture that it was asked for."""
    major, minor = version.split(".")
    build_library(
        folder / version / f"libnvrtc.so.{major}",
        f"""#include <algorithm>
        #include <string>
        static std::string made;
        static int chips[] = {{{chips}}};
        extern "C" {{
        int nvrtcVersion(int *major, int *minor) {{ *major = {major}; *minor = {minor}; return 0; }}
        int nvrtcGetNumSupportedArchs(int *count) {{ *count = std::size(chips); return 0; }}
        int nvrtcGetSupportedArchs(int *list) {{ std::ranges::copy(chips, list); return 0; }}
        int nvrtcCompileProgram(void *, int, char **flags) {{
          made = "{version} " + std::string(flags[0]);
          return 0;
        }}
        int nvrtcGetCUBINSize(void *, size_t *size) {{ *size = made.size(); return 0; }}
        int nvrtcGetCUBIN(void *, char *to) {{ made.copy(to, made.size()); return 0; }}
        int nvrtcCreateProgram() {{ return 0; }}
        int nvrtcDestroyProgram() {{ return 0; }}
        int nvrtcGetProgramLogSize() {{ return 1; }}
        void nvrtcGetProgramLog() {{}}
        void nvrtcGetErrorString() {{}} }}""",
    )
    build_library(folder / version / f"libnvrtc-builtins.so.{version}", "")


def test_nvrtc_is_chosen_by_the_chip(only_folder):
    chips = {"12.1": "90", "12.4": "90", "12.8": "90, 100, 120", "12.9": "90, 100, 103, 120, 121"}
    for version, known in chips.items():
        fake_nvrtc(only_folder, version, known)

    def chosen(target, versions):
        kgen._core.set_library_folders([str(only_folder / it) for it in versions])
        return compile_for(target).kernels[0].binary.decode().replace("--gpu-architecture=", "")

    assert chosen("sm_90", chips) == "12.4 sm_90a"
    assert chosen("sm_120", chips) == "12.8 sm_120"
    assert chosen("sm_121", chips) == "12.9 sm_121"
    assert chosen("sm_121", ["12.4", "12.8"]) == "12.8 sm_120"
    assert chosen("sm_103", ["12.8"]) == "12.8 sm_100"
    with pytest.raises(kgen.ToolchainError, match="12.9 .* cannot compile for sm_110"):
        chosen("sm_110", ["12.9"])
    with pytest.raises(kgen.ToolchainError, match="NVRTC 12.1 .* needs 12.4 or later"):
        chosen("sm_90", ["12.1"])


@pytest.mark.parametrize(
    "refusal",
    ['has("--hiprtc-no-builtin-header")', '!has("-nogpuinc")'],
    ids=["before 6.3", "without clang's headers"],
)
def test_other_versions_of_hiprtc(hiprtc, run_python, tmp_path, refusal):
    """The installed one, behind a library that refuses what another version would."""
    folders = kgen._core.library_folders()
    real = Path(next(path for it in folders for path in glob.glob(f"{it}/libhiprtc.so.[6-9]")))
    source = f"""#include <algorithm>
        #include <cstring>
        #include <dlfcn.h>
        #include <string_view>
        static void *real = dlopen("{real}", RTLD_NOW);
        static const char Log[] = "error: unsupported option '--hiprtc-no-builtin-header'";
        static bool refused;
        #define REAL(name) reinterpret_cast<long (*)(...)>(dlsym(real, "hiprtc" #name))
        #define PASS(name) long hiprtc##name(long a, long b, long c, long d, long e, long f) \\
          {{ return REAL(name)(a, b, c, d, e, f); }}
        extern "C" {{
        PASS(CreateProgram) PASS(DestroyProgram) PASS(GetCodeSize) PASS(GetCode)
        PASS(GetErrorString)
        int hiprtcCompileProgram(void *program, int count, char **flags) {{
          auto has = [&](std::string_view it) {{ return std::count(flags, flags + count, it); }};
          refused = {refusal};
          return refused ? 6 : REAL(CompileProgram)(program, count, flags);
        }}
        int hiprtcGetProgramLogSize(void *, size_t *size) {{ *size = sizeof Log; return !refused; }}
        int hiprtcGetProgramLog(void *, char *to) {{ std::strcpy(to, Log); return 0; }} }}"""
    build_library(tmp_path / "libhiprtc.so.6", source)
    comgr = min(real.parent.glob("libamd_comgr.so*"))
    build_library(tmp_path / comgr.name, FAKE_COMGR)
    script = f"""
import ctypes, kgen
ctypes.CDLL("{comgr}")
kgen._core.set_library_folders(["{tmp_path}"])
op = kgen.jit({SOURCE!r}).with_options(target="gfx942")
(kernel,) = op.compile(kgen.spec((8, 64), "f32")).kernels
print(kernel.registers > 0, repr(kernel._log))
"""
    assert run_python(script) == "True ''\n"


def test_the_binaries_load_on_glibc_2_34(kgen_opt_path):
    if tuple(map(int, platform.libc_ver()[1].split("."))) > (2, 36):
        pytest.skip("only a build on Debian 12 or an older system promises this")
    for path in (kgen._core.__file__, kgen_opt_path):
        table = subprocess.check_output(["objdump", "-T", path], text=True)
        for name, most in {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13)}.items():
            versions = re.findall(rf"\b{name}_([0-9.]+)", table)
            assert max(tuple(map(int, it.split("."))) for it in versions) <= most
