"""Wraps the functions of kgen.ops, so that a repeated call on torch tensors skips their Python.

python/src/Shortcut.cpp remembers the call of an op that each function ends in.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .. import _core
from .._adapters import Chosen, Placeholder
from .._dynamo import by_key

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _NeededEachTime(Exception):
    pass


def never_skip(array: Any) -> None:
    """For a function that does more with such arguments than return what its op gives."""
    if isinstance(array, Placeholder):
        raise _NeededEachTime


class Shortcut(_core.Shortcut):
    def __init__(self, function: Callable[..., Any], autocasts: bool) -> None:
        super().__init__(function, autocasts)
        self._function, self._name = function, function.__name__
        functools.update_wrapper(self, function)
        by_key[self._name] = self

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # Only torch.compile comes here, and it is to record the function rather than read it.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from .._dynamo.graph import call

            return call(self._name, *arguments, **keywords)
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"<function kgen.ops.{self._name}>"

    def _learn(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The op, its arguments and keywords, and the slot that each of the tensors goes to."""
        values = [
            Placeholder(tuple(value.shape), value.dtype, at) if hasattr(value, "shape") else value
            for at, value in enumerate((*arguments, *keywords.values()))
        ]
        count = len(arguments)
        try:
            self._function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        except Chosen as chosen:
            op, positional, named = chosen.args
            slots = [*enumerate(positional), (len(op._parameters), named.get("out"))]
            moves = [(slot, it.source) for slot, it in slots if isinstance(it, Placeholder)]
            return op, positional, named, moves
        except (TypeError, ValueError, _NeededEachTime):
            pass  # The real call reports a mistake, in terms of the real arguments.
        return None


Shortcut._skip_python_call(Shortcut)


def library_function(function: _Function) -> _Function:
    return cast(_Function, Shortcut(function, False))


def library_gemm(function: _Function) -> _Function:
    """For a function that autocast affects."""
    return cast(_Function, Shortcut(function, True))
