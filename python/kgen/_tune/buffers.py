"""Scratch copies of a call's tensors, in sets that take turns."""

from typing import Any

import numpy as np

from .. import _core
from .._dtypes import numpy_type
from .case import Tensor

_ALIGNMENT = 256
# A large tensor repeats this many values. It is prime, so that no two rows are alike.
_PERIOD = 1_048_573


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


class Buffer:
    """The place of one tensor in each set, with its strides and alignment."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, numpy_type(tensor.dtype)
        size = self.dtype.itemsize
        reaches = [(n - 1) * step * size for n, step in zip(*tensor[1:3], strict=True)]
        self.is_empty = 0 in tensor.shape
        self._before = 0 if self.is_empty else -sum(it for it in reaches if it < 0)
        after = 0 if self.is_empty else sum(it for it in reaches if it > 0) + size
        self._first = _aligned(self._before) + tensor.alignment % 16
        self.bytes = _aligned(max(self._first + after, 1))

    def allocate(self, device: _core.Device, sets: int) -> None:
        self._memory = _core.Scratch(device, sets * self.bytes)

    def address(self, turn: int) -> int:
        return self._memory.address + turn * self.bytes + self._first

    def view(self, image: Any) -> Any:
        """The tensor in one set's bytes."""
        if self.is_empty:
            return np.empty(self.tensor.shape, self.dtype)
        strides = [step * self.dtype.itemsize for step in self.tensor.strides]
        return np.ndarray(self.tensor.shape, self.dtype, image, self._first, strides)

    def poison(self) -> Any:
        return np.full(self.bytes, 0xFF, np.uint8)

    def holding(self, contents: bytes) -> Any:
        image, start = np.zeros(self.bytes, np.uint8), self._first - self._before
        image[start : start + len(contents)] = np.frombuffer(contents, np.uint8)
        return image

    def made_up(self, fill: str, seed: int, subscript_limit: int) -> Any:
        count = self.bytes // self.dtype.itemsize
        rng, some = np.random.default_rng(seed), min(count, _PERIOD)
        values: Any
        if fill == "zeros":
            values = np.zeros(some)
        elif self.tensor.dtype == "i8":
            values = rng.integers(-8, 9, some)
        elif self.dtype.kind in "ub":
            values = rng.integers(0, 2 if self.dtype.kind == "b" else 256, some)
        elif self.dtype.kind == "i":
            values = rng.integers(0, subscript_limit, some)
        elif fill == "trig_float":
            values = np.sin(np.arange(some))
        elif fill == "randn":
            values = rng.standard_normal(some, np.float32)
        else:
            values = rng.random(some, np.float32) + {"hpl": -0.5, "positive": 0.25}[fill]
        period = values.astype(np.float32).astype(self.dtype).view(np.uint8)
        return np.resize(period, self.bytes)

    def write(self, image: Any, sets: int = 1) -> None:
        for turn in range(sets):
            self._memory.write(turn * self.bytes, image)

    def read(self) -> Any:
        """The bytes of the first set."""
        image = np.empty(self.bytes, np.uint8)
        self._memory.read(0, image)
        return image
