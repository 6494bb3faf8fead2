"""Gets a folder with a built `kgen` package in it, for a commit or for the working tree."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Those of tools/dev.
_TOOLS = {"CC": "clang-22", "CXX": "clang++-22", "LDFLAGS": "-fuse-ld=lld-22"}


def _cmake(*arguments: object) -> None:
    command = ["cmake", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | _TOOLS, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")


def _build(folder: Path) -> Path:
    _cmake("--build", folder, "--target", "KgenPython", "-j", len(os.sched_getaffinity(0)))
    return folder / "python"


def _build_commit(root: Path, commit: str, kept: Path) -> None:
    print(f"building {commit[:7]}", file=sys.stderr)
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
        source = Path(scratch)
        archive = subprocess.check_output(["git", "archive", commit], cwd=root)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        settings = (
            "CMAKE_BUILD_TYPE=Release",
            "KGEN_TESTS=OFF",
            f"Python_EXECUTABLE={sys.executable}",
        )
        _cmake("-GNinja", "-S", source, "-B", source / "build", *(f"-D{it}" for it in settings))
        # The built package is mostly links into the sources.
        shutil.copytree(_build(source / "build") / "kgen", source / "kept" / "kgen")
        (source / "kept").rename(kept)


def package_folder(root: Path, side: str | None) -> Path:
    """`side` is such a folder, a commit of the checkout at `root`, or None for its working tree."""
    if side is None:
        if not (root / "build/dev/build.ninja").exists():
            raise RuntimeError("the working tree is not built; `tools/dev build` builds it")
        return _build(root / "build/dev")
    if any(Path(side).glob("kgen/_core.*.so")):
        return Path(side).resolve()
    command = ["git", "rev-parse", "--quiet", "--verify", f"{side}^{{commit}}"]
    commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    if not commit:
        raise RuntimeError(f"'{side}' is neither a commit nor a folder with a built kgen package")
    kept = root / "build/codediff" / f"{commit}-{sys.implementation.cache_tag}"
    if not kept.exists():
        _build_commit(root, commit, kept)
    return kept
