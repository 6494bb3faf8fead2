"""Imports the input as a bundle. It is refused with nothing written, or lands in the cache whole.

This is libFuzzer too, through Atheris, and takes its flags.
"""

import io
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris
import xxhash
from seeds import BETWEEN_MEMBERS

with atheris.instrument_imports(include=["kgen"]):
    from kgen import _core
    from kgen._cache import files
    from kgen._cache.bundle import import_bundle


def packed(data):
    """A changed archive seldom passes its checksums, so an input may also be the bare members.

    The first is the manifest. The others get the checksums and the names that they claim.
    """
    manifest, *entries = data.split(BETWEEN_MEMBERS)
    members, archive = {"kgen-bundle.json": manifest}, io.BytesIO()
    for entry in entries:
        if entry.startswith(b"kgen "):
            entry = entry[:-8] + xxhash.xxh3_64_intdigest(entry[:-8]).to_bytes(8, "little")
        fields = _core.inspect_entry(entry) or files.parse_tuned(entry)
        name = files.file_name(fields, bundled=True) if fields else "unknown"
        members[name.encode(errors="replace")[:1000].decode(errors="replace")] = entry
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, contents in members.items():
            bundle.writestr(zipfile.ZipInfo(name), contents)
    return archive.getvalue()


def try_input(folder, data):
    path, cache = folder / "bundle.zip", folder / "cache"
    shutil.rmtree(cache, ignore_errors=True)
    path.write_bytes(packed(data) if BETWEEN_MEMBERS in data else data)
    try:
        counts = import_bundle(str(path))
    except ValueError as refusal:
        assert str(path) in str(refusal)
        assert not cache.exists()
        return
    entries = files.entries()
    assert len(entries) == sum(counts.values())
    assert all(entry.read() for entry in entries)
    assert set(folder.iterdir()) <= {path, cache}


with tempfile.TemporaryDirectory() as root:
    os.environ["KGEN_CACHE_DIR"] = f"{root}/cache"
    atheris.Setup(sys.argv, lambda data: try_input(Path(root), data))
    atheris.Fuzz()
