"""Splits loops and tensors into digits, so that every subscript is a bare variable or a constant.

kgen fuses statements that subscript a temporary with whole variables. A reshape breaks that: one
statement writes `t[m, n]` with n < 512, and the next reads it as 8 heads of 2 halves of 32. Both
can be written with n as three digits (8, 2, 32), and one half is then a constant digit.

The *cuts* of a tensor or a loop are the strides of its digits, here 1, 32, 64 and 512. Each must
divide the next. An access carries cuts from its loops to its tensor and back, until none is new.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .sizes import Size, quotient, tidy
from .values import Access, Statement, Value

Cuts = tuple[Size, ...]


class Use(NamedTuple):
    statement: Statement
    # Tells apart equal statements.
    place: int
    value: Value
    access: Access


class Clash(Exception):
    """No digits suit both this value's accesses and the others."""

    def __init__(self, value: Value | None = None) -> None:
        self.value = value


def with_cut(cuts: Cuts, cut: Size) -> Cuts:
    if cut in cuts:
        return cuts
    for at in range(1, len(cuts)):
        if quotient(cut, cuts[at - 1]) is not None and quotient(cuts[at], cut) is not None:
            return (*cuts[:at], cut, *cuts[at:])
    raise Clash


def extents(cuts: Cuts) -> list[Size]:
    """Those of the digits, from the outermost."""
    return [quotient(cuts[at], cuts[at - 1]) for at in range(len(cuts) - 1, 0, -1)]


def whole(size: Size) -> Cuts:
    return (1,) if size == 1 else (1, size)


def subscripts(cuts: Cuts, variables: Sequence[tuple[str, Size]], offset: Size) -> list[str]:
    """For each digit from the outermost, the variable that has its stride, or a constant."""
    named = {stride: name for name, stride in variables}
    if len(named) < len(variables):
        raise Clash
    found = ["0"] * (len(cuts) - 1)
    for at, constant in _constants(cuts, offset).items():
        if cuts[at] in named:
            raise Clash
        found[at] = str(constant)
    return [named.get(cut, it) for cut, it in zip(cuts, found, strict=False)][::-1]


def _constants(cuts: Cuts, offset: Size) -> dict[int, int]:
    """The digits of an offset that are not 0, by their places from the innermost."""
    found: dict[int, int] = {}
    for at, extent in enumerate(reversed(extents(cuts))):
        if offset == 0:
            break
        if (above := quotient(offset, extent)) is not None:
            offset = above
        elif type(offset) is int and offset > 0 and type(extent) is int:
            offset, found[at] = divmod(offset, extent)
        else:
            raise Clash
    if offset != 0:
        raise Clash
    return found


class Digits:
    def __init__(self) -> None:
        # By value, or by a statement's place and a loop's.
        self._cuts: dict[object, Cuts] = {}
        self._uses: list[Use] = []

    def of_value(self, value: Value) -> Cuts:
        return self._cuts.get(value) or whole(value.count)

    def of_loop(self, statement: Statement, place: int, loop: int) -> Cuts:
        return self._cuts.get((place, loop)) or whole(statement.sizes[loop])

    def require(self, uses: Sequence[Use]) -> None:
        """Raises Clash, and then changes nothing."""
        before, everything = dict(self._cuts), [*self._uses, *uses]
        try:
            if any([self._carry(use) for use in uses]):  # noqa: C419, since each must run
                while sum(map(self._carry, everything)):
                    pass
        except Clash:
            self._cuts = before
            raise
        self._uses = everything

    def _carry(self, use: Use) -> bool:
        """Whether a loop has gained a cut, or a tensor has that others use."""
        statement, place, value, access = use
        start = cuts = self.of_value(value)
        changed = False
        try:
            for loop, stride in enumerate(access.strides):
                if stride == 0:
                    continue
                own = self.of_loop(statement, place, loop)
                for cut in own:
                    cuts = with_cut(cuts, tidy(cut * stride))
                first, last = cuts.index(stride), cuts.index(tidy(own[-1] * stride))
                if last - first + 1 > len(own):
                    inner = cuts[first : last + 1]
                    self._cuts[place, loop] = tuple(quotient(cut, stride) for cut in inner)
                    changed = True
        except Clash:
            raise Clash(value) from None
        self._cuts[value] = cuts
        return changed or cuts != start
