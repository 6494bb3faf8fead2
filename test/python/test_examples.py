"""The examples, each of which checks its own numbers, the C++ library, and `kgen doctor`."""

import pickle
import runpy
import subprocess
from pathlib import Path

import pytest

import kgen
from kgen import _cli
from kgen._cli import doctor

ROOT = Path(__file__).resolve().parents[2]


def run_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


@pytest.fixture
def torch_here(torch, torch_device):
    """The examples take a GPU if there is one."""
    if torch_device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example would use the GPU")


def test_resnet_block(torch_here, capsys):
    assert "losses" in run_example("resnet_block", capsys)


def test_llama_rope(torch_here, capsys):
    pytest.importorskip("transformers", reason="transformers is not installed")
    assert "differ by" in run_example("llama_rope", capsys)


def test_jax_qkv(jax, capsys):
    assert "dweight" in run_example("jax_qkv", capsys)


@pytest.mark.parametrize("where", ["anywhere", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "verdict"), [("kv_cache", "both caches are right"), ("expert_layer", "layer is right")]
)
def test_with_numpy_alone(name, verdict, where, request, capsys):
    if where == "gpu":
        request.getfixturevalue("gpu")
    printed = run_example(name, capsys)
    assert verdict in printed and (where != "gpu" or "emulator" not in printed)


def test_a_cpp_program_uses_the_installed_library(tmp_path):
    build = Path(kgen._core.__file__).parents[2]
    if not (build / "lib/Api/libkgen.so").exists():
        pytest.skip("this kgen is not in a build folder that has the C++ library")
    prefix, folder = tmp_path / "prefix", tmp_path / "example"
    for command in (
        ["cmake", "--install", build / "lib/Api", "--prefix", prefix],
        ["cmake", "-S", ROOT / "examples/cpp", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["cmake", "--build", folder],
        [folder / "normalize"],
    ):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "y of f32 has size 3" in done.stdout


def test_doctor_says_what_to_install(capsys):
    folders = kgen._core.library_folders()
    kgen._core.set_library_folders([])
    try:
        _cli.main(["doctor"])
    finally:
        kgen._core.set_library_folders(folders)
    printed = capsys.readouterr().out
    assert "emulator: works" in printed and "pip install 'kgen-jit[cu1" in printed


def test_the_self_test_covers_the_library():
    assert set(kgen.ops.__all__) - {"matmul"} | {"gemm"} <= {case[1] for case in doctor._CASES}


def test_the_self_test_reports_a_wrong_answer(tmp_path, capsys, monkeypatch):
    report = tmp_path / "report"
    command = ["doctor", "--self-test", "--target", "emu:gfx942", "--report", str(report), "--op"]
    assert _cli.main([*command, "rope"]) == 0
    assert "2 of 2 checks passed" in report.read_text()
    monkeypatch.setattr(doctor, "tolerance", lambda *_: 1e-9)
    assert _cli.main([*command, "rope"]) == 1
    assert "FAILED rope T=f16,U=f32 backward" in report.read_text()
    assert _cli.main([*command, "nothing"]) == 1
    assert "the self-test has no 'nothing'; it has rope, " in capsys.readouterr().err


def test_the_self_test_passes_on_a_gpu(gpu, tmp_path):
    assert _cli.main(["doctor", "--self-test", "--report", str(tmp_path / "report")]) == 0


def test_an_op_and_its_options_are_pickled():
    op = kgen.jit("import rows\nop f(x: T[N]) -> (y: T[N]) { y = softmax(x) }")
    copy = pickle.loads(pickle.dumps(op.with_options(target="emu:gfx942")))
    assert "gfx942" in copy.compile(kgen.spec((4,), "f32")).kernels[0].key
