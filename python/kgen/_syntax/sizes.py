"""Works out an op's sizes from its tensors' extents, which may be a tracer's symbols.

It only does arithmetic on them. What must be equal is handed back, for the caller to check.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .tree import Apply, Axis, Value

# An axis of a call: for each segment, the extent of each factor.
Span = list[list[Any]]


def length(span: Span) -> Any:
    """A span of one factor gives that very object."""
    return functools.reduce(operator.add, (functools.reduce(operator.mul, it) for it in span))


_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


class Sizes:
    def __init__(self, given: Mapping[str, Any]) -> None:
        # A `*` size has a list of extents.
        self.values: dict[str, Any] = dict(given)
        # Pairs of an axis as it was passed and as it is declared.
        self.equal: list[tuple[Span, Span]] = []

    def evaluate(self, value: Value) -> Any:
        """None unless it is made of known sizes, and divides by none that is 0."""
        if isinstance(value, str):
            found = int(value) if value.lstrip("-").isdigit() else self.values.get(value)
            return math.prod(found) if isinstance(found, list) else found
        if not isinstance(value, Apply) or value.name not in _OPERATORS:
            return None
        a, b = [0, *map(self.evaluate, value.operands)][-2:]
        if a is None or b is None or (value.name == "//" and isinstance(b, int) and b == 0):
            return None
        return _OPERATORS[value.name](a, b)

    def solve(
        self,
        tensors: Iterable[tuple[Sequence[Axis], Sequence[Span]]],
        defined: Iterable[tuple[str, Value]],
    ) -> None:
        """Takes the declared and the passed axes of each tensor, and the `sizes` clause."""
        pending = []
        for declared, passed in tensors:
            count, spans = len(passed) - len(declared) + 1, iter(passed)
            for axis in declared:
                if not axis.star:
                    pending += [(axis, span) for span in [next(spans, None)] if span]
                    continue
                taken = [next(spans) for _ in range(count)]
                known = self.values.setdefault(axis.segments[0][0], list(map(length, taken)))
                self.equal += [(span, [[it]]) for span, it in zip(taken, known, strict=False)]
        # Plain axes go first, so that nothing is divided out that an extent gives as it is.
        pending.sort(key=lambda it: sum(map(len, it[0].segments)))
        undefined = list(defined)
        while count := len(pending) + len(undefined):
            pending = [it for it in pending if not self._settle(*it)]
            undefined = [it for it in undefined if not self._define(*it)]
            if len(pending) + len(undefined) == count:
                return

    def _define(self, name: str, value: Value) -> bool:
        if (found := self.evaluate(value)) is None:
            return False
        self.equal.append(([[found]], [[self.values.setdefault(name, found)]]))
        return True

    def spans(self, declared: Sequence[Axis]) -> list[Span] | None:
        """None if a size is open."""
        if any(self._open(axis) for axis in declared):
            return None
        found: list[Span] = []
        for axis in declared:
            span = self._span(axis)
            found += [[[it]] for it in span[0][0]] if axis.star else [span]
        return found

    def _open(self, axis: Axis) -> list[str]:
        names = (name for segment in axis.segments for name in segment)
        return [name for name in names if not name.isdigit() and name not in self.values]

    def _span(self, axis: Axis, unknown: int = 0) -> Span:
        return [
            [int(it) if it.isdigit() else self.values.get(it, unknown) for it in segment]
            for segment in axis.segments
        ]

    def _settle(self, axis: Axis, span: Span) -> bool:
        unknown = set(self._open(axis))
        alike = list(map(len, axis.segments)) == list(map(len, span))
        if alike and (len(unknown) > 1 or len(span[0]) == len(span) == 1):
            for names, extents in zip(axis.segments, span, strict=True):
                self.values |= {a: b for a, b in zip(names, extents, strict=True) if a in unknown}
        elif len(unknown) > 1:
            return False
        elif unknown:
            rest = length(self._span(axis, 0))
            step = length(self._span(axis, 1)) - rest
            if type(step) is int and step == 0:
                return False
            self.values[unknown.pop()] = (length(span) - rest) // step
        self.equal.append((span, self._span(axis)))
        return True
