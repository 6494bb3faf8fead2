"""Bundles: plans, their kernels and tuned results, in a ZIP file for another machine."""

import collections
import json
import lzma
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from .. import _core
from .files import BUNDLED, TUNED, entries, file_name, inspect, publish, shelf

_MANIFEST, _FORMAT = "kgen-bundle.json", 1
_MOST_ENTRY_BYTES = 256 << 20


def export_bundle(path: str, wanted: Callable[[dict[str, Any]], bool]) -> collections.Counter[str]:
    """Returns the number of each kind of entry, and of plans that have lost a kernel."""
    if os.path.exists(path) and not zipfile.is_zipfile(path) and os.path.getsize(path):
        raise ValueError(f"{path} exists and is not a bundle, so it is not replaced")
    everything = entries()
    kernels = {it.path.stem: it for it in everything if it.kind == "kernel"}
    members: dict[str, tuple[str, bytes]] = {}
    counts: collections.Counter[str] = collections.Counter()
    # Of several plans for one call, the last used stays.
    for entry in everything:
        found = entry.kind != "kernel" and entry.read()
        if not found or not wanted(found[1]):
            continue
        needed = [
            kernels[it].read() if it in kernels else None for it in found[1].get("kernels", [])
        ]
        if not all(needed):
            counts["incomplete"] += 1
            continue
        for data, fields in filter(None, [found, *needed]):
            members[file_name(fields, bundled=True)] = fields["kind"], data
    if not members:
        raise ValueError("the cache has no such plan or tuned result to export")

    aside = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with zipfile.ZipFile(aside, "x", zipfile.ZIP_DEFLATED) as bundle:
            bundle.writestr(_MANIFEST, json.dumps({"format": _FORMAT, "kgen": _core.version}))
            for name, (kind, data) in sorted(members.items()):
                bundle.writestr(name, data)
                counts[kind] += 1
        os.replace(aside, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        if os.path.exists(aside):
            os.unlink(aside)
    return counts


def _checked(bundle: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[bytes, dict[str, Any]]:
    data = bundle.read(member) if member.file_size <= _MOST_ENTRY_BYTES else b""
    fields = inspect(data)
    # A file's name comes from its own checked key, never from the archive.
    if not fields or file_name(fields, bundled=True) != member.filename:
        raise ValueError(f"its member {member.filename!r} is not a sound entry")
    return data, fields


def _verify(bundle: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    if _MANIFEST not in bundle.namelist() or bundle.getinfo(_MANIFEST).file_size > 1 << 20:
        raise ValueError(f"it has no {_MANIFEST}")
    manifest = json.loads(bundle.read(_MANIFEST))
    found = manifest.get("format") if isinstance(manifest, dict) else None
    if found != _FORMAT:
        raise ValueError(f"its format is {found}, and this kgen reads format {_FORMAT}")
    members = [it for it in bundle.infolist() if it.filename != _MANIFEST]
    names = set(bundle.namelist())
    for member in members:
        _, fields = _checked(bundle, member)
        for key in fields["kernels"] if fields["kind"] == "plan" else []:
            if f"{key}.kernel" not in names:
                raise ValueError(f"it lacks the kernel {key}")
    # No plan appears before its kernels.
    return sorted(members, key=lambda it: not it.filename.endswith(".kernel"))


def import_bundle(path: str) -> collections.Counter[str]:
    """Writes nothing unless every entry is sound. Returns the number of each kind."""
    faults = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
    counts: collections.Counter[str] = collections.Counter()
    with open(path, "rb") as file:
        try:
            bundle = zipfile.ZipFile(file)
            members = _verify(bundle)
        except (*faults, OSError) as error:
            raise ValueError(f"{path} is not a bundle that can be imported: {error}") from None
        compilers = {}
        for member in members:
            data, fields = _checked(bundle, member)
            publish(shelf(TUNED if fields["kind"] == "tuned" else BUNDLED) / member.filename, data)
            counts[fields["kind"]] += 1
            if fields["kind"] == "plan" and not fields["target"].startswith("emu:"):
                compilers[fields["target"].partition(":")[0]] = fields["compiler"]
    for chip, compiler in compilers.items():
        publish(shelf(BUNDLED) / f"{chip}.compiler", compiler.encode())
    return counts
