"""Times a step of examples/llama2 on random weights: `python benchmarks/llama.py [110M] [7B]`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timing
import torch
import torch._inductor.config
from torch.nn import functional

import kgen

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "llama2"))
from checkpoint import Sizes
from model import Model, turns_of

POSITION, STEPS, ROUNDS = 128, 4, 9
MATRICES = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")
CASES = {
    "110M": (Sizes(768, 2048, 12, 12, 12, 32000, 256), "f32"),
    "7B": (Sizes(4096, 11008, 32, 32, 32, 32000, 2048), "f16"),
}


def random_arrays(sizes: Sizes, dtype: Any) -> dict[str, Any]:
    """The layers repeat one another on the host, but each gets memory of its own on the GPU."""
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in sizes.shapes(own_classifier=False).items():
        values = rng.standard_normal(shape[-2:], np.float32) * 0.02
        arrays[name] = np.broadcast_to((values + ("gain" in name)).astype(dtype), shape)
    return arrays


class Steps:
    """One graph of several steps, from POSITION on."""

    def __init__(self, model: Model) -> None:
        self._model = model
        with kgen.record() as self._graph:
            for _ in range(STEPS):
                model.call_ops()

    def microseconds(self) -> float:
        self._model.seek(POSITION)
        return self._graph._timed_replay() * 1e6 / STEPS


class TorchModel:
    """The same step in torch, for as many key/value heads as query heads."""

    def __init__(self, sizes: Sizes, arrays: dict[str, Any], dtype: Any) -> None:
        def place(*parts: Any) -> Any:
            return torch.from_numpy(np.concatenate(parts)).to(timing.DEVICE, dtype)

        groups = ["attention_gain", "wq wk wv", "wo", "ffn_gain", "w1 w3", "w2"]
        empty = np.zeros((sizes.heads, sizes.length, sizes.head))
        self.layers = [
            [place(*(arrays[name][index] for name in group.split())) for group in groups]
            + [place(empty), place(empty)]
            for index in range(sizes.layers)
        ]
        self.table, self.gain = place(arrays["embedding"]), place(arrays["final_gain"])
        self.turns, self.sizes = place(turns_of(sizes)), sizes

    def logits(self, token: Any, at: Any) -> Any:
        sizes, x = self.sizes, self.table[token][0]
        cos, sin = self.turns[at][0].unbind(-1)
        future = torch.arange(sizes.length, device=x.device) > at

        def normed(x: Any, gain: Any) -> Any:
            return functional.rms_norm(x, (sizes.dim,), gain, 1e-5)

        def turned(heads: Any) -> Any:
            even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

        for first_gain, wqkv, wo, second_gain, w13, w2, keys, values in self.layers:
            q, k, v = (wqkv @ normed(x, first_gain)).view(3, sizes.heads, 1, sizes.head)
            keys.index_copy_(1, at, turned(k))
            values.index_copy_(1, at, v)
            scores = (turned(q) * keys).sum(-1) / sizes.head**0.5
            odds = scores.masked_fill(future, -torch.inf).softmax(-1)
            x = x + wo @ (odds.unsqueeze(-1) * values).sum(1).flatten()
            gate, up = (w13 @ normed(x, second_gain)).chunk(2)
            x = x + w2 @ (functional.silu(gate) * up)
        return self.table @ normed(x, self.gain)


def on_device(*numbers: int) -> tuple[Any, ...]:
    return tuple(torch.tensor([number], device=timing.DEVICE) for number in numbers)


def check(model: Model, sizes: Sizes, arrays: dict[str, Any]) -> None:
    reference = TorchModel(sizes, arrays, torch.float64)
    for position, token in enumerate([1, 2, 3]):
        model.step(token)
        expected = reference.logits(*on_device(token, position)).cpu().numpy()
        error = np.linalg.norm(model.logits() - expected) / np.linalg.norm(expected)
        if not error < 1e-3:
            raise SystemExit(f"the logits at position {position} are off by {error:.1e}")


def measure(name: str) -> None:
    sizes, weight_type = CASES[name]
    arrays = random_arrays(sizes, np.float32 if weight_type == "f32" else np.float16)
    model = Model(sizes, arrays, weight_type)
    # In float64, all of the 7B model would not fit beside it, so the check takes two layers.
    shallow = Sizes(**vars(sizes) | {"layers": 2})
    check(Model(shallow, arrays, weight_type), shallow, arrays)

    # A kernel moves the bytes, since a graph would hand `copy_` to the far slower DMA engine.
    source = torch.randn(1 << 28, device=timing.DEVICE)
    contenders: dict[str, timing.Contender] = {
        "kgen": Steps(model),
        "copy": timing.Graph(torch.neg, [(source,)], STEPS),
    }
    if name == "110M":
        peer = TorchModel(sizes, arrays, torch.float32)
        with torch._inductor.config.patch(coordinate_descent_tuning=True):
            step = torch.compile(lambda *inputs: peer.logits(*inputs).argmax(), dynamic=False)
            contenders["torch.compile"] = timing.Graph(step, [on_device(1, POSITION)], STEPS)
    times = timing.take_turns(contenders, ROUNDS)

    streamed = sum(arrays[each].nbytes for each in (*MATRICES, "embedding")) / times["kgen"]
    copied = 2 * source.nbytes / times["copy"]
    print(f"{name} {weight_type}: {1e6 / times['kgen']:.0f} tokens/s")
    share = streamed / copied
    print(f"  weights at {streamed / 1e3:.0f} GB/s, {share:.0%} of a copy's {copied / 1e3:.0f}")
    if theirs := times.get("torch.compile"):
        print(f"  {theirs / times['kgen']:.2f}x torch.compile's {1e6 / theirs:.0f} tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="|".join(CASES))
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    print(timing.card())
    for case in cases:
        measure(case)
