"""Ops, and the two ways to get them from `.kg` text."""

from __future__ import annotations

import functools
import os
from typing import Any

from . import _core
from ._options import make_options
from ._vjp import Vjp

LIBRARY = os.path.join(os.path.dirname(__file__), "library")


class Op(_core.Op):
    """An operator. Calling it compiles what the arguments need, once, and runs it.

    Parameters go by position or by name. Other keywords give the sizes and types that the
    arguments leave open, and `out` gives the array, or the tuple of arrays, to write results to.
    """

    def with_options(self, **options: Any) -> Op:
        """The same op with other options; see `kgen.options`."""
        return Op(self, make_options(options))

    def compile(self, /, *arguments: Any, **keywords: Any) -> _core.Plan:
        """Compiles for these arrays or specs, and runs nothing."""
        return self._compile(arguments, keywords)

    def reference(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The results as float64 or int64 NumPy arrays, interpreted. It writes no argument."""
        results, _ = self._reference(arguments, keywords)
        if len(results) > 1:
            return tuple(results)
        return results[0] if results else None

    @functools.cached_property
    def vjp(self) -> Vjp:
        """`op.vjp(*inputs, *output_grads, wrt=None, saved=None)` gives the inputs' gradients."""
        return Vjp(self)

    def __repr__(self) -> str:
        names = ", ".join(name for name, *_ in self._parameters)
        return f"<kgen op {self._name}({names}) -> ({', '.join(self._results)})>"


class Ops:
    """The ops of a file, as attributes."""

    def __init__(self, ops: dict[str, Op]) -> None:
        self.__dict__.update(ops)

    def __getattr__(self, name: str) -> Op:
        raise AttributeError(_no_such_op(name, vars(self)))

    def __repr__(self) -> str:
        return f"<kgen ops {', '.join(vars(self))}>"


def _no_such_op(name: str, ops: dict[str, Op]) -> str:
    return f"there is no op '{name}'; the program defines {', '.join(ops) or 'none'}"


def _parse(text: bytes, path: str, folders: list[str]) -> dict[str, Op]:
    ops = _core.parse(text, os.fsencode(path), [os.fsencode(each) for each in [*folders, LIBRARY]])
    return {op._name: Op(op, _core.Options()) for op in ops}


def choose(ops: dict[str, Op], name: str | None) -> Op:
    """The op called `name`, or the last."""
    if name is None and not ops:
        raise ValueError("the program defines no op")
    if name is not None and name not in ops:
        raise ValueError(_no_such_op(name, ops))
    return ops[name or list(ops)[-1]]


def jit(source: str, name: str | None = None) -> Op:
    """The last op in `source`, or the one called `name`."""
    if not isinstance(source, str):
        raise TypeError(f"'source' must be the text of a program, not {type(source).__name__}")
    return choose(_parse(source.encode(errors="replace"), "<string>", []), name)


def load(path: str | os.PathLike[str]) -> Ops:
    """The ops of a `.kg` file. Its imports are sought beside it, then in the built-in library."""
    path = os.fsdecode(path)
    with open(path, "rb") as file:
        return Ops(_parse(file.read(), path, [os.path.dirname(path) or "."]))
