"""Makes a `Definition` from the syntax tree that lib/Frontend/SyntaxTree.cpp writes."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _core
from .tree import (
    ANCHORED,
    Access,
    Apply,
    Assignment,
    Axis,
    Binder,
    Call,
    Declaration,
    Definition,
    Reduce,
    Signature,
    Value,
)

# The number of an fn, or the name of a built-in function or a type.
_Function = int | str


class _Values:
    """Those of one op, given its `functions`, or of one fn, given its `arguments`."""

    def __init__(
        self, fns: list[Any], functions: dict[str, _Function], arguments: Sequence[Value] = ()
    ) -> None:
        self._fns, self._functions, self._arguments = fns, functions, arguments
        self._unused = dict(enumerate(arguments))

    def function(self, node: Any) -> _Function:
        """A list holds the name of a parameter."""
        return self._functions[node[0]] if isinstance(node, list) else node

    def of(self, node: list[Any]) -> Any:
        match node:
            case ["number" | "name", text]:
                return text
            case ["real", text]:
                return repr(float(text))
            case ["argument", index]:
                self._unused.pop(index, None)
                return self._arguments[index]
            case ["whole", name, segment]:
                return Access(name, None if segment < 0 else segment)
            case ["element", name, segment, subscripts]:
                return Access(name, None if segment < 0 else segment, self._all(subscripts))
            case ["binder", name, bounds]:
                return Binder(name, self._all(bounds))
            case ["bound", sign, bound]:
                return sign, self.of(bound)
            case ["reduce", name, [*binders, body]]:
                return Reduce(name, self._all(binders), self.of(body))
        _, function, operands = node
        return self._apply(self.function(function), self._all(operands))

    def _all(self, nodes: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(map(self.of, nodes))

    def _apply(self, function: _Function, operands: tuple[Value, ...]) -> Value:
        if isinstance(function, str):
            return Apply("-" if function == "u-" else function, operands)
        inner = _Values(self._fns, {}, operands)
        value: Value = inner.of(self._fns[function])
        for unused in inner._unused.values():
            if not isinstance(unused, str):
                value = Apply(ANCHORED, (value, unused))
        return value


class _Program:
    def __init__(self, text: str) -> None:
        tree = json.loads(_core.syntax_tree(text))
        self._ops, self._fns, self.names = tree["ops"], tree["fns"], tree["names"]
        self._made: dict[tuple[int, frozenset[tuple[str, _Function]]], Definition] = {}

    def signature(self, index: int) -> Signature:
        def declare(name: str, kind: str, shape: list[Any] | None, default: Any) -> Declaration:
            axes = (Axis(tuple(map(tuple, segments)), star) for segments, star in shape or ())
            value = None if default is None or kind == "fn" else _Values([], {}).of(default)
            return Declaration(name, kind, None if shape is None else tuple(axes), value)

        op = self._ops[index]
        parameters, results = (
            tuple(declare(*it) for it in op[part]) for part in ("parameters", "results")
        )
        defined = tuple((name, _Values([], {}).of(value)) for name, value in op["sizes"])
        return Signature(op["name"], parameters, results, tuple(op["dynamic"]), defined)

    def definition(self, index: int, given: dict[str, _Function]) -> Definition:
        key = index, frozenset(given.items())
        if key not in self._made:
            op, signature = self._ops[index], self.signature(index)
            defaults = {name: it for name, kind, _, it in op["parameters"] if kind == "fn"}
            values = _Values(self._fns, defaults | given)
            kept = tuple(it for it in signature.parameters if it.type != "fn")
            body = [self._statement(it, values) for it in op["body"]]
            self._made[key] = Definition(signature._replace(parameters=kept), body)
        return self._made[key]

    def _statement(self, node: dict[str, Any], values: _Values) -> Assignment | Call:
        if "callee" not in node:
            sign = "+=" if node["adds"] else "="
            return Assignment(values.of(node["target"]), values.of(node["value"]), sign)
        functions = {name: values.function(it) for name, it in node["functions"]}
        return Call(
            tuple(map(values.of, node["targets"])),
            self.definition(node["callee"], functions),
            {name: values.of(it) for name, it in node["arguments"]},
        )


_program_of = functools.lru_cache(maxsize=256)(_Program)


@functools.lru_cache(maxsize=256)
def signature_of(text: str) -> Signature:
    """A gradient's text gives the forward op, here and below."""
    return _program_of(text).signature(0)


def definition_of(text: str, functions: tuple[tuple[str, str], ...]) -> Definition:
    """`functions` pairs each function parameter that a call gives with the function's name."""
    program = _program_of(text)
    return program.definition(0, {name: program.names.get(it, it) for name, it in functions})
