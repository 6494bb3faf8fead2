"""kgen run, kgen compile and the demo. test_drivers.py has kgen bench."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from kgen._accuracy import relative_error
from kgen._cli import main

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
PROGRAM = """
op apply(x: T[N, *S], act: fn = identity) -> (y: T[N, *S]) { y[n, s] = act(x[n, s]) }
op overflow(x: f32[N]) -> (y: f32[N]) { y[n] = x[n] + 1e9 - 1e9 }
op scale(x: T[M, N], s: f32 = 2) -> (y: T[M, N]) dynamic(M) { y[m, n] = x[m, n] * s }
"""


@pytest.fixture
def kgen_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.kg").write_text(PROGRAM)
    (tmp_path / "bad.kg").write_text("op $")

    def command(line):
        status = main(line.split())
        return status, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize("name", ["f16", "fp16", "float16", "half"])
def test_run_checks_random_input(kgen_command, name):
    status, printed = kgen_command(f"run ops.kg --size M=3,N=8 --type T={name} --check")
    assert status == 0
    assert printed.splitlines() == [
        "ran scale on the emulator (emu:sm_90)",
        "kernels: 1 compiled, 0 from the cache",
        "y: float16[3, 8], relative error 0: ok",
    ]


def test_run_takes_several_axes_and_a_function(kgen_command):
    line = "run ops.kg --op apply --size N=2 --size S=3x4 --type T=bf16 --input act=relu"
    assert kgen_command(f"{line} --output y=y.npy")[0] == 0
    y = np.load("y.npy")
    assert (y.shape, y.dtype, y.min()) == ((2, 3, 4), np.float32, 0) and y.max() > 0


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f4", "F"), (">f8", "C")])
def test_run_reads_any_npy(kgen_command, dtype, order):
    x = np.arange(12).reshape(3, 4).astype(dtype, order=order)
    np.save("x.npy", x)
    assert kgen_command("run ops.kg --input x=x.npy --input s=0.5 --output y=y.npy --check")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), x / 2)


def test_a_mismatch_fails_the_check(kgen_command):
    status, printed = kgen_command("run ops.kg --op overflow --size N=8 --check")
    assert status == 1 and "FAILED, the bound is 1e-05" in printed
    assert relative_error(np.array([np.nan, 1]), np.array([np.nan, 1])) == 0
    assert relative_error(np.array([np.nan, 1]), np.array([2, 1])) == np.inf


def test_compile_prints_the_plan(kgen_command, nvrtc):
    line = "compile ops.kg --size M=3,N=8 --type T=f32 --target sm_80"
    status, printed = kgen_command(line)
    assert status == 0 and printed.startswith("scale for sm_80: ") and "0 spill bytes" in printed
    assert "kgen_kernel" in kgen_command(f"{line} --emit source")[1]
    assert "func" in kgen_command(f"{line} --emit ir")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run none.kg", "kgen: none.kg: No such file or directory"),
        ("run bad.kg", "bad.kg:1:4: "),
        ("run ops.kg --op x", "there is no op 'x'; the program defines apply, overflow, scale"),
        ("run ops.kg --size M", "--size takes NAME=VALUE, not 'M'"),
        ("run ops.kg --size M=-1", "--size: M must be a whole number, or several joined by x"),
        ("run ops.kg --type T=f61", "unknown element type 'f61'"),
        ("run ops.kg --input z=1", "--input: scale has no 'z'; it has x, s"),
        ("run ops.kg --input s=two", "--input: s must be a number, not 'two'"),
        ("run ops.kg --input x=ops.kg", "ops.kg is not a .npy file of numbers"),
        ("run ops.kg --size M=1,N=1 --output z=z", "--output: scale writes no 'z'; it writes y"),
        ("run ops.kg --target sm_1", "unknown target 'sm_1'"),
        ("bench ops.kg --size M=1,N=1 --target emu:sm_90", "bench needs a GPU"),
    ],
)
def test_mistakes_are_named(kgen_command, line, message):
    status, printed = kgen_command(line)
    assert status == 1 and message in printed


def test_the_demo_passes_and_then_hits_the_cache(run_python):
    script = f"import runpy; runpy.run_path({str(DEMO)!r}, run_name='__main__')"
    first, second = run_python(script), run_python(script)
    assert first.count("  ok\n") == second.count("  ok\n") == 3
    assert ", 0 read from the cache" in first and " 0 kernels compiled" in second


@pytest.mark.parametrize(
    "command", ["run ops.kg", "compile ops.kg", "bench ops.kg", "tune", "doctor"]
)
def test_a_second_target_is_refused(kgen_command, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        kgen_command(f"{command} --target emu:sm_90 --target=emu:sm_80")
    assert "--target is given as emu:sm_90 and emu:sm_80" in capsys.readouterr().err


def test_a_repeated_value_is_not_dropped_in_silence(kgen_command):
    line = "compile ops.kg --target emu:sm_90 --target emu:sm_90 --size M=1,N=2"
    status, printed = kgen_command(f"{line} --op apply --op scale --size N=4")
    assert status == 0 and "scale for emu:sm_90" in printed
    assert "--op is given as apply and scale; only the last counts" in printed
    assert "--size gives N as 2 and 4; only the last counts" in printed


def test_export_takes_several_targets(kgen_command):
    for chip in ("sm_80", "sm_90", "gfx942"):
        assert kgen_command(f"compile ops.kg --size M=1,N=2 --target emu:{chip}")[0] == 0
    printed = kgen_command("cache export b.zip --target emu:sm_80 --target emu:gfx942")[1]
    assert "kernels: 2, plans: 2" in printed


def test_the_self_test_takes_several_ops(kgen_command):
    line = "doctor --self-test --target emu:sm_90 --op rope --op"
    assert "the self-test has no 'other'" in kgen_command(f"{line} other --op rope")[1]
    assert "4 of 4 checks passed" in kgen_command(f"{line} rope_at")[1]


def test_kgen_opt_takes_one_target(kgen_command, kgen_opt_path):
    def run(flags):
        command = [kgen_opt_path, "ops.kg", "--size=M=1,N=2", "--target=sm_80", *flags.split()]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    done = run("--target gfx942")
    assert done.returncode == 1 and "--target is given as sm_80 and gfx942" in done.stderr
    done = run("--target sm_80 --op apply --op scale")
    assert "sm_80" in done.stdout and "--op is repeated" in done.stderr
