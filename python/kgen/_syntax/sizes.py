"""Works out an op's sizes from its tensors' extents, which may be a tracer's symbols.

It only does arithmetic on them. What must be equal is handed back, for the caller to check.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .tree import Axis

# An axis of a call: for each segment, the extent of each factor.
Span = list[list[Any]]


def length(span: Span) -> Any:
    """A span of one factor gives that very object."""
    return functools.reduce(operator.add, (functools.reduce(operator.mul, it) for it in span))


class Sizes:
    def __init__(self, given: Mapping[str, Any]) -> None:
        # A `*` size has a list of extents.
        self.values: dict[str, Any] = dict(given)
        # Pairs of an axis as it was passed and as it is declared.
        self.equal: list[tuple[Span, Span]] = []

    def solve(self, tensors: Iterable[tuple[Sequence[Axis], Sequence[Span]]]) -> None:
        """Takes the declared and the passed axes of each tensor."""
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
        while pending:
            left = [it for it in pending if not self._settle(*it)]
            if len(left) == len(pending):
                return
            pending = left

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
