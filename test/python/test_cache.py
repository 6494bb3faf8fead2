"""The kernel cache: what its keys hold, and that no fault in it fails a call."""

import os
import re
import stat
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kgen

SOURCE = "op scale(x: f32[M, N]) -> (y: f32[M, N]) dynamic(M) { y[m, n] = x[m, n] * 2 }"
COMPILE = f"""
import kgen
plan = kgen.jit({SOURCE!r}).with_options(target="sm_90").compile(kgen.spec((8, 64), "f32"))
"""

pytestmark = pytest.mark.usefixtures("nvrtc")


def kernel(source=SOURCE, shape=(8, 64), target="sm_90"):
    (only,) = kgen.jit(source).with_options(target=target).compile(kgen.spec(shape, "f32")).kernels
    return only


def counts():
    stats = kgen.cache.stats()
    return stats.compiles, stats.disk_hits, stats.memory_hits


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".plan")


def test_memory_then_disk(cache_folder):
    first = kernel()
    kernel()
    assert counts() == (1, 0, 1)
    kgen._core.reset()
    again = kernel()
    assert counts() == (0, 1, 0)
    for field in "key source binary registers shared_bytes spill_bytes _log".split():  # noqa: SIM905
        assert getattr(again, field) == getattr(first, field)
    assert entries(cache_folder) == [cache_folder / "v1" / f"{first.key}.kernel"]
    assert re.fullmatch(r"scale[\w.-]*-[0-9a-f]{32}", first.key)
    assert stat.S_IMODE(cache_folder.stat().st_mode) == 0o700


def test_a_second_process_does_not_load_the_compiler(run_python):
    script = COMPILE + "print(kgen.cache.stats(), 'nvrtc' in open('/proc/self/maps').read())"
    assert run_python(script) == "CacheStats(compiles=1, disk_hits=0, memory_hits=0) True\n"
    assert run_python(script) == "CacheStats(compiles=0, disk_hits=1, memory_hits=0) False\n"


def test_emulator_kernels_are_cached_too():
    x = np.ones((8, 64), np.float32)
    op = kgen.jit(SOURCE)
    op(x), op(x)
    assert counts() == (1, 0, 1)
    kgen._core.reset()
    assert (op(x) == 2).all()
    assert counts() == (0, 1, 0)


def test_the_key_holds_all_that_shapes_the_binary():
    calling = "fn f(v) = v * {}\n" + SOURCE.replace("x[m, n] * 2", "f(x[m, n])")
    kernels = [kernel(), kernel(SOURCE.replace("* 2", "* 3")), kernel(target="sm_80")]
    kernels += [kernel(calling.replace("{}", factor)) for factor in "23"]
    kernels += [kernel(target="emu:sm_90")]
    assert len({each.key for each in kernels}) == len(kernels)


def test_an_edit_under_the_same_name_and_shapes_gives_the_new_result():
    x, text = np.ones((8, 64), np.float32), SOURCE.replace("x[m, n] * 2", "f(x[m, n]) + {}")
    for literal, factor in [(1, 10), (2, 10), (2, 20)]:
        op = kgen.jit(f"fn f(v) = v * {factor}\n" + text.replace("{}", str(literal)))
        kgen._core.reset()
        assert (op(x) == factor + literal).all() and counts() == (1, 0, 0)


def test_the_key_holds_no_dynamic_size_or_path(tmp_path):
    (tmp_path / "a.kg").write_text(SOURCE)
    op = kgen.load(tmp_path / "a.kg").scale.with_options(target="sm_90")
    assert op.compile(kgen.spec((4104, 64), "f32")).kernels[0].key == kernel(shape=(4096, 64)).key


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    ],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_entry_is_rebuilt(cache_folder, damage):
    binary = kernel().binary
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    kgen._core.reset()
    with pytest.warns(RuntimeWarning, match="is damaged, and will be rebuilt") as caught:
        assert kernel().binary == binary
    assert (len(caught), counts()) == (1, (1, 0, 0))
    kgen._core.reset()
    kernel()
    assert counts() == (0, 1, 0)


def test_an_unwritable_cache_warns_once(cache_folder):
    cache_folder.write_text("a file in the folder's place")
    with pytest.warns(
        RuntimeWarning, match="cannot write to the cache .* in memory only"
    ) as caught:
        kernel(), kernel(target="sm_80"), kernel()
    assert (len(caught), counts()) == (1, (2, 0, 1))


def test_a_failed_rename_leaves_nothing_behind(cache_folder):
    kernel()
    (entry,) = entries(cache_folder)
    entry.unlink()
    entry.mkdir()
    kgen._core.reset()
    with pytest.warns(RuntimeWarning, match="cannot write to the cache"):
        assert kernel().binary
    assert entries(cache_folder) == []


def test_a_folder_open_to_everyone_is_not_used(cache_folder):
    kernel()
    (cache_folder / "v1").chmod(0o777)
    kgen._core.reset()
    with pytest.warns(RuntimeWarning, match="is not used, because any user may write to it"):
        kernel()
    assert counts() == (1, 0, 0)


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("KGEN_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for setting, folder in [(tmp_path / "xdg", "xdg/kgen"), ("relative", "home/.cache/kgen")]:
        monkeypatch.setenv("XDG_CACHE_HOME", str(setting))
        kgen._core.reset()
        kernel()
        assert len(entries(tmp_path / folder)) == 1


def test_processes_that_start_together_leave_one_entry(cache_folder, python_environment):
    command = [sys.executable, "-W", "error", "-c", "import kgen; input()" + COMPILE]
    options = {"stdin": subprocess.PIPE, "env": python_environment()}
    processes = [subprocess.Popen(command, **options) for _ in range(8)]
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 8
    kernel()
    assert (len(entries(cache_folder)), counts()) == (1, (0, 1, 0))


def test_threads_compile_a_kernel_once():
    op = kgen.jit(SOURCE)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda i: op(np.full((8, 64), i, np.float32)), range(6)))
    assert [np.unique(result).tolist() for result in results] == [[2 * i] for i in range(6)]
    assert counts() == (1, 0, 5)


def test_many_specialisations_warn_once():
    op = kgen.jit(SOURCE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(3, 21):
            op(np.ones((size, 2 * size), np.float32)[:, :size])
    assert [str(warning.message) for warning in caught] == [
        "kgen: scale has been compiled for 16 values of N; "
        "list N in its dynamic(...) clause to share kernels"
    ]
