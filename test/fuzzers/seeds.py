"""`seeds.py FOLDER` writes the inputs that each fuzzer starts from, out of the project's files."""

import re
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ["benchmarks", "docs", "examples", "python", "test"]
BETWEEN_MEMBERS = b"\n--next--\n"


def files(pattern):
    return sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob(pattern))


def programs():
    """Each case of a file, up to each of its ops, since the fuzzer compiles only the last."""
    for path in files("*.kg"):
        for case in path.read_bytes().split(b"# -----"):
            text = re.sub(rb"(?m)^#.*\n", b"", case)
            yield text
            yield from (text[: op.start()] for op in re.finditer(rb"(?m)^op ", text))
    sys.path.append(str(ROOT / "test" / "python"))
    from fuzz.programs import Program

    yield from (Program(seed).source.encode() for seed in range(100))


def configs():
    kinds = rb"(?:plain|map|rows|columns|fma|mma|wgmma|mfma\d+)"
    for path in files("*.md") + files("test_*.py") + files("*.kg"):
        yield from re.findall(rb"\b(?:[A-Za-z]+\d+_)+" + kinds + rb"\b", path.read_bytes())


def members(path):
    with zipfile.ZipFile(path) as bundle:
        return [bundle.read(name) for name in bundle.namelist()]


def entries():
    return [entry for path in files("bundle-*.zip") for entry in members(path)]


def bundles():
    for path in files("bundle-*.zip"):
        manifest, *rest = members(path)
        yield path.read_bytes()
        yield BETWEEN_MEMBERS.join([manifest, *rest])
        yield from (manifest + BETWEEN_MEMBERS + entry for entry in rest)


if __name__ == "__main__":
    seeds = {"language": programs, "config": configs, "entry": entries, "bundle": bundles}
    for name, inputs in seeds.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(sorted(set(inputs()))):
            (folder / f"seed-{number}").write_bytes(data)
