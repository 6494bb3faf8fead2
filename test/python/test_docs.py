"""The manual: its examples run, its links resolve, and its references miss nothing.

A page's blocks run in order, in a folder that has links to the checkout's folders.

    python, sh   are run, and must succeed
    output       is what the block before it printed, where ... stands for anything
    kg, yaml     are saved under the name in their first line; the page must compile each op
    cpp          is compiled
    signatures   is compared with kgen.ops

A comment on the line before a block may say `needs: gpu`, or another of NEEDS. Such blocks run
apart from the others, and see the page's files. Any other block must say `not run: REASON`.
"""

import argparse
import contextlib
import doctest
import inspect
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pages
import pytest

import kgen
from kgen import _cli

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
FIXTURES, MODULES = ["gpu", "nvrtc", "hiprtc", "torch"], ["jax", "cupy"]
NEEDS = FIXTURES + MODULES
FILES = ["kg", "yaml"]
LABELS = ["python", "sh", "output", "cpp", "signatures", *FILES]


class Reader:
    """Follows a page. Each label is a method, which returns what the block printed."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._names, self._printed, self.ops = monkeypatch, {}, "", set()

    def follow(self, block):
        self._printed = getattr(self, block.label)(block.text) or ""

    def python(self, text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(text, self._names)
        return printed.getvalue()

    def sh(self, text):
        command = ["bash", "-euo", "pipefail", "-c", text]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout
        for name, value in re.findall(r"(?m)^export (\w+)=(\S+)", text):
            self._monkeypatch.setenv(name, value)
            kgen._core.reset()
        return done.stdout

    def output(self, text):
        same = doctest.OutputChecker().check_output(text, self._printed, doctest.ELLIPSIS)
        assert same, f"the example printed:\n{self._printed}"

    def _save(self, text):
        named = re.match(r"# (\w+\.\w+)\n", text)
        assert named, "the first line must be a comment that names the file"
        Path(named[1]).write_text(text)
        return named[1]

    def yaml(self, text):
        self._save(text)

    def kg(self, text):
        self.ops |= set(vars(kgen.load(self._save(text))))

    def cpp(self, text):
        Path("example.cpp").write_text(text)
        self.sh(f"c++ -std=c++17 -fsyntax-only -I{shlex.quote(str(ROOT / 'include'))} example.cpp")

    def signatures(self, text):
        for name, parameters in re.findall(r"(\w+)\((.*?)\)", text, re.DOTALL):
            shown = inspect.signature(eval(f"(lambda {parameters}: None)")).parameters.values()
            real = inspect.signature(getattr(kgen.ops, name).__wrapped__).parameters.values()
            assert list(shown) == [it.replace(annotation=it.empty) for it in real]


def sessions():
    """The blocks that run together, for each page and need."""
    for name, page in PAGES.items():
        by_need, note = {}, ""
        for block in pages.blocks(page):
            note = note if block.label == "output" else block.note
            if not note.startswith("not run"):
                by_need.setdefault(note.removeprefix("needs: "), []).append(block)
        files = [block for block in by_need.get("", []) if block.label in FILES]
        for need, blocks in by_need.items():
            marks = [pytest.mark.gpu] if need in ("gpu", "cupy") else []
            blocks = files + blocks if need else blocks
            yield pytest.param(name, need, blocks, id=f"{name} {need}".strip(), marks=marks)


@pytest.fixture
def reader(tmp_path, monkeypatch, python_environment, kgen_opt_path):
    programs, folder = tmp_path / "bin", tmp_path / "work"
    programs.mkdir()
    folder.mkdir()
    for name, arguments in {"python": "", "kgen": "-m kgen"}.items():
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    (programs / "kgen-opt").symlink_to(kgen_opt_path)
    for name in ("benchmarks", "examples", "python", "test"):
        (folder / name).symlink_to(ROOT / name)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", python_environment()["PYTHONPATH"])
    monkeypatch.delenv("KGEN_TARGET")
    kgen._core.reset()
    return Reader(monkeypatch)


@pytest.mark.filterwarnings("ignore:kgen. arrays in host memory")
@pytest.mark.parametrize(("name", "need", "blocks"), list(sessions()))
def test_examples_run(name, need, blocks, reader, request, cache_folder):
    if need in MODULES:
        pytest.importorskip(need, reason=f"{need} is not installed")
    if need in [*FIXTURES, "cupy"]:
        request.getfixturevalue("gpu" if need == "cupy" else need)
    for block in blocks:
        try:
            reader.follow(block)
        except Exception as error:
            raise AssertionError(f"{name}:{block.line}: {error}") from error
    if not need:
        compiled = {path.name.partition("-")[0] for path in cache_folder.glob("*/*.plan")}
        assert reader.ops <= compiled, "the page shows an op that it never compiles"


@pytest.mark.parametrize("name", PAGES)
def test_every_block_runs_or_says_why_not(name):
    stray = re.search(r"```|~~~|<pre|\n\n(    |\t)\s*\S", pages.prose(PAGES[name]))
    assert not stray, f"{name} has code outside a fenced block"
    for block in pages.blocks(PAGES[name]):
        runs = block.label in LABELS and block.note in ["", *(f"needs: {it}" for it in NEEDS)]
        excused = block.label and re.fullmatch(r"not run: \S.*", block.note)
        assert runs or excused, f"{name}:{block.line}: see the head of {Path(__file__).name}"

        # What cannot run here must at least be well formed.
        if block.label == "python":
            compile(block.text, name, "exec")
        for line in re.findall(r"(?m)^kgen ([^|>\n]*)", block.text) if block.label == "sh" else ():
            _cli._parser().parse_args(shlex.split(line, comments=True))


@pytest.mark.parametrize("name", [*PAGES, "benchmarks/README.md"])
def test_links_resolve(name):
    source = ROOT / name
    for link in pages.links(source.read_text()):
        if not link.startswith("https://"):
            file, _, anchor = link.partition("#")
            target = source.parent / file if file else source
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(target.read_text()), link


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(pages.links(PAGES["README.md"])) == {"README.md"}


def missing(names, *files):
    text = "".join(PAGES[f"docs/{file}.md"] for file in files)
    return [it for it in names if not re.search(rf"(?<![\w-]){re.escape(it)}(?![\w-])", text)]


def test_every_python_name_is_described():
    op = kgen.jit("op copy(x: f32[N]) -> (y: f32[N]) { y[n] = x[n] }")
    plan = op.with_options(target="emu:sm_90").compile(kgen.spec((1,), "f32"))
    names = [f"kgen.{name}" for name in kgen.__all__]
    for prefix, owner in {"op": op, "op.vjp": op.vjp, "plan": plan}.items():
        names += [f"{prefix}.{name}" for name in dir(owner) if not name.startswith("_")]
    names += [f"kernel.{name}" for name in dir(plan.kernels[0]) if not name.startswith("_")]
    assert not missing([*names, *kgen._options._KINDS], "python", "gradients")

    shown = [it.text for it in pages.blocks(PAGES["docs/library.md"]) if it.label == "signatures"]
    assert sorted(re.findall(r"(\w+)\(", "".join(shown))) == sorted(kgen.ops.__all__)


def test_every_flag_is_described():
    def flags(parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for each in action.choices.values():
                    yield from flags(each)
            yield from action.option_strings[:1]

    assert not missing(set(flags(_cli._parser())) - {"-h"}, "commands", "tuning", "cache")


def test_the_ir_pages_are_up_to_date():
    script = runpy.run_path(str(ROOT / "tools/ir_pages.py"))
    if not shutil.which(script["LLVM_CONFIG"]):
        pytest.skip("LLVM's tools are not installed")
    kept = {path: path.read_text() for path in ROOT.glob("docs/ir/*")}
    assert kept == script["pages"](), "run tools/ir_pages.py"
