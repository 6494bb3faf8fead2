"""A call taken apart for a framework that differentiates or traces it."""

import operator
from collections.abc import Sequence
from typing import Any

from .. import _core
from .._dtypes import find_type, type_name
from .._op import Op


class Call:
    """The runtime has already checked the names and the number of the arguments."""

    def __init__(self, op: _core.Op, arguments: tuple[Any, ...], given: dict[str, Any]) -> None:
        self.op = op if isinstance(op, Op) else Op(op, _core.Options())
        slots = self.op._slots
        self.values = [*arguments, *[None] * (len(slots.parameters) - len(arguments))]
        self.outs: list[Any] = [None] * len(slots.results)
        self.keywords: dict[str, int | str] = {}
        for name, value in given.items():
            if value is None:
                continue
            if name in slots.parameters:
                self.values[slots.parameters.index(name)] = value
            elif name == "out":
                self.outs = list(value) if isinstance(value, tuple | list) else [value]
            elif type(value) is int:
                self.keywords[name] = value
            else:
                self.keywords[name] = find_type(value) or operator.index(value)

    def bind_types_of_outs(self) -> None:
        """For a call that is to be made without `out`, which may have been all that gave a type."""
        for declared, out in zip(self.op._slots.result_types, self.outs, strict=True):
            if out is not None and not find_type(declared):
                self.keywords.setdefault(declared, type_name(out.dtype))


def functions_of(op: Op, values: Sequence[Any]) -> tuple[tuple[str, str], ...]:
    """Each function parameter that a call gives, and the function's name."""
    named = zip(op._slots.parameters, values, strict=True)
    return tuple((name, value) for name, value in named if isinstance(value, str))


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if type(returned) is tuple else () if returned is None else (returned,)


def returned(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def refuse_inout(op: Op) -> None:
    """For a call whose gradient is wanted."""
    for place in op._slots.inouts:
        name = op._slots.parameters[place]
        raise ValueError(f"'{op._name}' cannot be differentiated: '{name}' is inout")
