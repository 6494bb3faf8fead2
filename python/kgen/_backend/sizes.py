"""Sizes, strides and offsets: integers, or sympy expressions in a graph's symbols."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

Size = Any
Sizes = tuple[Size, ...]


class Unsupported(Exception):
    """Says why an operation stays with torch."""


def tidy(size: Size) -> Size:
    """An int where it can be, and otherwise in the one form that equal products have."""
    return size if type(size) is int else _factored(size)


@functools.lru_cache(maxsize=4096)
def _factored(size: Any) -> Size:
    return int(size) if size.is_number else sympy.factor(size)


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


@functools.lru_cache(maxsize=1 << 16)
def quotient(whole: Size, part: Size) -> Size | None:
    """None unless `part` divides `whole` whatever the symbols are."""
    if type(whole) is int and type(part) is int:
        return None if whole % part else whole // part
    above, below = sympy.fraction(sympy.together(sympy.sympify(whole) / part))
    return tidy(above) if below == 1 else None


def hint(size: Size) -> int:
    """Its value in the call that is being compiled."""
    return size if type(size) is int else _hint(size)


@functools.lru_cache(maxsize=4096)
def _hint(size: Any) -> int:
    return int(size.subs({it: int(it.name.rpartition("_")[2]) for it in size.free_symbols}))


def in_python(size: Size) -> str:
    return str(size) if type(size) is int else str(PythonPrinter().doprint(size))


def row_major(sizes: Sequence[Size]) -> Sizes:
    return tuple(product(sizes[axis + 1 :]) for axis in range(len(sizes)))


def is_dense(sizes: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether some order of the axes is row-major."""
    axes = [it for it in zip(sizes, strides, strict=True) if it[0] != 1]
    axes.sort(key=lambda it: -hint(it[1]))
    return row_major([size for size, _ in axes]) == tuple(stride for _, stride in axes)


class Symbols:
    """Those that a graph's arguments give. Each is renamed to end in its present value."""

    def __init__(self) -> None:
        self._renamed: dict[Any, Any] = {}
        # Python that defines each.
        self.definitions: list[str] = []

    def bind(self, size: Any, source: str) -> None:
        if not isinstance(size, torch.SymInt) or size.node.hint is None:
            return
        symbol = size.node.expr
        if symbol.is_Symbol and symbol not in self._renamed and size.node.hint >= 0:
            name = f"{symbol.name}_{size.node.hint}"
            self._renamed[symbol] = sympy.Symbol(name, **symbol.assumptions0)
            self.definitions.append(f"{name} = {source}")

    def read(self, size: Any) -> Size:
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = size.node.expr
        if not expression.free_symbols <= self._renamed.keys():
            raise Unsupported("a size depends on data")
        return tidy(expression.xreplace(self._renamed))
