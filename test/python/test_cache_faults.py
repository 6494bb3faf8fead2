"""File systems and processes that fail under the cache, and what else its keys must hold."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_cache import COMPILE, SOURCE, counts, kernel

import kgen

pytestmark = pytest.mark.usefixtures("nvrtc")

REPORT = f"""
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec({COMPILE!r})
assert plan.kernels[0].binary
print(kgen.cache.stats().compiles, *[it.message for it in caught], sep="\\n")
"""


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("mock") / "file_faults.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", "-w", source, "-o", library], check=True)
    return lambda fault: {"LD_PRELOAD": str(library), "FAULT": fault}


def test_a_network_that_hides_entries_and_refuses_removals_and_locks(run_python, faults):
    kernel()
    assert run_python(REPORT, KGEN_CACHE_SIZE="1", **faults("stale")) == "1\n"


def test_a_full_disk_warns_once(run_python, faults):
    compiles, warning = run_python(REPORT, **faults("full")).splitlines()
    assert compiles == "1"
    assert "No space left on device; kernels are kept in memory only" in warning


def test_a_read_only_cache_still_hits(run_python, faults):
    assert "Read-only file system" in run_python(REPORT, **faults("read-only"))
    kernel()
    assert run_python(REPORT, **faults("read-only")) == "0\n"


def test_a_home_that_cannot_hold_a_cache(run_python):
    printed = run_python(REPORT, KGEN_CACHE_DIR="", XDG_CACHE_HOME="", HOME=os.devnull)
    assert printed.count("kernels are kept in memory only") == 1


def test_a_process_stopped_in_mid_write_holds_up_no_other(python_environment, faults, cache_folder):
    environment = python_environment(**faults("stop"))
    with subprocess.Popen([sys.executable, "-c", COMPILE], env=environment) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            assert kernel().binary
        finally:
            process.kill()
    assert kernel(SOURCE.replace("* 2", "* 3")).binary
    (left,) = cache_folder.rglob("*.partial")
    os.utime(left, (0, 0))
    kgen._core.trim_cache(1 << 30)
    assert not left.exists()


def test_a_flag_misses():
    op = kgen.load(f"{kgen._op.LIBRARY}/matmul.kg").gemm.with_options(
        target="sm_80", config="BM16_BN16"
    )
    square = kgen.spec((16, 16), "f32")
    plans = [op.with_options(tf32=flag).compile(square, square) for flag in (False, True)]
    assert plans[0].kernels[0].key != plans[1].kernels[0].key


def test_another_compiler_misses(run_python, tmp_path):
    kernel()
    (tmp_path / "libnvrtc.so.13").write_text("another build")
    script = f"""
import kgen, pytest
kgen._core.set_library_folders([{str(tmp_path)!r}])
with pytest.raises(kgen.ToolchainError, match="libnvrtc.so.13"):
    exec({COMPILE!r})
"""
    run_python(script)


def test_a_damaged_plan_is_rebuilt_around_its_kernel(cache_folder):
    kernel()
    (plan,) = cache_folder.rglob("*.plan")
    plan.write_bytes(plan.read_bytes()[:-9])
    kgen._core.reset()
    with pytest.warns(RuntimeWarning, match=r"\.plan is damaged, and will be rebuilt"):
        kernel()
    assert counts() == (0, 1, 0)


def test_the_cap_evicts_the_least_recently_used(cache_folder, monkeypatch):
    sources = [SOURCE.replace("* 2", f"* {factor}") for factor in (3, 4, 5)]
    keys = [kernel(source).key for source in sources[:2]]
    files = sorted(cache_folder.glob("v1/*"), key=lambda path: path.stat().st_mtime)
    for age, path in enumerate(files):
        os.utime(path, (age, age))
    monkeypatch.setenv("KGEN_CACHE_SIZE", str(sum(it.stat().st_size for it in files) + 100))
    kgen._core.reset()
    kernel(sources[0])
    newest = kernel(sources[2]).key
    assert {path.stem for path in cache_folder.rglob("*.kernel")} == {keys[0], newest}


def test_a_cap_that_is_no_size(monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_SIZE", "lots")
    with pytest.warns(RuntimeWarning, match="KGEN_CACHE_SIZE is 'lots', not a size such as 500M"):
        kernel()
