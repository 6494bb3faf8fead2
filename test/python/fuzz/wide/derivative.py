"""Reverse-mode derivatives of expressions, by the rules of docs/gradients.md."""

import math
from typing import NamedTuple

import numpy as np

from .evaluation import flattened
from .formats import F32, FORMATS
from .nodes import REDUCTIONS, axes_of, factors, operands_first

# Beyond this, whether a gradient overflows depends on the order of its factors.
MODERATE = 1e18


class Adjoint(NamedTuple):
    value: np.ndarray
    # The sum of the magnitudes of the terms that make up the value.
    size: np.ndarray
    # How far underflow, and rounding for the tensor cores, may move it.
    slack: np.ndarray
    # Whether any use is on the side that its guards take. If none is, the rest is exactly 0.
    live: np.ndarray


class Derivative:
    """Works in the precision of `values`. `exact` is the float64 evaluation."""

    def __init__(self, values, exact, kinds):
        self.values, self.exact, self.kinds, self.adjoints = values, exact, kinds, {}

    def of(self, root, seed):
        """The adjoint of each float input that `root` depends on, by name."""
        live = np.ones(seed.shape, bool)
        self.adjoints = {root: Adjoint(seed.astype(self.values.dtype), abs(seed), 0 * seed, live)}
        for node in reversed(operands_first(root)):
            if node in self.adjoints:
                g = self.rounded(node, self.adjoints[node])
                for operand, slope, taken in self.slopes(node):
                    self.send(operand, g, slope, taken)
        return {node.detail: g for node, g in self.adjoints.items() if node.op == "input"}

    def narrow_format(self, node):
        """That of the factors, if this is a product of 16-bit values, its sum, or a bias on it."""
        node = node.meaning
        if node.op in ("sum", "mean", "+", "-", "/"):
            return next(filter(None, map(self.narrow_format, node.operands)), None)
        kinds = [
            f.detail if f.op == "cast" else self.kinds[f.detail]
            for factor in factors(node)
            for f in (factors(factor.operands[0]) if factor.op == "/" else [factor])
            if f.op in ("cast", "input")
        ]
        narrow = [FORMATS[kind] for kind in kinds if kind in ("f16", "bf16")]
        return min(narrow) if len(narrow) > 1 and len(node.free) == 3 else None

    def rounded(self, node, g):
        narrow = self.narrow_format(node)
        if not narrow:
            return g
        slack = g.slack + narrow.unit * g.size + narrow.tiny
        return g._replace(slack=np.where(g.size > narrow.top, np.inf, slack))

    def send(self, node, g, slope, taken):
        x = self.values(node)
        if x.dtype.kind != "f" or node.op == "constant":
            return
        slope = np.asarray(slope, self.values.dtype)
        size = g.size * abs(slope)
        value = np.where((size > MODERATE) | (abs(slope) > MODERATE), np.nan, g.value * slope)
        slack = g.slack * abs(slope) + 2.0**-126 * (1 + g.size)
        live, *parts, _ = np.broadcast_arrays(g.live & taken, value, size, slack, x)
        value, size, slack = (np.where(live, part, 0) for part in parts)
        if axes := tuple(axis for axis in range(3) if x.shape[axis] < live.shape[axis]):
            value, live = self.values.add_up(value, axes), live.any(axes, keepdims=True)
            size, slack = size.sum(axes, keepdims=True), slack.sum(axes, keepdims=True)
        added = Adjoint(value, size, slack, live)
        if node in self.adjoints:
            added = Adjoint(*map(np.add, self.adjoints[node], added))
        self.adjoints[node] = added

    def slopes(self, node):
        """Each operand with its slope, and where the gradient goes to it."""
        op, operands = node.op, node.operands
        if op in REDUCTIONS:
            return [(operands[0], *self.reduction_slope(node))]
        if not operands:
            return []
        values = [self.values.floats(self.values(each)) for each in operands]
        x, y = values[0], values[-1]
        if op in ("where", "maximum", "minimum"):
            first = x != 0 if op == "where" else ~(x <= y) if op == "maximum" else ~(x >= y)
            return [(operands[-2], 1, first), (operands[-1], 1, ~first)]
        if op == "abs":
            return [(operands[0], np.sign(x), x != 0)]
        result = self.values(node)
        slopes = self.smooth_slopes(op, x, y, result)
        if op not in ("alias", "cast", "neg", "+", "-", "exp"):
            # Equal forms of a slope differ in what they make of an infinity.
            tame = (abs(x) < MODERATE) & (abs(y) < MODERATE) & (abs(result) < MODERATE)
            slopes = [np.where(tame, slope, np.nan) for slope in slopes]
        return [(each, slope, True) for each, slope in zip(operands, slopes, strict=False)]

    def smooth_slopes(self, op, x, y, result):
        """An exponent of `pow` is a constant."""
        function = self.values.function
        return {
            "alias": lambda: [1],
            "cast": lambda: [1],
            "neg": lambda: [-1],
            "+": lambda: [1, 1],
            "-": lambda: [1, -1],
            "*": lambda: [y, x],
            "/": lambda: [1 / y, -result / y],
            "sqrt": lambda: [0.5 / result],
            "rsqrt": lambda: [-0.5 * result / x],
            "exp": lambda: [result],
            "log": lambda: [1 / x],
            "pow": lambda: [y * function("pow", x, y - 1)],
            "sin": lambda: [function("cos", x)],
            "cos": lambda: [-function("sin", x)],
            "tanh": lambda: [1 - result * result],
            "sigmoid": lambda: [result * (1 - result)],
            "erf": lambda: [2 / math.sqrt(math.pi) * function("exp", -x * x)],
        }[op]()

    def reduction_slope(self, node):
        values, axes = self.values, axes_of(node.detail)
        inside, x = values.inside(node), values(node.operands[0])
        if node.op == "sum":
            return 1, inside
        if node.op == "mean":
            return 1 / values.count(inside, axes), inside
        if node.op == "var":
            return 2 * (x - values.mean(x, inside, axes)) / values.count(inside, axes), inside
        # Where rounding decides the winner, any element may be it.
        winner = first_extreme(values, node)
        unsure = (winner != first_extreme(self.exact, node)) | ~np.isfinite(values(node))
        lengths = [length if axis in axes else 1 for axis, length in enumerate(inside.shape)]
        places = np.arange(math.prod(lengths)).reshape(lengths)
        return np.where(unsure, np.nan, 1), inside & (unsure | (places == winner))


def first_extreme(values, node):
    x = values(node.operands[0])
    x = np.where(values.inside(node), x if node.op == "max" else -x, -np.inf)
    return flattened(x, axes_of(node.detail)).argmax(-1)


def allowance(g):
    """For the roundings of a gradient whose factors and terms come in another order."""
    return 32 * F32.unit * g.size + 2 * g.slack
