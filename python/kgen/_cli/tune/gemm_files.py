"""The size files, result files and config strings of ROCm Triton's tune_gemm.py."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import yaml

from ..._tune.search import fields_of

Note = Callable[[str], None]

# Each key's field, in the order of a result file, and what stands for a field that a config lacks.
_KEYS = {
    "BLOCK_SIZE_M": ("BM", 16),
    "BLOCK_SIZE_N": ("BN", 16),
    "BLOCK_SIZE_K": ("BK", 16),
    "GROUP_SIZE_M": ("GM", 1),
    "SPLIT_K": ("SK", 1),
    "num_warps": ("nW", 4),
    "num_stages": ("nS", 0),
    "waves_per_eu": ("EU", 0),
    "matrix_instr_nonkdim": ("mfma", 16),
    "kpack": ("kP", 1),
}
_SIZE_KEYS = ("M", "N", "K", "rowMajorA", "rowMajorB")
# Holds a config that the keys above cannot spell.
_OWN_KEY = "kgen_config"
_SPELLINGS = {key.lower(): key for key in [*_SIZE_KEYS, *_KEYS, _OWN_KEY]}


@dataclasses.dataclass
class Row:
    m: int
    n: int
    k: int
    # T or N for A, then for B.
    layout: str
    fields: dict[str, int] = dataclasses.field(default_factory=dict)
    own_config: str = ""
    # From the comment on a result's line.
    tflops: float | None = None

    def __str__(self) -> str:
        return f"{self.m} {self.n} {self.k} {self.layout}"

    def config(self, target: str, note: Note) -> str | None:
        """What the row asks for, less what means nothing on `target`."""
        if self.own_config:
            # The other keys may have been edited since.
            first, plus, rest = self.own_config.partition("+")
            for name, value in self.fields.items():
                first = re.sub(rf"(?<![A-Za-z]){name}\d+", f"{name}{value}", first)
            return first + plus + rest
        fields = dict(self.fields)
        if "gfx" not in target:
            for name in ["EU", "kP", "mfma"] + ["nS"] * (fields.get("nS") == 0):
                if name in fields:
                    word = "nS0" if name == "nS" else name
                    note(f"{word} is for AMD GPUs, and has no effect on {target}")
                    del fields[name]
        elif "gfx9" not in target and "mfma" in fields:
            del fields["mfma"]
            note(f"mfma is for CDNA, and has no effect on {target}")
        return _spell(fields) or None


def _spell(fields: dict[str, int]) -> str:
    names = sorted(fields, key=lambda name: name == "mfma")
    return "_".join(f"{name}{fields[name]}" for name in names)


def _decode(data: bytes) -> str:
    # YAML has JSON's encodings. Only a comment has any use for more than ASCII.
    return data.decode(json.detect_encoding(data), "replace")


def _name(key: yaml.Node) -> str:
    name = str(key.value).strip()
    return _SPELLINGS.get(name.lower(), name)


class _Loader(yaml.SafeLoader):
    """Applies a map's merge keys, once it has seen that none of the map's own keys repeats."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for name, count in Counter(_name(key) for key, _ in node.value).items():
            if count > 1 and name != "<<":
                where = f"{self.name}:{node.start_mark.line + 1}"
                raise ValueError(f"{where}: the key '{name}' is given twice")
        self.flatten_mapping(node)
        return node


def _entries(node: yaml.Node, where: str) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"{where}: a size must be a map with the keys {', '.join(_SIZE_KEYS)}")
    return {
        _name(key): value.value.strip() if isinstance(value, yaml.ScalarNode) else "a list or map"
        for key, value in node.value
    }


def _row(entries: dict[str, Any], where: str, note: Note) -> Row:
    def number(key: str, least: int) -> int:
        match = re.fullmatch(r"\+?([0-9][0-9_]{0,17})(\.0{1,2})?", entries[key])
        if not match or int(match[1].replace("_", "")) < least:
            raise ValueError(
                f"{where}: {key} must be a whole number, at least {least}, not '{entries[key]}'"
            )
        return int(match[1].replace("_", ""))

    for key in _SIZE_KEYS:
        if key not in entries:
            raise ValueError(f"{where}: the key '{key}' is missing")
    for key in _SIZE_KEYS[3:]:
        if entries[key].upper() not in ("T", "N"):
            raise ValueError(f"{where}: {key} must be T or N, not '{entries[key]}'")
    for key in entries:
        if key.lower() not in _SPELLINGS:
            note(f"the key '{key}' has no effect")
    return Row(
        number("M", 1),
        number("N", 1),
        number("K", 1),
        (entries["rowMajorA"] + entries["rowMajorB"]).upper(),
        {field: number(key, 0) for key, (field, _) in _KEYS.items() if key in entries},
        entries.get(_OWN_KEY, ""),
    )


def _parse(text: str, path: str, note: Note) -> list[Row]:
    # YAML takes only the plain space as blank, and no value here holds another.
    text = re.sub(r"[^\S\r\n]", " ", text.expandtabs(2))
    lines, rows, stream = text.splitlines(), [], io.StringIO(text)
    stream.name = path
    try:
        # Nodes keep their lines and their spelling: 0512 is not octal, and N is not false.
        documents = list(yaml.compose_all(stream, _Loader))
    except yaml.reader.ReaderError as error:
        line = len(text[: error.position + 1].splitlines())
        raise ValueError(f"{path}:{line}: YAML allows no {chr(error.character)!r}") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f":{mark.line + 1}" if mark else ""
        raise ValueError(f"{path}{place}: this is not YAML: {problem}") from None
    for document in documents:
        if document.value == "":
            continue
        for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
            where = f"{path}:{node.start_mark.line + 1}"
            rows.append(_row(_entries(node, where), where, note))
            if match := re.search(
                r"#\s*TFLOPS:\s*(\d+\.?\d*(e-?\d+)?)", lines[node.start_mark.line]
            ):
                rows[-1].tflops = float(match[1])
    return rows


def read_rows(path: str, note: Note) -> list[Row]:
    with open(path, "rb") as file:
        rows = _parse(_decode(file.read()), path, note)
    if not rows:
        raise ValueError(f"{path} lists no sizes")
    return rows


def parse_config_str(text: str, layout: str, note: Note) -> Row:
    match = re.fullmatch(r"M(\d+)_N(\d+)_K(\d+)_(.+?)(_sched\w+)?", text.strip())
    if not match or 0 in map(int, match.group(1, 2, 3)):
        example = "M512_N512_K512_BM32_BN32_BK256_GM4_SK1_nW4_nS0_EU0_kP2_mfma16"
        raise ValueError(f"--config_str takes the sizes, then a config, as in {example}")
    if match[5]:
        note(f"{match[5][1:]} has no effect")
    row = Row(int(match[1]), int(match[2]), int(match[3]), layout)
    fields = fields_of(match[4])
    known = {field for field, _ in _KEYS.values()}
    if known >= fields.keys() and sorted(_spell(fields).split("_")) == sorted(match[4].split("_")):
        row.fields = dict(fields)
    else:
        row.own_config = match[4]
    return row


def figure(value: float) -> str:
    return f"{value:.3e}" if value < 1e-4 else f"{value:.1f}" if value > 1000 else f"{value:.2f}"


def tflops_of(row: Row, seconds: float) -> float:
    return 2e-12 * row.m * row.n * row.k / max(seconds, 1e-12)


def speed(row: Row, seconds: float) -> str:
    return f"TFLOPS: {figure(tflops_of(row, seconds))} time(us): {figure(seconds * 1e6)}"


def result_line(row: Row, config: str, seconds: float) -> str:
    fields = fields_of(config.partition("+")[0])
    entries: dict[str, Any] = dict(zip(_SIZE_KEYS, [row.m, row.n, row.k, *row.layout], strict=True))
    entries |= {key: fields.get(field, absent) for key, (field, absent) in _KEYS.items()}
    if _spell({field: entries[key] for key, (field, _) in _KEYS.items()}) != config:
        entries[_OWN_KEY] = config
    return f"- {entries} # {speed(row, seconds)}"


class Appender:
    """Adds lines to a file, and never takes any away. It checks at once that it will be able to."""

    def __init__(self, path: str, header: str = "") -> None:
        self.path, self._header = path, header
        existed = os.path.lexists(path)
        with open(path, "ab"):
            pass
        if not existed:
            os.unlink(path)
        data = self._contents()
        text = _decode(data)
        if not json.detect_encoding(data).startswith("utf-8"):
            fits = False
        elif header:
            fits = not text.strip() or text.startswith(header)
        else:
            sample = result_line(Row(1, 1, 1, "TN"), "", 1)
            try:
                fits = bool(_parse(f"{text}\n{sample}\n", path, lambda _: None))
            except ValueError:
                fits = False
        if not fits:
            raise ValueError(f"results cannot be added to what is in {path}; give --o another name")

    def _contents(self) -> bytes:
        if not os.path.isfile(self.path):
            return b""
        with open(self.path, "rb") as file:
            return file.read()

    def add(self, line: str) -> None:
        data = self._contents()
        lines = [self._header] if self._header and not data.strip() else []
        lines += [""] if data and not data.endswith(b"\n") else []
        with open(self.path, "a", newline="\r\n" if b"\r\n" in data else "\n") as file:
            file.write("\n".join([*lines, line, ""]))
