"""Compares the code that two versions of kgen generate for the benchmark cases. Needs no GPU."""

import argparse
import difflib
import hashlib
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import snapshot
from builds import package_folder
from machine_code import Code, disassemble, main_loop, mnemonics
from selection import add_case_flags, list_of
from snapshot import Compiled, Kernel
from suites import SUITES

ROOT = Path(__file__).resolve().parents[1]
MOST_OPCODES = 6
# Its kind, the words for it on the case's line, and its diff for --full.
Change = tuple[str, str, list[str]]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("old", help="a commit, or a folder with a built kgen package in it")
    add("new", nargs="?", help="the same; the default is the working tree")
    add("--suites", type=list_of(SUITES), default=list(SUITES), help=", ".join(SUITES))
    add_case_flags(parser, "both")
    add("--quick", action="store_true", help="every third case")
    add("--target", default="sm_90", help="the default is sm_90")
    add("--config", help="compile every case with this config")
    add("--full", action="store_true", help="print the diffs too")
    add("--cache", type=Path, default=ROOT / "build/codediff", metavar="DIR", help="for kernels")
    return parser.parse_args()


def _code(kernel: Kernel, cache: Path) -> Code:
    path = cache / "code" / hashlib.sha256(kernel.binary).hexdigest()
    if not path.exists():
        text = json.dumps(list(disassemble(kernel.binary).items()))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        Path(file.name).replace(path)
    return dict(json.loads(path.read_text()))


def _diff(old: list[str], new: list[str]) -> list[str]:
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def _loop_changes(old: Counter[str], new: Counter[str]) -> Iterator[Change]:
    names = [name for name in sorted(old | new) if old[name] != new[name]]
    names.sort(key=lambda name: -abs(new[name] - old[name]))
    if names:
        shown = [f"{name} {new[name] - old[name]:+}" for name in names[:MOST_OPCODES]]
        shown += ["..."] * (len(names) > MOST_OPCODES)
        table = [f"{name:40} {old[name]:5} -> {new[name]:5}" for name in names]
        yield "main loop", f"{old.total()} -> {new.total()} ({', '.join(shown)})", table


def _kernel_changes(old: Kernel, new: Kernel, cache: Path, full: bool) -> Iterator[Change]:
    if old.source != new.source:
        lines = _diff(old.source.splitlines(), new.source.splitlines())
        signs = Counter(line[0] for line in lines)
        yield "source", f"+{signs['+']} -{signs['-']}", lines
    if old.binary != new.binary:
        codes = _code(old, cache), _code(new, cache)
        before, after = (list(code.values()) for code in codes)
        if before != after:
            lines = _diff(before, after) if full else []
            yield "machine code", f"{len(before)} -> {len(after)}", lines
            yield from _loop_changes(*(mnemonics(main_loop(code)) for code in codes))
    for field in ("registers", "spill_bytes", "shared_bytes"):
        if (was := getattr(old, field)) != (now := getattr(new, field)):
            yield field.replace("_", " "), f"{was} -> {now}", []


def changes(old: Compiled, new: Compiled, cache: Path, full: bool) -> Iterator[Change]:
    if old.error != new.error:
        yield "error", f"{old.error or 'none'} -> {new.error or 'none'}", []
        return
    if old.config != new.config:
        yield "config", f"{old.config} -> {new.config}", []
    counts = len(old.kernels), len(new.kernels)
    if counts[0] != counts[1]:
        yield "kernels", f"{counts[0]} -> {counts[1]}", []
    for place, pair in enumerate(zip(old.kernels, new.kernels, strict=False), 1):
        for kind, words, lines in _kernel_changes(*pair, cache, full):
            yield kind, f"of kernel {place} " * (max(counts) > 1) + words, lines


def report(old: dict[str, Compiled], new: dict[str, Compiled], cache: Path, full: bool) -> int:
    """Prints the cases that differ and a summary, and returns how many there are."""
    kinds: Counter[str] = Counter()
    differing = 0
    for name in old:
        found = list(changes(old[name], new[name], cache, full))
        if found:
            print(f"{name}: " + "; ".join(f"{kind} {words}" for kind, words, _ in found))
            differing += 1
            kinds.update(dict.fromkeys((kind for kind, *_ in found), 1))
        for kind, words, lines in found:
            if full and lines:
                print(f"=== {name}: {kind} {words}", *lines, sep="\n")
    errors = Counter(it.error for name, it in old.items() if it.error and it == new[name])
    for error, count in errors.items():
        print(f"{count} failed on both sides: {error}")
    details = ", ".join(f"{kind} {count}" for kind, count in kinds.items())
    compared = len(old) - errors.total()
    print(f"{differing} of {compared} cases differ" + f": {details}" * bool(details))
    if not compared:
        raise RuntimeError("no case compiles" if old else "no case fits these flags")
    return differing


def main() -> int:
    arguments = _parse_arguments()
    try:
        folders = [package_folder(ROOT, side) for side in (arguments.old, arguments.new)]
        old, new = (snapshot.take(folder, arguments) for folder in folders)
        return int(report(old, new, arguments.cache, arguments.full) > 0)
    except (OSError, RuntimeError) as error:
        print(f"codediff: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
