"""What `tools/dev` does on a system that has no LLVM 22, with stand-ins for its package manager."""

import shutil
import subprocess

import pytest
from conftest import ROOT

APT = {
    "dpkg-query": "exit 1",
    "sudo": 'exec "$@"',
    "apt-get": 'echo "$1" >>"$LOG"',
    "apt-cache": """[ "${2#*-22}" != "$2" ] || echo "  Candidate: 1.0" """,
}


@pytest.mark.parametrize(
    ("programs", "advice", "calls"),
    [(APT, "sudo bash llvm.sh 22", "update\n"), ({}, "libmlir-22-dev", "")],
    ids=["Ubuntu", "no apt"],
)
@pytest.mark.parametrize("command", ["demo", "test"])
def test_it_stops_at_once_and_says_what_to_install(tmp_path, command, programs, advice, calls):
    for name in ("bash", "cat", "dirname"):
        (tmp_path / name).symlink_to(shutil.which(name))
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (log := tmp_path / "log").touch()
    done = subprocess.run(
        [ROOT / "tools/dev", command],
        env={"PATH": str(tmp_path), "LOG": str(log)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and log.read_text() == calls
    assert "kgen needs LLVM and MLIR 22" in done.stderr and advice in done.stderr
