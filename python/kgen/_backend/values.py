"""A graph as kgen sees it: blocks of memory, and the statements or torch calls that fill them.

torch's views need no translation. Whatever chain of them leads to a tensor, tracing has found its
sizes, strides and offset in the block that it views. So a statement is a box of loops, and each of
its accesses is a stride for each loop. A block keeps the layout that it was traced with, whether or
not it is ever stored.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .sizes import Size, Sizes, hint, product, quotient, tidy


class Kind(enum.Enum):
    GIVEN = "an argument of the graph, or a result of torch's"
    MAP = "elementwise work"
    REDUCTION = "a reduction"
    SCAN = "all the prefixes of a sum"
    SCATTER = "sums at subscripts that are read from a tensor"
    GEMM = "a GEMM"
    ATTENTION = "attention"
    SCORES = "a step of attention, which is never stored"


@dataclass(eq=False)
class Value:
    # The node of the graph that it comes from, and a name for it in Python.
    node: Any
    name: str
    kind: Kind = Kind.GIVEN
    # The language's name for its type, if kgen can read it.
    type: str | None = None
    device: Any = None
    # Its elements, if they are dense, and the bytes that they take in this call.
    count: Size | None = None
    bytes: int = 0
    # The sizes and strides of the tensor that holds it.
    held: tuple[Sizes, Sizes] | None = None
    statements: tuple[Statement, ...] = ()
    # Whether it is rounded to its type even where it is not stored.
    rounds: bool = False
    # If each row is zeros but for one element: that element, and the row's length.
    one_hot: tuple[Any, Size] | None = None

    def reads(self) -> Iterator[Access]:
        """Those of other values."""
        return (it for each in self.statements for it in each.reads if it.value is not None)


class View(NamedTuple):
    """With no value, each element is its own offset."""

    value: Value | None
    sizes: Sizes
    strides: Sizes
    offset: Size = 0

    def pick(self, axes: Sequence[int | None], sizes: Sequence[Size]) -> View:
        """With these of its axes. None, or an axis of one element, is broadcast."""
        strides = [0 if at is None or self.sizes[at] == 1 else self.strides[at] for at in axes]
        return View(self.value, tuple(sizes), tuple(strides), self.offset)

    def broadcast(self, sizes: Sequence[Size]) -> View:
        missing = len(sizes) - len(self.sizes)
        return self.pick([*[None] * missing, *range(len(self.sizes))], sizes)

    def access(self, **fields: Any) -> Access:
        return Access(self.value, self.strides, self.offset, **fields)


class Lookup(NamedTuple):
    """An axis whose subscript is an earlier read of the statement."""

    read: int
    size: Size
    stride: Size
    # Whether that read is a position that stays near this axis, and not an element of a tensor.
    is_window: bool = False


@dataclass(frozen=True)
class Access:
    value: Value | None
    strides: Sizes
    offset: Size = 0
    lookups: tuple[Lookup, ...] = ()
    # Whether the value must come from memory, as a GEMM's operand must.
    from_memory: bool = False
    # The type of the scalar parameter that it is, if the value is a number on the host.
    scalar: str | None = None


@dataclass(frozen=True)
class Statement:
    """`formula` has `{0}` for the first read and so on, and `{over}` for the reduced loops."""

    sizes: Sizes
    kept: int
    write: Access
    formula: str
    reads: tuple[Access, ...]

    def simplified(self) -> Statement:
        """With the fewest loops, and the kept ones in the order of memory."""
        accesses = (self.write, *self.reads)
        order = sorted(range(self.kept), key=lambda at: -hint(self.write.strides[at]))
        reduced = list(range(self.kept, len(self.sizes)))
        if "argm" not in self.formula:
            reduced.sort(key=lambda at: -hint(self.reads[0].strides[at]))
        loops: list[tuple[Size, list[Size]]] = []
        for axes in (order, reduced):
            kept = len(loops)
            for at in axes:
                size, strides = self.sizes[at], [it.strides[at] for it in accesses]
                if size == 1:
                    continue
                if len(loops) > kept and loops[-1][1] == [tidy(it * size) for it in strides]:
                    size = tidy(size * loops.pop()[0])
                loops.append((size, strides))
        write, *reads = (
            replace(it, strides=tuple(strides[at] for _, strides in loops))
            for at, it in enumerate(accesses)
        )
        return Statement(tuple(size for size, _ in loops), kept, write, self.formula, tuple(reads))


def operands_at(view: View) -> list[View] | None:
    """What the elementwise value under `view` reads for those elements, if strides can say it."""
    value = view.value
    if value is None or value.kind is not Kind.MAP or len(value.statements) != 1:
        return None
    (made,) = value.statements
    if any(it.lookups for it in made.reads) or (view.offset != 0 and type(view.offset) is not int):
        return None
    loops = list(zip(made.sizes, made.write.strides, strict=True))
    if view.offset and type(product(made.sizes)) is not int:
        return None
    starts = [view.offset // step % size if view.offset else 0 for size, step in loops]
    # For each axis of the view, the loop that it runs along and by what steps.
    moves: list[tuple[int, Size]] = []
    reach = list(starts)
    for size, stride in zip(view.sizes, view.strides, strict=True):
        if size == 1 or stride == 0:
            moves.append((-1, 0))
            continue
        fits = ((at, quotient(stride, step)) for at, (_, step) in enumerate(loops))
        at, by = next((it for it in fits if it[1] is not None), (-1, None))
        if by is None:
            return None
        moves.append((at, by))
        reach[at] += by * (size - 1)
    for last, (size, _) in zip(reach, loops, strict=True):
        room = tidy(size - 1 - last)
        if type(room) is not int or room < 0:
            return None
    return [
        View(
            it.value,
            view.sizes,
            tuple(tidy(it.strides[at] * by) if by != 0 else 0 for at, by in moves),
            tidy(it.offset + sum(a * b for a, b in zip(starts, it.strides, strict=True))),
        )
        for it in made.reads
    ]


def through_copies(view: View) -> View:
    """The same elements, where they were before they were copied."""
    while view.value is not None and len(view.value.statements) == 1:
        (made,) = view.value.statements
        source = made.reads[0].value if made.formula == "{0}" else None
        if source is None or source.type != view.value.type or made.reads[0].scalar:
            break
        if not (found := operands_at(view)):
            break
        view = found[0]
    return view


def in_memory(view: View) -> Access:
    """An operand of tensor cores. It skips copies, unless they change its contiguous axis."""
    found = through_copies(view)
    pairs = zip(view.sizes, view.strides, found.strides, strict=True)
    is_alike = any(size != 1 and a == b == 1 for size, a, b in pairs)
    return (found if is_alike else view).access(from_memory=True)


@dataclass(eq=False)
class TorchCall:
    """A node that stays with torch. Its arguments have views and values in place of nodes."""

    node: Any
    reason: str
    result: Value
    arguments: Any
    keywords: Any
    inputs: list[Value] = field(default_factory=list)
