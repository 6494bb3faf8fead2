"""Compiles the op that a function would call, and runs nothing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from cases import Function, Tensors

import kgen


class _CompiledError(Exception):
    """Leaves a call once its op is compiled, with the plan."""


def _intercept(op: Any, /, *arguments: Any, **keywords: Any) -> None:
    raise _CompiledError(op.compile(*arguments, **keywords))


def _plan_of(function: Function, inputs: Tensors, options: dict[str, Any]) -> Any:
    try:
        with kgen.options(**options):
            function(*inputs)
    except _CompiledError as compiled:
        return compiled.args[0]
    raise RuntimeError("the function calls no op")


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[Function, Tensors, dict[str, Any]], Any]]:
    """Gives `plan_of(function, inputs, options)`. Meanwhile no thread can run an op."""
    # The functions of kgen.ops have no `compile`, so their ops' calls are turned into one.
    op = kgen.jit("op copy(x: T[N]) -> (y: T[N]) { y[n] = x[n] }")
    with (
        mock.patch.object(type(op), "__call__", _intercept),
        mock.patch.object(type(op.vjp), "__call__", _intercept),
    ):
        yield _plan_of
