"""Reads llama2.c's checkpoints: seven sizes, then f32 arrays with nothing between them."""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

HEADER = struct.Struct("<7i")
# What llama2.c's later formats, which run.c cannot read either, begin with.
LATER_MAGIC = 0x616B3432


class BadFile(Exception):
    """Says which file is wrong, and how."""


@dataclass(frozen=True)
class Sizes:
    dim: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    length: int

    @property
    def head(self) -> int:
        return self.dim // self.heads

    def shapes(self, own_classifier: bool) -> dict[str, tuple[int, ...]]:
        """The arrays of a checkpoint, in the file's order."""
        dim, hidden, layers, kv = self.dim, self.hidden, self.layers, self.kv_heads * self.head
        shapes: dict[str, tuple[int, ...]] = {
            "embedding": (self.vocab, dim),
            "attention_gain": (layers, dim),
            "wq": (layers, dim, dim),
            "wk": (layers, kv, dim),
            "wv": (layers, kv, dim),
            "wo": (layers, dim, dim),
            "ffn_gain": (layers, dim),
            "w1": (layers, hidden, dim),
            "w2": (layers, dim, hidden),
            "w3": (layers, hidden, dim),
            "final_gain": (dim,),
            "unused": (self.length, self.head),
        }
        if own_classifier:
            shapes["classifier"] = (self.vocab, dim)
        return shapes


def _fault_in(sizes: Sizes) -> str | None:
    for name, size in vars(sizes).items():
        if size <= 0:
            return f"{name} is {size}"
    if sizes.dim % (2 * sizes.heads):
        return f"dim {sizes.dim} does not split into {sizes.heads} heads of an even size"
    if sizes.heads % sizes.kv_heads:
        return f"{sizes.heads} heads cannot share {sizes.kv_heads} key/value heads equally"
    return None


def read_checkpoint(path: str) -> tuple[Sizes, dict[str, Any]]:
    """The arrays are mapped, so each is read only when it is used."""
    with open(path, "rb") as file:
        header, actual = file.read(HEADER.size), os.fstat(file.fileno()).st_size
    if len(header) < HEADER.size:
        raise BadFile(f"{path} is truncated: it has {len(header)} bytes, less than a header's 28")
    dim, hidden, layers, heads, kv_heads, vocab, length = HEADER.unpack(header)
    if dim == LATER_MAGIC:
        raise BadFile(f"{path} is a version {hidden} checkpoint; export it with --version 0")
    sizes = Sizes(dim, hidden, layers, heads, kv_heads, abs(vocab), length)
    if fault := _fault_in(sizes):
        raise BadFile(f"{path} is not a llama2.c checkpoint: in its header, {fault}")

    shapes = sizes.shapes(own_classifier=vocab < 0)
    expected = HEADER.size + 4 * sum(map(math.prod, shapes.values()))
    if actual != expected:
        fault = "is truncated" if actual < expected else "does not match its header"
        raise BadFile(f"{path} {fault}: it has {actual} bytes, but its sizes need {expected}")
    rest: Any = np.memmap(path, "<f4", "r", HEADER.size)
    arrays = {}
    for name, shape in shapes.items():
        arrays[name], rest = rest[: math.prod(shape)].reshape(shape), rest[math.prod(shape) :]
    return sizes, arrays
