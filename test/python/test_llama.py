"""examples/llama2: run.c's texts, a float64 forward pass, and what it says of bad files."""

import importlib
import io
import re
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import kgen

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "llama2"
TEXTS = {
    "expected_greedy.txt": ["-t", "0.0", "-n", "200"],
    "greedy_prompt1.txt": ["-t", "0.0", "-n", "200", "-i", "One day, a little dog"],
    "sampled_seed133742.txt": ["-t", "1.0", "-p", "0.9", "-s", "133742"],
}
# A negative vocabulary means that the classifier is stored too.
HEADER = (48, 20, 2, 4, 2, -261, 40)
PIECES = [b"<unk>", b"<s>", b"</s>", *(b"<0x%02X>" % byte for byte in range(256)), b" ", b"  "]


@pytest.fixture
def example(monkeypatch):
    """Imports one of the example's modules."""
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module
    for path in EXAMPLE.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def run(example, capsysbinary):
    def run(*words):
        runpy.run_path(str(EXAMPLE / "run.py"))["main"](list(map(str, words)))
        return capsysbinary.readouterr()

    return run


@pytest.fixture
def stories(shared_data):
    folder = shared_data / "llama"
    if not folder.is_dir():
        pytest.skip("shared/data has no llama folder")
    return [folder / "stories260K.bin", "-z", folder / "tok512.bin"]


@pytest.fixture
def tiny(example, tmp_path, rng):
    """The paths of a random checkpoint and its tokenizer."""
    shapes = example("checkpoint").Sizes(*map(abs, HEADER)).shapes(own_classifier=True)
    weights = rng.normal(0, 0.3, sum(map(np.prod, shapes.values()))).astype("<f4")
    entries = [struct.pack("<fi", 0, len(piece)) + piece for piece in PIECES]
    (tmp_path / "model").write_bytes(struct.pack("<7i", *HEADER) + weights.tobytes())
    (tmp_path / "words").write_bytes(struct.pack("<i", 6) + b"".join(entries))
    return tmp_path / "model", tmp_path / "words"


@pytest.mark.parametrize("target", ["emu:sm_90", "emu:gfx942"])
def test_the_first_steps_give_the_expected_texts(run, stories, target, monkeypatch):
    monkeypatch.setenv("KGEN_TARGET", target)
    for name, flags in TEXTS.items():
        out, err = run(*stories, *flags, "-n", 24)
        assert len(out) > 48
        assert out == stories[0].with_name(name).read_bytes()[: len(out) - 1] + b"\n"
        assert re.fullmatch(rb"achieved tok/s: \d+\.\d{6}\n", err)


@pytest.mark.parametrize("name", TEXTS)
def test_the_whole_texts_on_a_gpu(gpu, run, stories, name, monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    assert run(*stories, *TEXTS[name]).out == stories[0].with_name(name).read_bytes()


def logits_in_float64(sizes, w, tokens):
    """Those of every position at once, under a causal mask."""

    def norm(x, gain):
        return gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def heads(x, rotated):
        x = x.reshape(len(tokens), -1, sizes.head)
        if rotated:
            speeds = 1e4 ** (-np.arange(0, sizes.head, 2) / sizes.head)
            x = (x.view(complex) * np.exp(1j * np.arange(len(x))[:, None, None] * speeds)).view(
                float
            )
        return x.repeat(sizes.heads // x.shape[1], axis=1)

    x = w["embedding"][tokens]
    for i in range(sizes.layers):
        u = norm(x, w["attention_gain"][i])
        q, k, v = (heads(u @ w[name][i].T, name != "wv") for name in ("wq", "wk", "wv"))
        odds = np.tril(np.exp(np.einsum("ahs,bhs->hab", q, k) / np.sqrt(sizes.head)))
        mixed = np.einsum("hab,bhs->ahs", odds / odds.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(x.shape) @ w["wo"][i].T
        u = norm(x, w["ffn_gain"][i])
        gate = u @ w["w1"][i].T
        x = x + (gate / (1 + np.exp(-gate)) * (u @ w["w3"][i].T)) @ w["w2"][i].T
    return norm(x, w["final_gain"]) @ w["classifier"].T


@pytest.mark.parametrize("weight_type", ["f32", "f16", "bf16"])
def test_logits_match_float64(example, tiny, weight_type):
    sizes, arrays = example("checkpoint").read_checkpoint(tiny[0])
    shares, tokens, narrow = [], [1, 7, 260, 7, 0], example("model").WEIGHT_TYPES[weight_type]
    model = example("model").Model(sizes, arrays, weight_type, shares.append)
    assert shares == [0, 1 / 3, 1]
    rounded = {
        name: np.asarray(array, None if "gain" in name else narrow).astype(float)
        for name, array in arrays.items()
    }
    for token, expected in zip(tokens, logits_in_float64(sizes, rounded, tokens), strict=True):
        assert model.step(token) == expected.argmax()
        if weight_type == "f32":
            np.testing.assert_allclose(model.logits(), expected, atol=2e-5)
        else:  # The cache is rounded too.
            error = np.linalg.norm(model.logits() - expected) / np.linalg.norm(expected)
            assert error < {"f16": 1e-3, "bf16": 8e-3}[weight_type]


def test_bytes_stand_in_for_unknown_characters(example, tiny):
    tokenizer = example("tokenizer").Tokenizer(tiny[1], len(PIECES))
    assert tokenizer.encode(b"") == [1]
    assert tokenizer.encode("  \xe9".encode()) == [1, 260, 259, 3 + 0xC3, 3 + 0xA9]
    assert [tokenizer.decode(1, token) for token in (260, 3 + 65, 3 + 0xC3)] == [b" ", b"A", b""]


def test_chat_asks_for_what_the_flags_leave_out(run, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\nhi\n")))
    flags = [tiny[0], "-z", tiny[1], "-m", "chat", "-t", 0, "-n", 24]
    given = run(*flags, "-y", "", "-i", "hi").out
    assert re.fullmatch(rb"Assistant: .+\n", given, re.DOTALL)
    assert run(*flags).out == b"Enter system prompt (optional): User: " + given


def with_size(index, value):
    return lambda data: data[: 4 * index] + struct.pack("<i", value) + data[4 * index + 4 :]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (0, lambda data: data[:9], "model is truncated: it has 9 bytes, less than a header's 28"),
        (0, lambda data: data[:99], r"model is truncated: it has 99 bytes, but its sizes need \d+"),
        (0, with_size(2, 1), r"model does not match its header: it has \d+ bytes"),
        (0, with_size(2, 0), "model is not a llama2.c checkpoint: in its header, layers is 0"),
        (0, with_size(3, 5), "dim 48 does not split into 5 heads of an even size"),
        (0, with_size(4, 3), "4 heads cannot share 3 key/value heads equally"),
        (0, lambda data: b"24ka\2\0\0\0" + data, "is a version 2 checkpoint; export it with"),
        (1, lambda data: b"", "words is truncated: it ends inside token 0"),
        (1, lambda data: data[:-1], "words is truncated: it ends inside token 260"),
        (1, lambda data: data[:-10], "words holds 260 tokens, but the checkpoint has 261"),
        (1, lambda data: data + data[-10:], "words holds 262 tokens, but the checkpoint has 261"),
        (1, with_size(2, -4), "words is not a llama2.c tokenizer: token 0 has -4 bytes"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(run, tiny, file, damage, message):
    tiny[file].write_bytes(damage(tiny[file].read_bytes()))
    with pytest.raises(SystemExit, match=message):
        run(tiny[0], "-z", tiny[1])


def test_other_mistakes(example, run, tiny):
    with pytest.raises(SystemExit, match="cannot read .*absent: No such file"):
        run(tiny[0], "-z", tiny[1].with_name("absent"))
    with pytest.raises(SystemExit, match="invalid choice: 'sing'"):
        run(tiny[0], "-m", "sing")
    tiny[1].write_bytes(tiny[1].read_bytes()[:17])
    with pytest.raises(example("checkpoint").BadFile, match="too few to have one for each byte"):
        example("tokenizer").Tokenizer(tiny[1], 1)


@pytest.mark.parametrize("queries", [1, 4, 8])
def test_attention_over_a_long_cache_stops_at_the_position(queries):
    attend, cache = kgen.load(EXAMPLE / "model.kg").attend, kgen.spec((8, 4096, 128), "f32")
    plan = attend.compile(kgen.spec((8 * queries, 128), "f32"), cache, cache, kgen.spec((), "i32"))
    assert plan.config.partition("+")[0].endswith("_SP1_CL1_rows") and "kg.needed" in plan.ir
