"""An op with every `fn` written out in place, and every function parameter settled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# `anchored(a, b)` is `a`. `b` is never computed, but its subscripts give variables their extents.
ANCHORED = "anchored"


class Access(NamedTuple):
    """An element, or with no subscripts a whole tensor or segment."""

    tensor: str
    segment: int | None = None
    subscripts: tuple[Value, ...] | None = None

    def __str__(self) -> str:
        whole = self.tensor if self.segment is None else f"{self.tensor}.{self.segment}"
        if self.subscripts is None:
            return whole
        return f"{whole}[{', '.join(map(str, self.subscripts))}]"


class Apply(NamedTuple):
    """An operator, a built-in function or a cast."""

    name: str
    operands: tuple[Value, ...]

    def __str__(self) -> str:
        if len(self.operands) == 2 and (self.name in ("and", "or") or not self.name.isidentifier()):
            return f"({self.operands[0]} {self.name} {self.operands[1]})"
        applied = f"{self.name}({', '.join(map(str, self.operands))})"
        return f"({applied})" if self.name == "not" else applied


class Binder(NamedTuple):
    """A reduction's variable. Each bound is `< <= > >=`, with the variable on its left."""

    name: str
    bounds: tuple[tuple[str, Value], ...]

    def __str__(self) -> str:
        text = self.name
        for sign, bound in self.bounds:
            # A bare name in front could be taken for the variable.
            text = f"{text} {sign} {bound}" if "<" in sign else f"0 + {bound} <{sign[1:]} {text}"
        return text


class Reduce(NamedTuple):
    name: str
    binders: tuple[Binder, ...]
    body: Value

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.binders))}: {self.body})"


# A string is a number, a variable, a size or a scalar.
Value = str | Access | Apply | Reduce


def accesses(value: Value) -> Iterator[Access]:
    """Those that `value` is computed from, but for subscripts and bounds."""
    if isinstance(value, Access):
        yield value
    elif isinstance(value, Reduce):
        yield from accesses(value.body)
    elif isinstance(value, Apply):
        for operand in value.operands[: 1 if value.name == ANCHORED else None]:
            yield from accesses(operand)


def names(value: Value) -> Iterator[str]:
    """The numbers, variables, sizes and scalars of `value`, but for those in reductions."""
    if isinstance(value, str):
        yield value
    elif not isinstance(value, Reduce):
        for part in value.operands if isinstance(value, Apply) else value.subscripts or ():
            yield from names(part)


class Axis(NamedTuple):
    """Segments end to end, each a product of sizes and constants. A `*` axis has one size."""

    segments: tuple[tuple[str, ...], ...]
    star: bool = False

    def __str__(self) -> str:
        products = (it[0] if len(it) == 1 else f"({', '.join(it)})" for it in self.segments)
        return "*" * self.star + " + ".join(products)


class Declaration(NamedTuple):
    name: str
    # "fn" for a function.
    type: str
    # None unless it is a tensor.
    shape: tuple[Axis, ...] | None
    default: Value | None

    def __str__(self) -> str:
        axes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        default = "" if self.default is None else f" = {self.default}"
        return f"{self.name}: {self.type}{axes}{default}"


class Signature(NamedTuple):
    name: str
    parameters: tuple[Declaration, ...]
    results: tuple[Declaration, ...]
    dynamic: tuple[str, ...]
    # The `sizes` clause.
    defined: tuple[tuple[str, Value], ...]


class Assignment(NamedTuple):
    target: Access
    value: Value
    # "=" or "+=".
    sign: str


class Call(NamedTuple):
    targets: tuple[Access, ...]
    callee: Definition
    # By the name of a parameter, size or type. Functions and omitted parameters are left out.
    arguments: dict[str, Value]


@dataclass(eq=False)
class Definition:
    signature: Signature
    body: list[Assignment | Call]
