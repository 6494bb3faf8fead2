"""Composes a random program from the idioms of numerical code, and picks its sizes."""

import math
import random
from dataclasses import dataclass

from . import nodes
from .formats import FORMATS
from .nodes import Node, apply, constant, index

ACTIVATIONS = ["tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "relu", "erf", "exp", "sin", "cos"]


@dataclass
class Tensor:
    """One with no variables and a float type is a scalar parameter."""

    name: str
    kind: str
    variables: str
    # For floats, "positive" or nothing. For integers, "mask", "bound", "small" or "large".
    content: str = ""
    # The input whose values it nearly has.
    like: str = ""
    # For a bound, the length of its axis.
    limit: int = 0

    @property
    def scalar(self):
        return not self.variables and self.kind in FORMATS

    def declaration(self):
        axes = "" if self.scalar else f"[{', '.join(self.variables.upper())}]"
        return f"{self.name}: {self.kind}{axes}"

    def element(self):
        return self.name if self.scalar else f"{self.name}[{', '.join(self.variables)}]"


def square(x):
    return apply("square", x)


def absolute(x):
    return apply("abs", x)


class Program:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        purpose = pick.choices(["forward", "gradient", "invariant"], [62, 28, 10])[0]
        self.gradient, self.invariant = purpose == "gradient", purpose == "invariant"
        self.kind = pick.choice(list(FORMATS))
        self.inputs, self.lines, self.sizes = [], [], {}
        # The variables that reductions run over, and the bounds of some.
        self.along, self.bounds = "n", {}
        # Conditions under which inputs matter.
        self.shown = []
        self.matrices = self.centres = self.rounds_once = False
        forms = [self.rows, self.planes, self.moments, self.product, self.integers]
        weights = {"forward": [52, 12, 6, 25, 5], "gradient": [60, 12, 3, 25, 0]}
        self.root = pick.choices(forms, weights.get(purpose, [20, 5, 0, 75, 0]))[0]()
        wide = not self.rounds_once and self.chance(0.8 if self.invariant else 0.2)
        self.output = Tensor("y", "f32" if wide else self.kind, nodes.ordered(self.root.free))
        self.lines.append(f"{self.output.element()} = {self.root.text}")
        self.source = self.text()

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *forms):
        return self.random.choice(forms)()

    def declared_sizes(self):
        return sorted({v.upper() for tensor in self.inputs for v in tensor.variables})

    def shape_of(self, tensor):
        return tuple(self.sizes[v.upper()] for v in tensor.variables)

    def text(self):
        inputs = sorted(self.inputs, key=lambda tensor: tensor.scalar)
        head = f"op main({', '.join(each.declaration() for each in inputs)})"
        head += f" -> ({self.output.name}: {self.output.kind}"
        head += f"[{', '.join(self.output.variables.upper())}])"
        dynamic = [s for s in self.declared_sizes() if self.chance(0.6 if s == "M" else 0.25)]
        head += f" dynamic({', '.join(dynamic)})" * bool(dynamic)
        return head + " {\n" + "".join(f"  {line}\n" for line in self.lines) + "}\n"

    # Inputs, temporaries and reductions.

    def input(self, variables, kind=None, **more):
        tensor = Tensor(f"x{len(self.inputs)}", kind or self.kind, variables, **more)
        self.inputs.append(tensor)
        return Node("input", tensor.element(), free=frozenset(variables), detail=tensor.name)

    def beside(self, x):
        """A new input with the axes of `x`, and nearly its values if it is an input."""
        return self.input(nodes.ordered(x.free), like=x.detail if x.op == "input" else "")

    def scale(self, *choices):
        """A constant, a scalar, or a tensor over one of these sets of variables."""
        variables = self.random.choice([None, "", *choices])
        if variables is None:
            extreme = [] if self.gradient else [1e-20, 1e12, 1e-30]
            return constant(self.random.choice([0.125, 0.1, 3.0, 1.442695, *extreme]))
        kind = "f32" if not variables or self.chance(0.5) else None
        return self.input(variables, kind, content=self.random.choice(["", "positive"]))

    def epsilon(self):
        return self.random.choice([1e-5, 1e-6, 1e-12, 1e-12 if self.gradient else 1e-30])

    def let(self, x, probability=0.65):
        """Perhaps a temporary, so that what uses `x` is in a later statement."""
        if not x.operands or x.text.startswith("t_"):
            return x
        if len(x.text) < 60 and not self.chance(probability):
            return x
        element = f"t_{len(self.lines)}[{', '.join(nodes.ordered(x.free))}]"
        self.lines.append(f"{element} = {x.text}")
        return nodes.alias(element, x)

    def over(self, op, x):
        self.centres |= op == "var"
        return self.let(nodes.reduce(op, self.along, self.bounds, x))

    def bound(self, variable, probability):
        if not self.chance(probability):
            return
        if self.chance(0.2):
            self.bounds[variable] = index("m") + 1
        else:
            limit = self.sizes[variable.upper()]
            kind, variables = self.random.choice(["i32", "i64"]), self.random.choice(["", "m"])
            self.bounds[variable] = self.input(variables, kind, content="bound", limit=limit)
        self.shown.append(index(variable) < self.bounds[variable])

    def kept(self, x):
        return nodes.ordered(x.free - set(self.along))

    # Elementwise idioms.

    def activation(self, x):
        return apply(self.random.choice(ACTIVATIONS), x)

    def affine(self, x):
        last = nodes.ordered(x.free)[-1]
        return self.one_of(
            lambda: x * self.scale(last),
            lambda: x * self.scale(last) * self.scale(nodes.ordered(x.free)[0]),
            lambda: x / self.scale(last, nodes.ordered(x.free)),
            lambda: x * self.input(last) + self.input(last),
            lambda: x + self.beside(x),
            lambda: self.activation(x) * self.beside(x),
            lambda: nodes.cast(self.kind, x) * self.input(last),
        )

    def cancellation(self, x):
        def products():
            a = self.beside(x)
            return self.let(x * a, 0.3) - self.beside(x) * self.beside(a)

        difference = self.one_of(
            lambda: self.let(x / self.beside(x), 0.3) - 1,
            lambda: x - apply(self.random.choice(["tanh", "sin"]), x),
            lambda: apply("exp", x) - 1,
            lambda: constant(1) - apply(self.random.choice(["cos", "sigmoid", "erf"]), x),
            lambda: constant(1) - square(apply("tanh", x)),
            lambda: square(x) - square(self.beside(x)),
            lambda: apply("sqrt", square(x) + 1) - absolute(x),
            lambda: x - self.beside(x),
            products,
        )
        return self.singular(self.let(difference)) if self.chance(0.5) else difference

    def singular(self, x):
        positive = x if self.chance(0.5) else absolute(x)
        return self.one_of(
            lambda: apply("sqrt", positive),
            lambda: apply("sqrt", positive),
            lambda: apply("rsqrt", positive),
            lambda: apply("log", positive),
            lambda: apply("log", positive + 1),
            lambda: apply("pow", positive, self.random.choice([0.5, 1.5, -0.75, 3.0])),
            lambda: constant(1) / x,
            lambda: self.beside(x) / x,
        )

    def guarded(self, x):
        def late(name, *operands):
            return self.let(apply(name, *operands), 0.8)

        return self.one_of(
            lambda: apply("where", x > 0, late(self.random.choice(["log", "sqrt", "rsqrt"]), x), 0),
            lambda: apply("where", x > 0, x * late("log", x), 0),
            lambda: apply("where", absolute(x) > 0, late("/", self.beside(x), x), 1),
            lambda: apply("where", absolute(x) > 0, late("/", apply("sin", x), x), 1),
            lambda: apply("where", x > 20, x, late("log", late("exp", x) + 1)),
            lambda: apply("where", x > 0, x, late("exp", x) - 1),
            lambda: apply("maximum", late("log", absolute(x)), -100),
            lambda: apply("maximum", late("sqrt", absolute(x)), self.epsilon()),
            lambda: apply("minimum", late("/", 1, absolute(x)), 1000),
            lambda: apply("minimum", late("exp", x), 50),
            lambda: apply("log", apply("maximum", x, self.epsilon())),
        )

    def masked(self, x, other=0):
        keep = self.input(nodes.ordered(x.free), self.random.choice(["i8", "i32"]), content="mask")
        self.shown.append(keep)
        return apply("where", keep, x, other)

    def elementwise(self, x):
        forms = [self.activation, self.affine, self.cancellation, self.guarded, self.singular]
        return self.random.choices([*forms, self.masked], [3, 4, 4, 4, 1, 1])[0](x)

    # Idioms that reduce. Those that end in `_of` drop the reduced axes.

    def logits(self, x):
        z = x * self.scale(self.kept(x)) if self.chance(0.7) else x
        return self.let(self.masked(z, -math.inf) if self.chance(0.2) else z)

    def softmax(self, x):
        z = self.logits(x)
        shifted = self.let(z - self.over("max", z), 0.3)
        e = self.let(apply("exp", shifted))
        return self.one_of(
            lambda: e / self.over("sum", e),
            lambda: e * self.let(constant(1) / self.over("sum", e)),
            lambda: shifted - apply("log", self.over("sum", e)),
            lambda: e,
        )

    def normalized(self, x):
        def centred():
            return x - self.over("mean", x)

        def ranged():
            low = self.over("min", x)
            return (x - low) / apply("maximum", self.over("max", x) - low, self.epsilon())

        return self.one_of(
            lambda: centred() * apply("rsqrt", self.over("var", x) + self.epsilon()),
            lambda: centred() / (self.let(apply("sqrt", self.over("var", x))) + self.epsilon()),
            lambda: x * self.let(apply("rsqrt", self.over("mean", square(x)) + self.epsilon())),
            lambda: x / apply("maximum", self.let(self.norm_of(x), 0.8), self.epsilon()),
            lambda: x / apply("maximum", self.over("max", absolute(x)), self.epsilon()),
            lambda: x / self.over("sum", absolute(x)),
            centred,
            ranged,
        )

    def from_extreme(self, x):
        size = self.let(absolute(x), 0.3)
        z = self.let(x * self.scale(self.kept(x))) if self.chance(0.4) else size
        gap = self.one_of(
            lambda: size / self.over("min", size) - 1,
            lambda: constant(1) - size / self.over("max", size),
            lambda: self.over("max", z) - z,
            lambda: z - self.over("min", z),
        )
        return self.singular(self.let(gap)) if self.chance(0.7) else gap

    def norm_of(self, x):
        if self.chance(0.5):
            return apply("sqrt", self.over("sum", square(x)))
        peak = self.let(apply("maximum", self.over("max", absolute(x)), self.epsilon()))
        if self.chance(0.4):
            return apply("sqrt", self.over("sum", square(x / peak))) * peak
        inverse = self.let(constant(1) / peak)
        return apply("sqrt", self.over("sum", square(x * inverse))) / inverse

    def scaled_sum_of(self, x):
        def scale():
            return self.scale(self.kept(x))

        terms = self.one_of(
            lambda: x * scale(),
            lambda: x / scale(),
            lambda: x * scale() * scale(),
            lambda: (x * scale()) * (self.beside(x) * scale()),
            lambda: x * self.input(self.along) * scale(),
            lambda: square(x * scale()),
            lambda: square(x - self.beside(x)),
        )
        return self.over(self.random.choice(["sum", "sum", "mean"]), terms)

    def log_sum_exp_of(self, x):
        z = self.logits(x)
        peak = self.over("max", z)
        return peak + apply("log", self.over("sum", apply("exp", z - peak)))

    def statistic_of(self, x):
        return self.over(self.random.choice(["var", "var", "mean", *nodes.REDUCTIONS]), x)

    # Whole programs.

    def steps(self, x, *counts):
        for _ in range(self.random.choice(counts)):
            forms = [self.elementwise, self.softmax, self.normalized, self.from_extreme]
            x = self.let(self.random.choices(forms, [10, 3, 4, 2])[0](x))
        return x

    def finish(self, x, reduces):
        if x.op == "input" or self.chance(reduces):
            forms = [self.statistic_of, self.scaled_sum_of, self.norm_of, self.log_sum_exp_of]
            x = self.random.choices(forms, [4 * len(self.along) ** 2, 4, 3, 1])[0](x)
            return self.elementwise(x) if self.chance(0.25) else x
        for variable in self.along:
            if variable in self.bounds and (self.gradient or self.chance(0.6)):
                x = apply("where", index(variable) < self.bounds[variable], x, 0)
        return x

    def row_count(self):
        return self.random.choice([8, 16, 24, 40, 72] if self.invariant else [3, 5, 8, 16, 17, 24])

    def rows(self):
        self.sizes["M"] = self.row_count()
        self.sizes["N"] = self.random.choice([2, 3, 8, 16, 17, 32, 64, 72, 130, 256, 520])
        if not self.invariant and self.chance(0.1):
            self.sizes, self.along = {"M": self.sizes["N"], "N": self.sizes["M"]}, "m"
        else:
            self.bound("n", 0.3)
        return self.finish(self.steps(self.input("mn"), 0, 1, 1, 1, 2, 2, 3), 0.3)

    def planes(self):
        self.along, self.sizes["M"] = "nk", self.random.choice([3, 4, 6])
        for variable in self.along:
            self.sizes[variable.upper()] = self.random.choice([2, 5, 8, 16, 33, 50])
            self.bound(variable, 0.65)
        return self.finish(self.steps(self.input("mnk"), 0, 0, 1, 1, 2), 0.6)

    def moments(self):
        """Of padded images, which are large enough that some threads meet only the padding."""
        self.along, self.sizes["M"] = "nk", 3
        self.kind = self.random.choice([self.kind, "f32"])
        for variable in self.along:
            self.sizes[variable.upper()] = self.random.choice([12, 40, 64, 100])
            self.bound(variable, 0.9)
        x = self.input("mnk")
        variance = self.over("var", x)
        if self.chance(0.7):
            return variance
        return self.finish((x - self.over("mean", x)) * apply("rsqrt", variance + 1e-5), 0)

    def product(self):
        pick, self.matrices, self.along = self.random, True, "k"
        self.sizes = {"M": self.row_count(), "N": pick.choice([8, 9, 16, 24])}
        self.sizes["K"] = pick.choice([8, 16, 32, 33, 64, 80, 128])
        self.bound("k", 0.25)
        a, b = self.input("mk"), self.input(pick.choice(["kn", "nk"]))
        if self.chance(0.15):
            z = self.logits(a)
            e = self.let(apply("exp", z - self.over("max", z)))
            x = self.over("sum", e * b) / self.over("sum", e)
        else:
            if self.chance(0.2):
                a = self.steps(a, 1)
                a = nodes.cast(self.kind, a) if self.chance(0.6) else a
            terms = self.one_of(
                *[lambda: a * b] * (8 if self.invariant else 2),
                lambda: a * b * self.scale("m", "n"),
                lambda: a * b * self.scale("m") * self.scale("n"),
                lambda: (a * self.scale("m", "k")) * b,
                lambda: (a * self.scale("m")) * (b * self.scale("n")),
                lambda: (a / self.scale("m")) * b,
            )
            x = self.over("sum", terms)
        self.along = "n"
        return self.finish(self.steps(x, 0, 0, 1), 0.1)

    def integers(self):
        """An integer is rounded once on its way to a float, so the result is known to the bit."""
        self.sizes = {"M": self.random.choice([3, 16]), "N": self.random.choice([5, 16, 72])}
        self.rounds_once, kind = True, self.random.choice(["i32", "i64"])
        x = self.input("mn", kind, content="large")
        x = self.one_of(
            lambda: x,
            lambda: -x,
            lambda: x + self.input("n", "i32", content="small"),
            lambda: self.over(self.random.choice(["max", "min"]), x),
            lambda: self.masked(x),
        )
        return nodes.cast(self.kind, self.let(x)) if self.chance(0.4) else self.let(x)
