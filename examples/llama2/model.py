"""Puts a checkpoint on the device, and records one step of model.kg over it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from checkpoint import Sizes

import kgen

WEIGHT_TYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
OPS = kgen.load(Path(__file__).with_name("model.kg"))


def has_gpu() -> bool:
    if os.environ.get("KGEN_TARGET", "").startswith("emu:"):
        return False
    try:
        kgen.to_device(np.zeros(1, np.float32))
    except kgen.ToolchainError as error:
        print(f"{str(error).splitlines()[0]}; using the emulator, which is slow", file=sys.stderr)
        return False
    return True


def turns_of(sizes: Sizes) -> Any:
    """RoPE's cosine and sine for each position and pair."""
    angles = np.outer(np.arange(sizes.length), 1e4 ** (-np.arange(0, sizes.head, 2) / sizes.head))
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def places_of(sizes: Sizes) -> Any:
    """The row of each projected head among the queries, the keys and the values, or -1."""
    counts = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
    places = np.full((sum(counts), 3), -1)
    places[np.arange(sum(counts)), np.repeat(range(3), counts)] = np.concatenate(
        [np.arange(count) for count in counts]
    )
    return places


class Model:
    """Device arrays on a GPU, or NumPy's on the emulator. `progress` is told the share loaded."""

    def __init__(
        self,
        sizes: Sizes,
        arrays: dict[str, Any],
        weight_type: str = "f32",
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        self._on_gpu, narrow = has_gpu(), WEIGHT_TYPES[weight_type]

        def place(array: Any, dtype: Any = np.float32) -> Any:
            array = np.asarray(array, dtype)
            return kgen.to_device(array) if self._on_gpu else array.copy()

        def zeros(*shape: int, dtype: Any = np.float32) -> Any:
            return place(np.zeros(shape, dtype), dtype)

        self._layers = []
        for index in range(sizes.layers):
            progress(index / (sizes.layers + 1))
            joined = np.concatenate([arrays[name][index] for name in ("wq", "wk", "wv")])
            layer = {"wqkv": place(joined, narrow)}
            for name in ("wo", "w1", "w2", "w3"):
                layer[name] = place(arrays[name][index], narrow)
            for name in ("attention_gain", "ffn_gain"):
                layer[name] = place(arrays[name][index])
            for name in ("keys", "values"):
                layer[name] = zeros(sizes.kv_heads, sizes.length, sizes.head, dtype=narrow)
            self._layers.append(layer)
        self._embedding = self._classifier = place(arrays["embedding"], narrow)
        if "classifier" in arrays:
            self._classifier = place(arrays["classifier"], narrow)
        self._final_gain = place(arrays["final_gain"])
        progress(1)

        self._turns, self._places = place(turns_of(sizes)), place(places_of(sizes), np.int32)
        self._x, self._mixed, self._q = (
            zeros(sizes.dim),
            zeros(sizes.dim),
            zeros(sizes.heads, sizes.head, dtype=narrow),
        )
        self._hidden, self._logits = zeros(sizes.hidden), zeros(sizes.vocab)
        self._token, self._at = zeros(dtype=np.int32), zeros(dtype=np.int32)
        # What `_token` holds.
        self._guess = 0
        with kgen.record() as self._step:
            self.call_ops()

    def call_ops(self) -> None:
        """One step. It leaves the likeliest token and the next position ready for another."""
        x, q, at = self._x, self._q, self._at
        OPS.embed(self._embedding, self._token, out=x)
        for layer in self._layers:
            cache = layer["keys"], layer["values"]
            OPS.qkv(
                x, layer["attention_gain"], layer["wqkv"], self._turns, at, self._places, q, *cache
            )
            OPS.attend(q, *cache, at, out=self._mixed)
            OPS.add_product(self._mixed, layer["wo"], x)
            OPS.swiglu(x, layer["ffn_gain"], layer["w1"], layer["w3"], out=self._hidden)
            OPS.add_product(self._hidden, layer["w2"], x)
        OPS.project(x, self._final_gain, self._classifier, out=self._logits)
        OPS.advance(self._logits, at, out=self._token)

    def _read(self, array: Any) -> Any:
        return array.numpy() if self._on_gpu else array.copy()

    def _write(self, array: Any, value: int) -> None:
        if self._on_gpu:
            array.write(np.int32(value))
        else:
            array[...] = value

    def seek(self, position: int) -> None:
        self._write(self._at, position)

    def step(self, token: int) -> int:
        """Feeds in the token at the current position, and returns the likeliest to follow it."""
        if token != self._guess:
            self._write(self._token, token)
        self._step()
        self._guess = int(self._read(self._token))
        return self._guess

    def logits(self) -> Any:
        """Those of the last step."""
        return self._read(self._logits)
