"""Draws a program's inputs, as arrays of three axes that hold values of their types."""

import math

import numpy as np

from .evaluation import Evaluation
from .formats import FORMATS
from .nodes import VARIABLES


class Data:
    def __init__(self, program, rng):
        self.program, self.rng, self.inputs = program, rng, {}
        # Gradients are judged on moderate scales, and the order of a sum shows best on them.
        self.moderate = program.gradient or self.chance(0.7 if program.invariant else 0.25)
        # Integers come first, since they say where the floats are hidden.
        for tensor in sorted(program.inputs, key=lambda tensor: tensor.kind in FORMATS):
            shape = [program.sizes[v.upper()] if v in tensor.variables else 1 for v in VARIABLES]
            draw = self.floats if tensor.kind in FORMATS else self.integers
            self.inputs[tensor.name] = draw(tensor, shape)

    def chance(self, probability):
        return self.rng.random() < probability

    def integers(self, tensor, shape):
        rng = self.rng
        if tensor.content == "mask":
            return (rng.random(shape) < 0.7).astype(np.int64)
        if tensor.content == "bound":
            usual = rng.integers(1, tensor.limit + 1, shape)
            return np.where(rng.random(shape) < 0.1, rng.choice([0, tensor.limit + 3]), usual)
        if tensor.content == "small":
            return rng.integers(-1, 2, shape)
        # On or beside the midpoint of two floats, where a second rounding shows.
        bits = FORMATS[self.program.kind].bits
        most = 15 if bits == 11 else 29 if tensor.kind == "i32" else 61
        middle = 2 * rng.integers(2 ** (bits - 1), 2**bits, shape) + 1
        near = (middle << rng.integers(0, most - bits + 1, shape)) + rng.integers(-1, 2, shape)
        return near * rng.choice([-1, 1], shape)

    def scales(self, kind, shape):
        if self.moderate:
            return 2 ** self.rng.uniform(-3, 2, shape)
        low, high = math.log2(kind.tiny) + 2, math.log2(kind.top) - 2
        # Anywhere, at either end, where squares leave the range, or where exp does.
        spans = [(low, high), (low, low + 24), (high - 5, high), (high / 2 - 5, high / 2 + 3)]
        spans += [(low / 2 - 3, low / 2 + 12), (3, 7), (-12, -4), (-2, 2), (low / 3, high / 3)]
        spans = np.array(spans)[self.rng.integers(len(spans), size=shape)]
        return 2 ** self.rng.uniform(spans[..., 0], spans[..., 1])

    def floats(self, tensor, shape):
        rng, kind = self.rng, FORMATS[tensor.kind]
        if tensor.like:
            change = rng.choice([0, 0, 2 * kind.unit, 1e-2, 0.3], shape) * self.chance(0.7)
            x = self.inputs[tensor.like] * (1 + change * rng.standard_normal(shape))
        else:
            x = self.pattern(kind, shape)
        if tensor.content == "positive":
            x = abs(x)
        x = np.clip(x, -kind.top, kind.top)
        if not tensor.variables:
            return kind.round(x)
        if not self.moderate and self.chance(0.12):
            x = np.where(rng.random(shape) < 1.5 / x.size**0.7, np.copysign(np.inf, x), x)
        return kind.round(self.spoil_hidden(x))

    def pattern(self, kind, shape):
        rng = self.rng
        # The first axis of the tensor counts its rows.
        first = next((axis for axis, length in enumerate(shape) if length > 1), 0)
        rows = [length if axis == first else 1 for axis, length in enumerate(shape)]
        x = rng.standard_normal(shape)
        if self.chance(0.12):
            x = np.rint(2 * x)
        if self.chance(0.6 if self.program.centres else 0.15):
            spread = 10 ** rng.uniform(-1 if self.moderate else -4, -0.5, rows)
            x = rng.choice([-1, 1], rows) * (1 + spread * x)
        if self.chance(0.2):
            x = np.where(rng.random(shape) < 0.3, 0, x)
        if math.prod(rows) < x.size:
            if self.chance(0.3):
                x = np.where(rng.random(rows) < 0.3, rng.standard_normal(rows), x)
            if self.chance(0.4):
                x = np.where(rng.random(rows) < 0.25, 0, x)
        return x * self.scales(kind, [(1, 1, 1), rows, shape][rng.choice(3, p=[0.4, 0.54, 0.06])])

    def spoil_hidden(self, x):
        """Puts what must not be used past the bounds and under the masks."""
        values = Evaluation(self.program.sizes, self.inputs)
        for condition in self.program.shown:
            hidden = values(condition) == 0
            others = tuple(axis for axis in range(3) if x.shape[axis] == 1)
            if self.chance(0.75):
                junk = self.rng.choice([np.nan, np.nan, np.inf, -np.inf, 3e4, 0])
                x = np.where(hidden.all(others, keepdims=True), junk, x)
        return x
