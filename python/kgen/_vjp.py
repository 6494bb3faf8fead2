"""Sorts the arguments of `op.vjp` into a call of one of the op's gradient ops."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from . import _core, _dtypes

_Names = tuple[str, ...]


@functools.lru_cache
def _is_integer(dtype: object) -> bool:
    return _dtypes.find_type(dtype) in _dtypes.INTEGER_TYPES


def _holds_floats(value: Any) -> bool:
    """Anything unknown counts, so that the call itself says what is wrong with it."""
    return value is not None and not _is_integer(getattr(value, "dtype", None))


def _names(keyword: str, given: Any) -> _Names:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"'{keyword}' must hold names, not {type(name).__name__}")
    return names


class Vjp:
    """The gradients of an op's inputs, given those of its results.

    The last positional arguments are the results' gradients, one for each; None stands for zeros.
    The other arguments are those of a forward call. `wrt` names the inputs whose gradients are
    returned, by default every float tensor. `saved` maps the names of f32 results to the arrays
    that the forward call returned, which are then not computed again.
    """

    def __init__(self, op: _core.Op) -> None:
        self._op = op
        self._seeds = [f"{name}.grad" for name in op._results]
        self._parameters = [(name, kind == "tensor") for name, kind, *_ in op._parameters]
        self._known: dict[tuple[_Names, _Names], _core.Op] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        op, inputs = self._choose(arguments, keywords)
        return op(*inputs, **keywords)

    def compile(self, /, *arguments: Any, **keywords: Any) -> _core.Plan:
        """Compiles for these arrays or specs, and runs nothing."""
        op, inputs = self._choose(arguments, keywords)
        return op._compile(inputs, keywords)

    def reference(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The gradients as float64 NumPy arrays, interpreted."""
        op, inputs = self._choose(arguments, keywords)
        gradients, _ = op._reference(inputs, keywords)
        return tuple(gradients) if len(gradients) > 1 else gradients[0]

    def _choose(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[_core.Op, tuple[Any, ...]]:
        """The gradient op and its positional arguments. The others go into `keywords`."""
        count = len(arguments) - len(self._seeds)
        if not 0 <= count <= len(self._parameters):
            raise TypeError(
                f"{self._op._name}.vjp takes up to {len(self._parameters)} inputs and then a "
                f"gradient for each of its {len(self._seeds)} results, but was given "
                f"{len(arguments)} arguments"
            )
        inputs, wrt, saved = (
            arguments[:count],
            keywords.pop("wrt", None),
            keywords.pop("saved", None),
        )
        if wrt is None:
            wrt = [
                name
                for place, (name, is_tensor) in enumerate(self._parameters)
                if is_tensor
                and _holds_floats(inputs[place] if place < count else keywords.get(name))
            ]
        if saved is None:
            saved = {}
        elif not isinstance(saved, Mapping):
            raise TypeError(f"'saved' must be a dict of results, not {type(saved).__name__}")
        key = _names("wrt", wrt), _names("saved", saved)
        op = self._known.get(key)
        if op is None:
            op = self._known[key] = self._op._gradient(*key)
        keywords.update(zip(self._seeds, arguments[count:], strict=True), **saved)
        return op, inputs
