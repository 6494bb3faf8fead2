"""Evaluates expressions in NumPy: in float64, or as written in f32 with some legitimate liberty."""

import functools
import math
import operator

import numpy as np

from .formats import F32, FORMATS
from .nodes import REDUCTIONS, VARIABLES, axes_of, factors

# How far the first variations move every inexact result. The others move each at random.
NUDGES = [0, 0, 0, 0, 1, -1, 0.25, -0.25, 0.12, -0.12]
VARIATIONS = len(NUDGES) + 8
EXACT = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "<": np.less,
    ">": np.greater,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
}
APPROXIMATE = {
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def flattened(x, axes):
    """With `axes` as one, at the end. They keep a length of 1 in their own places."""
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, -1)


def split_scales(reduction):
    """A GEMM's two operands, and the scales that may be applied after its sum."""
    body, scales = reduction.operands[0].meaning, []
    while body.op in ("*", "/") and body.operands[1].free.isdisjoint(reduction.detail):
        scales.append((body.op, body.operands[1]))
        body = body.operands[0].meaning
    if body.op != "*" or body.operands[0].free == body.operands[1].free:
        return None
    sides = []
    for side in body.operands:
        constants = [f for f in factors(side) if f.op == "constant"]
        others = [f for f in factors(side) if f.op != "constant"]
        sides.append(functools.reduce(operator.mul, others) if constants and others else side)
        scales += [("*", f) for f in constants if others]
    return (sides[0] * sides[1], scales) if scales else None


class Evaluation:
    """In float64. Constants, casts and integers that become floats are still rounded."""

    dtype = np.float64

    def __init__(self, sizes, inputs):
        self.sizes, self.inputs, self.known = sizes, inputs, {}

    def __call__(self, node):
        if node not in self.known:
            self.known[node] = self.compute(node)
        return self.known[node]

    def floats(self, x):
        return x.astype(np.float32).astype(self.dtype) if x.dtype.kind != "f" else x

    def compute(self, node):
        op = node.op
        if op == "constant":
            kind = np.int64 if isinstance(node.detail, int) else self.dtype
            return np.full((1, 1, 1), np.float32(node.detail)).astype(kind)
        if op == "index":
            shape = [-1 if each == node.detail else 1 for each in VARIABLES]
            return np.arange(self.sizes[node.detail.upper()]).reshape(shape)
        if op == "input":
            x = self.inputs[node.detail]
            return x.astype(self.dtype) if x.dtype.kind == "f" else x
        if op in REDUCTIONS:
            return self.reduce(node)
        values = [self(operand) for operand in node.operands]
        if op == "alias":
            return values[0]
        if op == "cast":
            return FORMATS[node.detail].round(values[0]).astype(self.dtype)
        if op == "/" or op in APPROXIMATE or any(x.dtype.kind == "f" for x in values):
            values = [self.floats(x) for x in values]
        if op == "where":
            return np.where(values[0] != 0, *values[1:])
        if op in ("maximum", "minimum"):
            return self.either_zero(getattr(np, op)(*values))
        return EXACT[op](*values) if op in EXACT else self.function(op, *values)

    def inside(self, reduction):
        """Which elements the reduction takes."""
        shape = self(reduction.operands[0]).shape
        return functools.reduce(np.logical_and, map(self, reduction.within), np.ones(shape, bool))

    def reduce(self, node):
        inside, axes = self.inside(node), axes_of(node.detail)
        if node.op == "sum":
            return self.either_zero(self.sum(node, inside, axes))
        x = self(node.operands[0])
        if node.op in ("max", "min"):
            if not node.within:
                return self.either_zero(getattr(x, node.op)(axes, keepdims=True))
            x = np.where(inside, x, -np.inf if node.op == "max" else np.inf)
            return self.either_zero(getattr(x, node.op)(axes, keepdims=True))
        mean = self.mean(self.floats(x), inside, axes)
        if node.op == "mean":
            return self.either_zero(mean)
        squares = np.where(inside, np.square(self.floats(x) - mean), 0)
        return self.add_up(squares, axes) / self.count(inside, axes)

    def count(self, inside, axes):
        return inside.sum(axes, keepdims=True).astype(self.dtype)

    def mean(self, x, inside, axes):
        """Constant data gives that constant."""
        low = np.where(inside, x, np.inf).min(axes, keepdims=True)
        high = np.where(inside, x, -np.inf).max(axes, keepdims=True)
        total = self.add_up(np.where(inside, x, 0), axes)
        return np.where(low == high, low, total / self.count(inside, axes))

    # What a variation does in its own way.

    def sum(self, node, inside, axes):
        return self.add_up(np.where(inside, self(node.operands[0]), 0), axes)

    def add_up(self, terms, axes):
        return terms.sum(axes, keepdims=True)

    def function(self, name, *values):
        return APPROXIMATE[name](*values)

    def either_zero(self, x):
        return x


class Variation(Evaluation):
    """In f32. The number picks the order of sums, and which way inexact results are moved."""

    dtype = np.float32

    def __init__(self, sizes, inputs, number):
        super().__init__(sizes, inputs)
        self.number, self.rng = number, np.random.default_rng(number)

    def nudges(self, shape):
        if self.number < len(NUDGES):
            return np.full(shape, NUDGES[self.number])
        return self.rng.uniform(0.4, 1, shape) * self.rng.choice([-1, 1], shape)

    def sum(self, node, inside, axes):
        body, scales = (self.number % 2 and split_scales(node)) or (node.operands[0].meaning, [])
        if body.op == "*" and self.number % 4 >= 2:
            terms = np.multiply(*(self.floats(self(x)) for x in body.operands), dtype=np.float64)
        else:
            terms = self(body)
        total = self.add_up(np.where(inside, terms, 0), axes)
        for op, scale in scales:
            total = EXACT[op](total, self.floats(self(scale)))
        return total

    def add_up(self, terms, axes):
        """A nudge of a few roundings at the size of the terms stands for all other orders."""
        terms = flattened(terms, axes)
        if self.number % 3 == 2:
            total = np.ascontiguousarray(terms).sum(-1)
        else:
            total = terms[..., :: -1 if self.number % 3 else 1].cumsum(-1)[..., -1]
        size = np.where(np.isfinite(terms), abs(terms), 0).sum(-1, dtype=np.float64)
        play = np.where(size > 0, 3 * F32.unit * size + F32.tiny, 0)
        total = total + self.nudges(total.shape) * play
        # A sum with no room may end as any of these, which a comparison would tell apart.
        overflow = (np.nan, np.inf, -np.inf)[self.number % 3]
        return np.where(size > F32.top, overflow, total).astype(np.float32)

    def function(self, name, *values):
        x = values[0].astype(np.float64)
        y = APPROXIMATE[name](x, *values[1:])
        ulps = 4 + abs(x) if name in ("exp", "sigmoid") else 4
        play = 1e-6 if name in ("sin", "cos") else np.minimum(ulps, 120) * 2 * F32.unit * abs(y)
        play = play + 2 * F32.tiny * (abs(y) > F32.tiny / 4)
        exact = (x == 0) | np.isinf(x) | np.isinf(y)
        if name == "sigmoid":
            y = np.where(np.isinf(np.exp(-values[0])), 0, y)
        return np.where(exact, y, y + self.nudges(y.shape) * play).astype(np.float32)

    def either_zero(self, x):
        """The sign of a zero from a reduction, or from a tie of two zeros, is not defined."""
        if x.dtype.kind != "f" or self.number > 1:
            return x
        return np.where(x == 0, np.float32(-0.0 if self.number else 0.0), x)
