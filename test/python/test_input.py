"""Files, paths and spellings as people have them."""

import codecs
import os
import subprocess

import numpy as np
import pytest
from checking import BF16

import kgen
from kgen._cli import main

BASE = "# Halves.\nfn half_of(v) = v / 2\n"
TOP = """import base  # beside this file
op f(x: T[M, N]) -> (y: T[M, N]) {
  # 旋転 вращение دوران 🌀
  t[m, n] = (half_of(x[m, n])  # and then
             + 1)
  y[m, n] = t[m, n] * 3
}
"""
SAVED = {
    "clean": str.encode,
    "mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "last comment": lambda text: f"{text}\n \n# end".encode(),
    "all": lambda text: text.rstrip().replace("\n", " \t\r\n").encode("utf-8-sig"),
}
FOLDER = "my ops, été 演算 $(x) 'a\" *"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        found = main([*map(str, words)])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture
def kgen_opt(kgen_opt_path):
    return lambda *words: subprocess.check_output([kgen_opt_path, *words], text=True)


def write(folder, save=str.encode):
    folder.mkdir(exist_ok=True)
    (folder / "base.kg").write_bytes(save(BASE))
    (folder / "top one.kg").write_bytes(save(TOP))
    return folder / "top one.kg"


@pytest.mark.parametrize("form", SAVED)
def test_a_file_and_its_import_however_they_were_saved(tmp_path, command, kgen_opt, form):
    path, clean = write(tmp_path / FOLDER, SAVED[form]), write(tmp_path / "plain")
    np.testing.assert_array_equal(kgen.load(path).f.reference(X), (X / 2 + 1) * 3)
    sizes = "--size", "M=2,N=3"
    assert kgen_opt(path, *sizes, "--emit=source") == kgen_opt(clean, *sizes, "--emit=source")
    listed = [command("tune", it, *sizes, "--dry-run") for it in (path, clean)]
    assert listed[0] == listed[1]


def test_line_ends_and_encodings_share_cache_entries(tmp_path):
    for form in ("clean", "mark", "crlf", "cr", "utf-16"):
        kgen.load(write(tmp_path / form, SAVED[form])).f.compile(X)
    assert kgen.cache.stats().compiles == 1


def test_every_command_takes_odd_paths(tmp_path, command, monkeypatch):
    """The cache and the host compiler's scratch files are in such a folder too."""
    folder = tmp_path / FOLDER
    path = write(folder, SAVED["all"])
    monkeypatch.setenv("KGEN_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("TMPDIR", str(folder))
    np.save(folder / "x=1.npy", X)
    call = path, "--input", f"x={folder}/x=1.npy"
    command("run", *call, "--output", f"y={folder}/y, z.npy", "--check")
    np.testing.assert_array_equal(np.load(folder / "y, z.npy"), (X / 2 + 1) * 3)
    source = command("compile", *call, "--emit", "source")
    assert "kgen_kernel" in source and "my ops" not in source and "top one" not in source
    assert "Correct" in command("tune", *call, "--config", "U1_nW1", "--compare")
    command("cache", "export", folder / "b 1.zip", "--target", "emu:sm_90")
    assert "tuned results: 1" in command("cache", "import", folder / "b 1.zip")


def test_a_path_that_is_not_utf_8(tmp_path):
    path = write(tmp_path / os.fsdecode(b"caf\xe9"))
    np.testing.assert_array_equal(kgen.load(path).f(X), (X / 2 + 1) * 3)
    path.write_text("$")
    with pytest.raises(kgen.CompileError, match="top one.kg:1:1: unexpected character"):
        kgen.load(path)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f8", ">i8", "u1"])
def test_an_npy_file_beside_a_random_tensor_or_under_a_type(tmp_path, command, dtype, order):
    path, x, y = (tmp_path / name for name in ("ops.kg", "x.npy", "y.npy"))
    path.write_text("""
        op beside(x: T[M, N], w: T[N]) -> (y: T[M, N]) { y[m, n] = x[m, n] + (w[n] > 99) }
        op alone(x: T[M, N]) -> (y: T[M, N]) { y[m, n] = x[m, n] }""")
    np.save(x, X.astype(dtype, order=order))
    for words in ("--op beside --size M=2,N=3", "--op alone --type T=half"):
        command("run", path, *words.split(), "--input", f"x={x}", "--output", f"y={y}")
        assert np.load(y).dtype == np.float16 and np.load(y).tolist() == X.tolist()


def test_npy_files_of_types_that_the_op_does_not_take(tmp_path, command):
    path, x, y = (tmp_path / name for name in ("ops.kg", "x.npy", "y.npy"))
    path.write_text("""
        op whole(x: i32[N]) -> (y: i32[N]) { y[n] = x[n] }
        op copy(x: T[N]) -> (y: T[N]) { y[n] = x[n] }""")

    def run(values, words="", status=0):
        np.save(x, values)
        files = "--input", f"x={x}", "--output", f"y={y}"
        printed = command("run", path, *words.split(), *files, status=status)
        return printed if status else np.load(y).tolist()

    assert run([1, -7], "--op whole") == [1, -7]
    assert "x is i32, which cannot hold 4294967296" in run([1, 2**32], "--op whole", 1)
    assert "x is i32, which cannot hold 0.5" in run([1, 0.5], "--op whole", 1)
    assert run(np.array([1.5, 256], BF16), "--type T=bf16") == [1.5, 256]
    assert "the file of x does not say its type; give --type" in run(np.ones(2, BF16), "", 1)
    assert "the file of x holds complex128, not real numbers" in run([1j], "--type T=f32", 1)


SPELLINGS = {
    "f16": "fp16 float16 half FP16",
    "f32": "fp32 float32 float",
    "bf16": "bfloat16 BF16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "i8": "int8",
    "i32": "int32",
    "i64": "int64",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_type(tmp_path, command, kgen_opt, name):
    path = write(tmp_path)

    def answers(spelling):
        call = path, "--size", "M=2,N=32", "--type", f"T={spelling}"
        product = f"-m 8 -n 8 -k 32 -dtype_a {spelling} -dtype_b {spelling} -dtype_c {spelling}"
        return [
            kgen.spec((1,), spelling).dtype,
            kgen_opt(*call),
            command("compile", *call, "--emit", "ir"),
            command("tune", *call, "--dry-run"),
            command("tune", *product.split(), "--dry-run"),
        ]

    expected = answers(name)
    for spelling in SPELLINGS[name].split():
        assert answers(spelling) == expected
