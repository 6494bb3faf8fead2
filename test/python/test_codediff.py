"""benchmarks/codediff.py, and the reading of machine code that it rests on."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from amd_code import compile_gemm
from builds import package_folder
from conftest import ROOT, lacking
from machine_code import NVDISASM, disassemble, main_loop, mnemonics

import kgen


@pytest.fixture
def nvdisasm(nvrtc):
    if not NVDISASM:
        lacking("nvdisasm is not installed")


@pytest.mark.parametrize(
    ("target", "dtype", "product"),
    [("sm_80", "f16", "HMMA"), ("sm_90", "f16", "HGMMA"), ("sm_80", "f32", "FFMA")],
)
def test_the_main_loop_of_a_gemm_has_its_mmas_and_no_stores(nvdisasm, target, dtype, product):
    loop = main_loop(disassemble(compile_gemm(target, dtype).kernels[0].binary))
    assert mnemonics(loop, product) and not mnemonics(loop, "STG|UTMASTG|EXIT")
    assert mnemonics(loop[-1:], "BRA")


def test_a_jump_back_from_a_slow_path_is_no_loop():
    lines = ["@P0 BRA +48", "FADD R0, R0, R1", "EXIT", "MOV R1, RZ", "BRA -48"]
    assert main_loop({16 * at: line for at, line in enumerate(lines)}) == []


def test_only_the_cases_that_changed_are_listed(nvdisasm, torch, tmp_path):
    built = Path(kgen.__file__).parents[1]
    shutil.copytree(built / "kgen", tmp_path / "kgen")
    rows = tmp_path / "kgen/library/rows.kg"
    rows.write_text(rows.read_text().replace("exp(", "sqrt("))
    command = [sys.executable, ROOT / "benchmarks/codediff.py", built, tmp_path, "--full"]
    flags = ["--suites", "rows", "--match", "x1024 ", "--cache", tmp_path]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    first, *diffs, summary = done.stdout.splitlines()
    assert first.startswith("rows softmax 131072x1024 f16: ") and "; machine code " in first
    assert any(line.startswith("+") and "sqrt" in line for line in diffs)
    assert any(line.startswith("-") and "MUFU.EX2" in line for line in diffs)
    assert summary.startswith("1 of 3 cases differ: ")


def test_a_commit_is_built_once_from_its_own_sources(tmp_path, capsys):
    project = tmp_path / "CMakeLists.txt"
    project.write_text("""cmake_minimum_required(VERSION 3.25)
        project(kgen NONE)
        add_custom_target(KgenPython mkdir -p python/kgen COMMAND touch python/kgen/committed)""")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], cwd=tmp_path, capture_output=True, check=True)
    project.write_text("edited since")
    for _ in range(2):
        assert (package_folder(tmp_path, "HEAD") / "kgen/committed").exists()
    assert capsys.readouterr().err.count("building") == 1
    with pytest.raises(RuntimeError, match="'nowhere' is neither a commit nor a folder"):
        package_folder(tmp_path, "nowhere")
