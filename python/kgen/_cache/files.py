"""The files in the cache's folder. docs/cache.md gives their formats."""

import contextlib
import dataclasses
import json
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core

# What was compiled here, what came in bundles, and tuned results.
LOCAL, BUNDLED, TUNED = "v1", "bundled-v1", "tuned-v1"
SUFFIXES = {"kernel": ".kernel", "plan": ".plan", "tuned": ".json"}


def shelf(name: str) -> Path:
    root = os.fsdecode(_core.cache_folder())
    if not root:
        raise ValueError("there is no home folder for the cache; KGEN_CACHE_DIR sets the folder")
    return Path(root, name)


def publish(path: Path, data: bytes) -> None:
    """Writes aside and renames, in folders that are private if they are new."""
    for folder in [*reversed(path.parent.parents), path.parent]:
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    if path.parent.stat().st_mode & stat.S_IWOTH:
        raise ValueError(f"the cache {path.parent} is not used, because any user may write to it")
    aside = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with open(aside, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(data)
        aside.replace(path)
    finally:
        with contextlib.suppress(OSError):
            aside.unlink()


def parse_tuned(data: bytes) -> dict[str, Any] | None:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or fields.get("format") != 1:
        return None
    texts = [fields.get(name) for name in ("key", "op", "call", "model", "target", "config")]
    return fields | {"kind": "tuned"} if all(isinstance(it, str) and it for it in texts) else None


def inspect(data: bytes) -> dict[str, Any] | None:
    """An entry's fields, if it is sound, and its keys and target are fit to name files."""
    fields = _core.inspect_entry(data) or parse_tuned(data)
    if not fields:
        return None
    names = [fields[name] for name in ("key", "portable_key", "target") if name in fields]
    names += fields["kernels"] if fields["kind"] == "plan" else []
    return fields if all(re.fullmatch(r"\w[\w.:+-]{0,239}", it, re.ASCII) for it in names) else None


def file_name(fields: dict[str, Any], bundled: bool) -> str:
    key = fields["portable_key" if bundled and fields["kind"] == "plan" else "key"]
    return f"{key}{SUFFIXES[fields['kind']]}"


@dataclasses.dataclass
class Entry:
    path: Path
    kind: str
    size: int
    used: float

    @property
    def bundled(self) -> bool:
        return self.path.parent.name == BUNDLED

    def read(self) -> tuple[bytes, dict[str, Any]] | None:
        """None if it is damaged, or has gone."""
        try:
            data = self.path.read_bytes()
        except OSError:
            return None
        fields = inspect(data)
        sound = fields and file_name(fields, self.bundled) == self.path.name
        return (data, fields) if fields and sound else None


def entries() -> list[Entry]:
    """The least recently used first."""

    def scan() -> Iterator[Entry]:
        for kind, suffix in SUFFIXES.items():
            for name in [TUNED] if kind == "tuned" else [LOCAL, BUNDLED]:
                for path in shelf(name).glob(f"*{suffix}"):
                    with contextlib.suppress(FileNotFoundError):
                        status = path.stat()
                        yield Entry(path, kind, status.st_size, status.st_mtime)

    return sorted(scan(), key=lambda it: (it.used, it.path))
