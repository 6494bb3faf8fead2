"""The tangents and the gradients of a call, even of a call that is itself a gradient.

With J for an op's Jacobian, its gradient is g(x, seed) = J(x)' seed, and its tangent is
t(x, v) = J(x) v. So g changes with `seed` by t, and with `x` by the gradient of t.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._op import Op, jit, through
from .._syntax.reader import definition_of, signature_of
from .._syntax.tangent import has_tangent, tangent_text
from .calls import functions_of

# Runs an op on a value for each parameter, and gives its results.
Runner = Callable[[Op, Sequence[Any], dict[str, Any]], Sequence[Any]]


@functools.lru_cache(maxsize=256)
def _tangent_op(op: Op, functions: tuple[tuple[str, str], ...], varied: tuple[str, ...]) -> Op:
    text = tangent_text(definition_of(op._text.decode(), functions), varied)
    try:
        made = jit(text)
    except _core.CompileError as error:
        cause = str(error).splitlines()[0].split(": ", 1)[-1]
        raise ValueError(f"the tangent of '{op._name}' is beyond the language: {cause}") from None
    # A config is the schedule of other kernels.
    return made.with_options(**op._own_options() | {"config": None})


def _spread(found: Sequence[Any], places: Sequence[bool]) -> list[Any]:
    rest = iter(found)
    return [next(rest) if flag else None for flag in places]


def _given(values: Sequence[Any]) -> list[bool]:
    return [it is not None for it in values]


class Point(NamedTuple):
    """A call to differentiate. In its methods' lists, None stands for zeros."""

    op: Op
    values: Sequence[Any]
    keywords: dict[str, Any]
    run: Runner

    def gradients(
        self, wanted: Sequence[bool], seeds: Sequence[Any], saved: Sequence[Any] = ()
    ) -> list[Any]:
        """One for each parameter, from a seed for each result."""
        plain = self.op._plain or self.op
        if not any(wanted) or not any(_given(seeds)):
            return [None] * len(wanted)
        if plain._forward is not None:
            return self._gradients_of_gradient(plain._forward, wanted, seeds)
        vjp = through(plain._derivative_for(tuple(wanted), bool(saved)), self.op._views)
        return _spread(self.run(vjp, [*self.values, *seeds, *saved], self.keywords), wanted)

    def tangents(self, directions: Sequence[Any]) -> list[Any]:
        """One for each result, from a direction for each parameter."""
        plain, count = self.op._plain or self.op, len(self.op._slots.results)
        if not any(_given(directions)):
            return [None] * count
        if plain._forward is not None:
            return self._tangents_of_gradient(plain._forward, directions)
        moved = self._moved(directions)
        return _spread(self.run(moved.op, moved.values, self.keywords)[count:], self._varying())

    def _varying(self) -> list[bool]:
        """Which results have tangents."""
        return list(map(has_tangent, signature_of(self.op._text.decode()).results))

    def _kept(self) -> list[bool]:
        """Which parameters the tangent op has too."""
        return [kind != "fn" for _, kind, *_ in self.op._parameters]

    def _moved(self, directions: Sequence[Any]) -> "Point":
        """The call of the tangent op."""
        names = self.op._slots.parameters
        varied = {name: it for name, it in zip(names, directions, strict=True) if it is not None}
        functions = functions_of(self.op, self.values)
        op = _tangent_op(self.op._plain or self.op, functions, tuple(varied))
        values = [value for value, kept in zip(self.values, self._kept(), strict=True) if kept]
        return self._replace(op=through(op, self.op._views), values=[*values, *varied.values()])

    def _curvature(
        self, wanted: Sequence[bool], seeds: Sequence[Any], directions: Sequence[Any]
    ) -> list[Any]:
        """The gradients of the dot product of `seeds` and the tangents along `directions`."""
        if not any(wanted) or not any(_given(directions)):
            return [None] * len(wanted)
        moved, kept = self._moved(directions), self._kept()
        flags = [flag for flag, keeps in zip(wanted, kept, strict=True) if keeps]
        flags += [False] * (len(moved.values) - len(flags))
        last = [seed for seed, varies in zip(seeds, self._varying(), strict=True) if varies]
        return _spread(moved.gradients(flags, [None] * len(seeds) + last), kept)

    def _undone(self, forward: Op) -> tuple["Point", Sequence[Any], list[int]]:
        """For a gradient: the forward call, its seeds, and the parameter that each result is for.

        The saved results that follow the seeds only spare work, so nothing flows through them.
        """
        names, results = forward._slots.parameters, forward._slots.results
        point = self._replace(op=through(forward, self.op._views), values=self.values[: len(names)])
        places = [names.index(it.removesuffix(".grad")) for it in self.op._slots.results]
        return point, self.values[len(names) :][: len(results)], places

    def _gradients_of_gradient(
        self, forward: Op, wanted: Sequence[bool], outer: Sequence[Any]
    ) -> list[Any]:
        point, seeds, places = self._undone(forward)
        count, by_place = len(point.values), dict(zip(places, outer, strict=True))
        directions = [by_place.get(place) for place in range(count)]
        found = point._curvature(wanted[:count], seeds, directions)
        if any(wanted[count:][: len(seeds)]):
            pairs = zip(point.tangents(directions), wanted[count:], strict=False)
            found += [tangent if flag else None for tangent, flag in pairs]
        return found + [None] * (len(wanted) - len(found))

    def _tangents_of_gradient(self, forward: Op, directions: Sequence[Any]) -> list[Any]:
        point, seeds, places = self._undone(forward)
        count = len(point.values)
        wanted = [place in places for place in range(count)]
        one = point._curvature(wanted, seeds, directions[:count])
        other = point.gradients(wanted, directions[count:][: len(seeds)])
        pairs = ((one[place], other[place]) for place in places)
        return [b if a is None else a if b is None else a + b for a, b in pairs]
