#!/usr/bin/env python3
"""Writes the pages of docs/ir from the TableGen files in dialects.

It reads TableGen's records, since `mlir-tblgen -gen-dialect-doc` prints mostly C++ names.
"""

import json
import subprocess
import textwrap
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LLVM_CONFIG = "llvm-config-22"
NOTICE = (
    "The IR is not a stable interface: any release may change it. "
    "[Architecture](../architecture.md) follows a GEMM through it."
)

Record = dict[str, Any]


class Records:
    """The definitions of one TableGen file and of those that it includes."""

    def __init__(self, file: str) -> None:
        programs, headers = _output(LLVM_CONFIG, "--bindir", "--includedir").splitlines()
        dialects = ROOT / "dialects"
        command = f"{programs}/llvm-tblgen", "--dump-json", f"-I{headers}", f"-I{dialects}"
        self._all = json.loads(_output(*command, str(dialects / file)))

    def __getitem__(self, reference: Record) -> Record:
        record: Record = self._all[reference["def"]]
        return record

    def instances(self, kind: str) -> list[Record]:
        """In the order in which they are written."""
        found = [self._all[name] for name in self._all["!instanceof"].get(kind, [])]
        return sorted(found, key=lambda record: int(record["!locs"][0].rpartition(":")[2]))


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _prose(record: Record) -> str:
    text = textwrap.dedent(record["description"] or "").strip()
    return text.replace("```mlir", "<!-- not run: abridged -->\n```mlir")


def _table(heading: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(heading) + " |", "|---" * len(heading) + "|", *lines])


def _page(source: str, title: str, parts: list[str]) -> str:
    head = f"<!-- tools/ir_pages.py writes this page from dialects/{source}. -->\n# {title}"
    return "\n\n".join(filter(None, [head, NOTICE, *parts])) + "\n"


def _arguments(records: Records, op: Record) -> list[str]:
    """The cells for an op's operands and for its attributes."""
    operands, attributes = [], []
    for reference, name in op["arguments"]["args"]:
        kind = records[reference]
        if "OpVariable" in kind["!superclasses"]:
            kind = records[kind["constraint"]]
        if "Attr" not in kind["!superclasses"]:
            operands.append(f"`{name}{'...' * ('Variadic' in kind['!superclasses'])}`")
        elif cases := [records[case]["str"] for case in kind.get("enumerants", [])]:
            attributes.append(f"`{name}` ({', '.join(cases)})")
        else:
            attributes.append(f"`{name}`")
    return [", ".join(operands), ", ".join(attributes)]


def _dialect_page(source: str) -> str:
    records = Records(source)
    (dialect,) = (it for it in records.instances("Dialect") if "kgen" in it["cppNamespace"])
    prefix = dialect["name"]
    types = {f"`!{prefix}.{it['mnemonic']}`": it for it in records.instances("TypeDef")}
    types |= {f"`#{prefix}.{it['mnemonic']}`": it for it in records.instances("AttrDef")}
    ops = {f"`{prefix}.{it['opName']}`": it for it in records.instances("Op")}

    def details(named: dict[str, Record]) -> list[str]:
        return [f"### {name}\n\n{_prose(it)}" for name, it in named.items() if _prose(it)]

    op_rows = [[name, *_arguments(records, it), it["summary"]] for name, it in ops.items()]
    parts = [
        f"{dialect['summary']}.",
        _prose(dialect),
        "## Types and attributes",
        _table(["name", "summary"], [[name, it["summary"]] for name, it in types.items()]),
        *details(types),
        "## Ops",
        _table(["op", "operands", "attributes", "summary"], op_rows),
        *details(ops),
    ]
    return _page(source, f"The {prefix} dialect", parts)


def _passes_page(source: str) -> str:
    records = Records(source)
    parts = ["The passes are in the pipeline's order. Each name is a flag of `kgen-opt`."]
    for each in records.instances("Pass"):
        parts += [f"## `--{each['argument']}`", f"{each['summary']}.", _prose(each)]
        options = [records[option] for option in each["options"]]
        rows = [[f"`--{each['argument']}={it['argument']}`", it["description"]] for it in options]
        parts += [_table(["option", "meaning"], rows)] if rows else []
    return _page(source, "Passes", parts)


def pages() -> dict[Path, str]:
    """What each page should hold."""
    folder = ROOT / "docs" / "ir"
    return {
        folder / "kg.md": _dialect_page("KgOps.td"),
        folder / "tile.md": _dialect_page("TileOps.td"),
        folder / "simt.md": _dialect_page("SimtOps.td"),
        folder / "passes.md": _passes_page("Passes.td"),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
