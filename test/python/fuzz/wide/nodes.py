"""Expressions, and their text.

There are three index variables, `m`, `n` and `k`, over the sizes `M`, `N` and `K`. A reduction
hides the outer variable of its name, so any value is an array of three axes, some of length 1.
"""

import math
from dataclasses import dataclass, field

VARIABLES = "mnk"
INFIX = ("+", "-", "*", "/", "<", ">")
REDUCTIONS = ("sum", "mean", "var", "max", "min")


@dataclass(eq=False)
class Node:
    op: str
    text: str
    operands: tuple = ()
    # The variables that it depends on.
    free: frozenset = frozenset()
    # A constant's value, the name of an input, a cast's type, or the variables of a reduction.
    detail: object = None
    # For a reduction, the conditions that its elements meet.
    within: list = field(default_factory=list)

    def __add__(self, other):
        return apply("+", self, other)

    def __sub__(self, other):
        return apply("-", self, other)

    def __mul__(self, other):
        return apply("*", self, other)

    def __truediv__(self, other):
        return apply("/", self, other)

    def __lt__(self, other):
        return apply("<", self, other)

    def __gt__(self, other):
        return apply(">", self, other)

    def __neg__(self):
        return Node("neg", f"(-{self.text})", (self,), self.free)

    @property
    def meaning(self):
        """What a temporary or a built-in function stands for."""
        return self.operands[0].meaning if self.op == "alias" else self


def ordered(variables):
    return "".join(each for each in VARIABLES if each in variables)


def axes_of(variables):
    return tuple(map(VARIABLES.index, ordered(variables)))


def constant(value):
    return Node("constant", repr(value), detail=value)


def index(variable):
    return Node("index", variable, free=frozenset(variable), detail=variable)


def alias(text, x):
    return Node("alias", text, (x,), x.free)


def cast(kind, x):
    return Node("cast", f"{kind}({x.text})", (x,), x.free, kind)


def gelu_tanh(x):
    return x * apply("sigmoid", x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))


COMPOSED = {
    "square": lambda x: x * x,
    "relu": lambda x: apply("maximum", x, 0.0),
    "silu": lambda x: x * apply("sigmoid", x),
    "gelu": lambda x: x * ((apply("erf", x * math.sqrt(0.5)) + 1.0) * 0.5),
    "gelu_tanh": gelu_tanh,
}


def apply(op, *operands):
    operands = tuple(x if isinstance(x, Node) else constant(x) for x in operands)
    texts = [x.text for x in operands]
    text = f"({f' {op} '.join(texts)})" if op in INFIX else f"{op}({', '.join(texts)})"
    if op in COMPOSED:
        return alias(text, COMPOSED[op](*operands))
    return Node(op, text, operands, frozenset().union(*(x.free for x in operands)))


def reduce(op, variables, bounds, x):
    header = ", ".join(f"{v} < {bounds[v].text}" if v in bounds else v for v in variables)
    within = [index(v) < bounds[v] for v in variables if v in bounds]
    free = x.free.union(*(each.free for each in within)) - set(variables)
    return Node(op, f"{op}({header}: {x.text})", (x,), free, variables, within)


def factors(x):
    x = x.meaning
    return [f for operand in x.operands for f in factors(operand)] if x.op == "*" else [x]


def operands_first(root):
    """Each node under `root`, once."""
    seen = {}

    def visit(node):
        if node not in seen:
            for operand in node.operands:
                visit(operand)
            seen[node] = None

    visit(root)
    return list(seen)
