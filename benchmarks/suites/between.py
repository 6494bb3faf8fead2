"""Short ops as links in a chain of a framework's kernels, which is how a model runs them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cases import Case, Function


def _linked(function: Function) -> Function:
    return lambda x, *others: function(x.neg(), *others).neg()


def between(
    cases: Callable[[str, bool], Iterable[Case]],
) -> Callable[[str, bool], Iterator[Case]]:
    """A torch kernel writes each case's first input, and another reads its result. The baseline has
    a third in the op's place, and the time of the outer two is taken off both."""

    def outer(x: Any, *_: Any) -> Any:
        return x.neg().neg()

    def linked_cases(type_name: str, backward: bool) -> Iterator[Case]:
        for case in cases(type_name, backward):
            first, *others = case.inputs
            yield dataclasses.replace(
                case,
                inputs=[first, *(dataclasses.replace(each, rotates=False) for each in others)],
                run=_linked(case.run),
                formula=_linked(case.formula),
                baseline=_linked(lambda x, *_: x.neg()),
                overhead=outer,
            )

    return linked_cases
