"""Compiles the op that a function would call, and runs nothing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from cases import Case, Function, Tensors

import kgen


class _InterceptedError(Exception):
    """Leaves a call, with what was made of it."""


def _outcome(function: Function, inputs: Tensors, options: dict[str, Any]) -> Any:
    try:
        with kgen.options(**options):
            function(*inputs)
    except _InterceptedError as intercepted:
        return intercepted.args[0]
    raise RuntimeError("the function calls no op")


@contextlib.contextmanager
def _intercepting(action: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """The functions of kgen.ops have only a call, so `action` takes the place of their ops'."""

    def call(op: Any, /, *arguments: Any, **keywords: Any) -> None:
        raise _InterceptedError(action(op, arguments, keywords))

    def call_gradient(vjp: Any, /, *arguments: Any, **keywords: Any) -> None:
        op, inputs = vjp._choose(arguments, keywords)
        call(op, *inputs, **keywords)

    op = kgen.jit("op copy(x: T[N]) -> (y: T[N]) { y[n] = x[n] }")
    with (
        mock.patch.object(type(op), "__call__", call),
        mock.patch.object(type(op.vjp), "__call__", call_gradient),
    ):
        yield


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[Function, Tensors, dict[str, Any]], Any]]:
    """Gives `plan_of(function, inputs, options)`. Meanwhile no thread can run an op."""
    with _intercepting(lambda op, arguments, keywords: op._compile(arguments, keywords)):
        yield _outcome


def workload_of(case: Case, target: str, config: str | None = None) -> Any:
    """The case's call as the tuner sees it. It needs no GPU."""
    inputs = tuple(each.untouched() for each in case.inputs)
    with _intercepting(lambda op, arguments, keywords: op._workload(arguments, keywords)[0]):
        workload = _outcome(case.run, inputs, case.options | {"target": target, "config": config})
    workload.aim((target, (), "", ""))
    return workload
