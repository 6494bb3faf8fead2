"""kgen in a process that exits, forks, limits its memory, handles signals or has odd folders."""

import os
import shutil
import textwrap

import numpy as np
import pytest

import kgen

PREAMBLE = """
import itertools, os, resource, signal, sys, threading, time, warnings
import numpy as np, pytest, kgen
warnings.simplefilter("ignore", DeprecationWarning)  # of fork() beside threads
x = np.ones((4, 64), np.float32)
numbers = itertools.count()

def fresh(target="emu:sm_90"):
    "An op that no cache has."
    total = f"sum(n: x[m, n]) + {os.getpid()}.{next(numbers)}1 * 0"
    source = f"op f(x: T[M, N]) -> (y: T[M]) {{ y[m] = {total} }}"
    return kgen.jit(source).with_options(target=target)

op = fresh()

def keep_doing(work, threads=2):
    "Returns when the work has been done once, and goes on with it."
    going = threading.Event()
    def repeat():
        while True:
            work()
            going.set()
    for _ in range(threads):
        threading.Thread(target=repeat, daemon=True).start()
    assert going.wait(200)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        try:
            work()
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

def check(op):
    assert (op(x) == 64).all()

def replaying():
    with kgen.record() as step:
        op(x)
    return step

def held(field):
    "Bytes, by /proc's name for them."
    return next(int(it.split()[1]) << 10 for it in open("/proc/self/status") if field in it)
"""

WORK = {
    "call": "lambda: op(x)",
    "compile": "lambda: fresh()(x)",
    "reference": "lambda: op.reference(x)",
    "vjp": "lambda: op.vjp(x, x[:, 0])",
    "replay": "replaying()",
    "nvrtc": "lambda: fresh('sm_90').compile(x)",
    "hiprtc": "lambda: fresh('gfx942').compile(x)",
}


@pytest.fixture
def run(run_python):
    return lambda script, **more: run_python(PREAMBLE + textwrap.dedent(script), **more)


@pytest.fixture(params=WORK)
def work(request):
    if request.param.endswith("rtc"):
        request.getfixturevalue(request.param)
    return WORK[request.param]


@pytest.fixture
def stuck_compiler(tmp_path):
    """Variables for a compiler whose first run lasts as long as the file $STUCK, which it makes."""
    script = tmp_path / "stuck-c++"
    script.write_text(
        '#!/bin/sh\nmkdir "$STUCK.once" && touch "$STUCK" &&\n'
        '  while [ -e "$STUCK" ]; do sleep 0.05; done\nexec c++ "$@"\n'
    )
    script.chmod(0o755)
    stuck = tmp_path / "stuck"
    yield {"KGEN_HOST_CXX": str(script), "STUCK": str(stuck), "TMPDIR": str(tmp_path)}
    stuck.unlink(missing_ok=True)


def test_exit_beside_daemon_threads(run, work):
    for _ in range(3):
        assert run(f"keep_doing({work}); print('done')") == "done\n"


def test_exit_while_a_call_is_back_in_python(run):
    script = """
        inside = threading.Event()
        class Slow:
            def __dlpack_device__(self):
                return 1, 0
            def __dlpack__(self, **_):
                inside.set()
                while True:
                    time.sleep(0.001)
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # The thread wakes while the interpreter is ending.
        threading.Thread(target=lambda: op(Slow()), daemon=True).start()
        print(inside.wait(200))
        sys.modules["lingering"] = Lingering()
        """
    assert run(script) == "True\n"


def test_exit_waits_for_no_long_work(run, stuck_compiler):
    script = """
        cube = kgen.jit("op f(x: T[N]) -> (y: T[N]) { y[i] = sum(j, k: sin(x[i] * x[j] + x[k])) }")
        long = np.ones(20000, np.float32)
        for work in (lambda: cube.reference(long), lambda: op(x), lambda: op.tune(x)):
            threading.Thread(target=work, daemon=True).start()
        while not os.path.exists(os.environ["STUCK"]):
            time.sleep(0.01)
        print(threading.active_count() > 3)
        """
    # Its own standard error, since a tuner's worker would hold the test's pipe open.
    script = "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)" + textwrap.dedent(script)
    assert run(script, **stuck_compiler) == "True\n"


def test_a_child_forked_beside_threads_does_the_same_work(run, work):
    script = f"""
        work = {work}
        keep_doing(work)
        for _ in range(4):
            in_child(lambda: (work(), check(op)))
        in_child(lambda: check(fresh()))
        print("done")
        """
    assert run(script) == "done\n"


def test_a_child_compiles_the_kernel_that_its_parent_is_compiling(run, stuck_compiler):
    script = """
        threads = [threading.Thread(target=check, args=[op]) for _ in range(2)]
        for thread in threads:
            thread.start()
        while not os.path.exists(os.environ["STUCK"]):
            time.sleep(0.01)
        in_child(lambda: check(op))
        os.remove(os.environ["STUCK"])
        for thread in threads:
            thread.join()
        print(kgen.cache.stats().compiles)
        """
    assert run(script, **stuck_compiler) == "1\n"


def test_a_fork_while_a_first_call_imports(run):
    script = """
        importing = threading.Event()
        def pause(event, arguments):
            if event == "exec" and "_adapters" in str(arguments[0]) and not importing.is_set():
                importing.set()
                time.sleep(0.3)
        sys.addaudithook(pause)
        threading.Thread(target=op, args=[x]).start()
        assert importing.wait(200)
        in_child(lambda: check(op))
        print("done")
        """
    assert run(script) == "done\n"


def test_a_child_tunes_while_its_parent_does(run, stuck_compiler):
    script = """
        thread = threading.Thread(target=lambda: op.tune(x, budget=0.01))
        thread.start()
        while not os.path.exists(os.environ["STUCK"]):
            time.sleep(0.01)
        in_child(lambda: fresh().tune(x, budget=0.01))
        os.remove(os.environ["STUCK"])
        print("done")
        """
    assert run(script, **stuck_compiler) == "done\n"


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_DATA", "VmData"), ("RLIMIT_AS", "VmSize")])
def test_a_cluster_under_a_memory_limit(run, limit, field):
    script = f"""
        rows = np.ones((3, 70000), np.float32)
        softmax = kgen.ops._file("rows").softmax
        assert "CL8" in softmax.compile(rows).config
        check(op)
        before = held("{field}")
        def allow(more):
            resource.setrlimit(resource.{limit}, (before + more, resource.RLIM_INFINITY))

        allow(700 << 20)
        np.testing.assert_allclose(softmax(rows), 1 / 70000, rtol=1e-5)
        allow(64 << 20)
        with pytest.raises(kgen.ToolchainError, match="the emulator is out of memory.*ulimit"):
            softmax(rows)
        check(op)
        print(held("{field}") - before)
        """
    assert int(run(script)) < 50 << 20


@pytest.mark.parametrize("compiler", ["g++", "clang++-22"])
@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "reap"])
def test_a_program_that_takes_sigchld(run, handler, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    script = f"""
        def reap(*_):
            try:
                while True:
                    os.wait()
            except ChildProcessError:
                time.sleep(0.001)
        signal.signal(signal.SIGCHLD, {handler})
        keep_doing(reap)
        check(op)
        os.environ["KGEN_HOST_CXX"] = "false"
        with pytest.raises(kgen.ToolchainError, match="false failed to compile"):
            fresh()(x)
        print("done")
        """
    assert run(script, KGEN_HOST_CXX=compiler) == "done\n"


@pytest.mark.parametrize("compiler", ["g++", "clang++-22", "nvrtc", "hiprtc"])
def test_odd_characters_in_folders(run, tmp_path, request, compiler):
    folder = tmp_path / "-a%20b %s 'c' \"d\" $e `f` [g]* \\ é\udcff"
    folder.mkdir()
    variables = {"TMPDIR": str(folder), "KGEN_CACHE_DIR": str(folder / "cache")}
    if compiler.endswith("rtc"):
        request.getfixturevalue(compiler)
    elif shutil.which(compiler):
        variables["KGEN_HOST_CXX"] = compiler
    else:
        pytest.skip(f"{compiler} is not installed")
    target = {"nvrtc": "sm_90", "hiprtc": "gfx942"}.get(compiler, "emu:sm_90")
    script = f"""
        op = fresh("{target}")
        op.compile(x)
        kgen._core.reset()
        op.compile(x)
        print(kgen.cache.stats().disk_hits)
        """
    assert run(script, **variables) == "1\n"
    assert os.listdir(folder) == ["cache"]


@pytest.mark.parametrize(
    ("variable", "cache"), [("KGEN_CACHE_DIR", "c"), ("XDG_CACHE_HOME", "c/kgen")]
)
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, capsys, variable, cache):
    from kgen._cli import main

    home = tmp_path / "home"
    (home / "tmp").mkdir(parents=True)
    (home / "c++").symlink_to(shutil.which("c++"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KGEN_CACHE_DIR")
    for name, value in {
        "HOME": str(home),
        variable: "~/c",
        "TMPDIR": "~/tmp",
        "KGEN_HOST_CXX": "~/c++",
    }.items():
        monkeypatch.setenv(name, value)
    assert kgen.jit("op f(x: T[N]) -> (y: T[N]) { y[n] = x[n] }")(np.ones(1, np.float32)) == 1
    assert len(list((home / cache).rglob("*.kernel"))) == 1
    assert main(["cache", "list"]) == 0 and "kernels: 1" in capsys.readouterr().out
    assert os.listdir(tmp_path) == ["home"]


def test_a_tilde_in_a_toolkits_folder(run):
    script = "print('/home/some/cuda/lib64' in kgen._core.library_folders())"
    assert run(script, HOME="/home/some", CUDA_HOME="~/cuda") == "True\n"
