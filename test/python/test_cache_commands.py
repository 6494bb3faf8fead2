"""`kgen cache`, and bundles."""

import json
import stat
import zipfile
from pathlib import Path

import pytest
from test_cache import SOURCE, counts, kernel

import kgen
from kgen._cli import main

# Written by kgen 0.1. Never write it again: it is what every later build must be able to open.
OLD_BUNDLE = Path(__file__).with_name("formats") / "bundle-1.zip"

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main(["cache", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def move_house(monkeypatch, tmp_path):
    """Goes over to an empty cache on a machine with no run-time compiler."""
    folders = kgen._core.library_folders()

    def move():
        monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "other"))
        kgen._core.set_library_folders([])
        kgen._core.reset()
        return tmp_path / "other"

    yield move
    kgen._core.set_library_folders(folders)


def test_list_and_show(command):
    made = kernel()
    listed = command("list")
    assert made.key in listed
    assert "sm_90 x=f32[8,64]/[64,1] y=f32[8,64]/[64,1] M=8 N=64 -> V" in listed
    assert "kernels: 1, plans: 1, tuned results: 0" in listed
    shown = command("show", made.key[-12:])
    assert f"registers: {made.registers}\n" in shown
    assert "_map\n" in shown
    assert made.source.strip() in shown
    assert "2 keys hold 'scale'" in command("show", "scale", status=1)
    assert "no entry's key holds 'rope'" in command("show", "rope", status=1)


def test_verify(command, cache_folder):
    key = kernel().key
    assert "2 of 2 entries are sound" in command("verify")
    (cache_folder / "v1" / f"{key}.kernel").write_text("torn")
    assert f"{key}.kernel: damaged" in command("verify", status=1)
    assert "is damaged" in command("show", key, status=1)
    assert "damaged, removed" in command("verify", "--remove")
    assert "1 of 1" in command("verify")


def test_prune_spares_what_cannot_be_compiled_again(command):
    kernel()
    command("import", OLD_BUNDLE)
    assert "removed kernels: 0, plans: 0" in command("prune", "--size", "1 MiB")
    assert "removed kernels: 1, plans: 1, tuned results: 0" in command("prune", "--size", "0")
    assert "tuned results: 1" in command("prune", "--bundled", "--tuned")
    assert "kernels: 0, plans: 0, tuned results: 0" in command("list")
    assert "takes a size such as 500M, not '-1'" in command("prune", "--size=-1", status=1)


def test_a_bundle_needs_no_compiler(command, move_house, tmp_path):
    made = kernel()
    assert "exported kernels: 1, plans: 1" in command("export", tmp_path / "b.zip")
    folder = move_house()
    assert "imported kernels: 1, plans: 1" in command("import", tmp_path / "b.zip")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert kernel().binary == made.binary
    assert kernel(shape=(16, 64)).key == made.key
    assert counts()[0] == 0
    with pytest.raises(kgen.ToolchainError, match="NVRTC was not found"):
        kernel(SOURCE.replace("* 2", "* 3"))


def test_an_old_bundle_still_serves(command, move_house):
    move_house()
    command("import", OLD_BUNDLE)
    assert "damaged" not in command("verify")
    assert kernel().binary.startswith(b"\x7fELF")
    a, b = kgen.spec((256, 64), "f16"), kgen.spec((64, 256), "f16")
    text = "op mm(a: T[M, K], b: T[K, N]) -> (c: T[M, N]) { c[m, n] = sum(k: a[m, k] * b[k, n]) }"
    assert kgen.jit(text).with_options(target="sm_90").compile(a, b).config.endswith("wgmma")
    tuned = kgen.jit(SOURCE).with_options(target="emu:sm_90").compile(kgen.spec((8, 64), "f32"))
    assert tuned.config == "V2_U2_nW1_map"


def test_a_bundle_that_has_lost_a_kernel_gives_way(command, cache_folder):
    command("import", OLD_BUNDLE)
    next(cache_folder.rglob("scale*.kernel")).unlink()
    assert "lacks a kernel" in command("verify", status=1)
    with pytest.warns(RuntimeWarning, match="the bundled plan .* is not used: its kernel"):
        assert kernel().binary


def first(members, suffix):
    return next(name for name in members if name.endswith(suffix))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update({first(m, ".kernel"): b"torn"}), "is not a sound entry"),
        (lambda m: m.update({"../out.plan": m[first(m, ".plan")]}), "'../out.plan' is not a sound"),
        (lambda m: m.pop(first(m, ".kernel")), "it lacks the kernel"),
        (lambda m: m.pop("kgen-bundle.json"), "it has no kgen-bundle.json"),
        (lambda m: m.update({"kgen-bundle.json": '{"format": 9}'}), "its format is 9, and this"),
        (
            lambda m: m.update(
                {"../x.json": json.dumps(json.loads(m[first(m, "json")]) | {"key": "../x"})}
            ),
            "'../x.json' is not a sound",
        ),
    ],
)
def test_a_bad_bundle_writes_nothing(command, tmp_path, change, message):
    with zipfile.ZipFile(OLD_BUNDLE) as old:
        members = {name: old.read(name) for name in reversed(old.namelist())}
    change(members)
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        for name, data in members.items():
            bad.writestr(name, data)
    before = set(tmp_path.rglob("*"))
    assert message in command("import", tmp_path / "bad.zip", status=1)
    assert set(tmp_path.rglob("*")) == before


def test_files_that_are_not_bundles(command, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert "is not a bundle that can be imported" in command("import", notes, status=1)
    assert "exists and is not a bundle" in command("export", notes, status=1)
    assert "has no such plan or tuned result" in command("export", tmp_path / "b.zip", status=1)
    assert "absent.zip: No such file" in command("import", tmp_path / "absent.zip", status=1)
    assert notes.read_text() == "mine"
