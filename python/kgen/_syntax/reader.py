"""Reads the text that the compiler keeps of an op. It has been checked, so this checks nothing."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from .tree import (
    ANCHORED,
    Access,
    Apply,
    Assignment,
    Axis,
    Call,
    Declaration,
    Definition,
    Reduce,
    Signature,
    Value,
)

_Item = TypeVar("_Item")

_TOKEN = re.compile(r"#.*|[A-Za-z_]\w*(?:\.\d+)?|[\d.]+(?:[eE][-+]?\d+)?|->|[<>=!]=|\S|\n")
# From loosest to tightest.
_OPERATORS = ("or", "and", "not", "< <= > >= == !=", "+ -", "* /")
_LEVELS = {name: level for level, names in enumerate(_OPERATORS) for name in names.split()}
_REDUCTIONS = ("sum", "mean", "var", "max", "min", "argmax")


@dataclass(eq=False)
class _Source:
    """The tokens of an op or an fn, from its name on, and all that its file can name."""

    tokens: list[str]
    scope: dict[str, _Source]


# A built-in function is its name.
_Function = _Source | str


def _statements(text: str) -> list[list[str]]:
    """The tokens of each import and definition. A line end that ends a statement becomes `;`."""
    found: list[list[str]] = []
    depth, lines_matter = 0, False
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if depth == 0 and token in ("op", "fn", "import"):
            found.append([token])
            lines_matter = False
        elif token == "\n":
            if lines_matter and depth == 0:
                found[-1].append(";")
        elif found and token[0] != "#":
            found[-1].append(token)
            lines_matter |= token == "{"
    return found


def _last_op(text: str) -> _Source:
    """lib/Frontend/OpText.cpp writes the text. That of a gradient gives the forward op."""
    text, files = re.sub(r"\A# vjp of.*\n", "", text), []
    if text.startswith("# files"):
        header, text = text.split("\n", 1)
        ends = itertools.accumulate(map(int, header.split()[2:]), initial=0)
        files = [text.encode()[start:end].decode() for start, end in itertools.pairwise(ends)]
    scopes: list[dict[str, _Source]] = []
    ops = []
    for file in files or [text]:
        scope: dict[str, _Source] = {}
        for kind, *tokens in _statements(file):
            if kind == "import":
                scope |= scopes[int(tokens[0][1:])]
            else:
                scope[tokens[0]] = _Source([*tokens, ";"], scope)
                ops += [scope[tokens[0]]] * (kind == "op")
        scopes.append(scope)
    return ops[-1]


class _Reader:
    def __init__(self, source: _Source) -> None:
        self._tokens, self._scope, self._at = source.tokens, source.scope, 0
        self._functions: dict[str, _Function] = {}
        # In an fn: what each argument stands for, and the ones that it has not used yet.
        self._arguments: dict[str, Value] = {}
        self._unused: dict[str, Value] = {}

    def _next(self) -> str:
        self._at += 1
        return self._tokens[self._at - 1]

    def _accept(self, token: str) -> bool:
        found = self._tokens[self._at] == token
        self._at += found
        return found

    def _list(self, item: Callable[[], _Item], close: str) -> tuple[_Item, ...]:
        items = []
        while not self._accept(close):
            items.append(item())
            self._accept(",")
        return tuple(items)

    def _parenthesized(self, item: Callable[[], _Item]) -> tuple[_Item, ...]:
        return self._list(item, ")") if self._accept("(") else ()

    def signature(self) -> Signature:
        name, parameters = self._next(), self._parenthesized(self._declaration)
        results = self._parenthesized(self._declaration) if self._accept("->") else ()
        clauses = {}
        while (word := self._next()) != "{":
            clauses[word] = self._parenthesized(self._next)
        dynamic = tuple(it for it in clauses.get("dynamic", ()) if it != "*")
        return Signature(name, parameters, results, dynamic)

    def _declaration(self) -> Declaration:
        name, _ = self._next(), self._next()
        self._accept("inout")
        kind = self._next()
        shape = self._list(self._axis, "]") if self._accept("[") else None
        return Declaration(name, kind, shape, self._value() if self._accept("=") else None)

    def _axis(self) -> Axis:
        star = self._accept("*")
        segments: list[tuple[str, ...]] = []
        while not segments or self._accept("+"):
            segments.append(self._parenthesized(self._next) or (self._next(),))
        return Axis(tuple(segments), star)

    def definition(self, functions: Mapping[str, _Function]) -> Definition:
        signature = self.signature()
        for it in signature.parameters:
            if it.type == "fn":
                self._functions[it.name] = functions.get(it.name) or self._find(str(it.default))
        body = []
        while not self._accept("}"):
            if not self._accept(";"):
                body.append(self._statement())
        kept = tuple(it for it in signature.parameters if it.type != "fn")
        return Definition(signature._replace(parameters=kept), body)

    def _find(self, name: str) -> _Function:
        return self._functions.get(name) or self._scope.get(name, name)

    def _statement(self) -> Assignment | Call:
        targets: tuple[Access, ...] = ()
        if self._tokens[self._at + 1] != "(":
            targets = self._list(lambda: self._access(self._next()), "=")
            if targets[0].subscripts is not None:
                return Assignment(targets[0], self._value())
        source = self._scope[self._next()]
        declared = {it.name: it for it in _Reader(source).signature().parameters}
        names = iter(declared)
        given = self._parenthesized(self._argument)
        arguments = {keyword or next(names): value for keyword, value in given}
        arguments = {name: value for name, value in arguments.items() if value != "None"}
        functions = {}
        for name in declared.keys() & arguments.keys():
            if declared[name].type == "fn":
                functions[name] = self._find(str(arguments.pop(name)))
            elif declared[name].shape is not None and isinstance(whole := arguments[name], str):
                arguments[name] = Access(whole)
        return Call(targets, _definition(source, frozenset(functions.items())), arguments)

    def _argument(self) -> tuple[str, Value]:
        keyword = self._next() if self._tokens[self._at + 1] == "=" else ""
        self._accept("=")
        return keyword, self._value()

    def _access(self, token: str) -> Access:
        name, _, segment = token.partition(".")
        subscripts = self._list(self._value, "]") if self._accept("[") else None
        return Access(name, int(segment) if segment else None, subscripts)

    def _value(self, lowest: int = 0) -> Value:
        value = self._operand()
        while (level := _LEVELS.get(self._tokens[self._at], -1)) >= lowest:
            value = Apply(self._next(), (value, self._value(level + 1)))
        return value

    def _operand(self) -> Value:
        token = self._next()
        if token == "(":
            return self._list(self._value, ")")[0]
        if token == "not":
            return Apply(token, (self._value(_LEVELS[token]),))
        if token in ("+", "-"):
            operand = self._operand()
            if token == "+":
                return operand
            is_number = isinstance(operand, str) and (
                operand == "inf" or operand[0] in ".0123456789"
            )
            return f"-{operand}" if is_number else Apply(token, (operand,))
        if token[0] in ".0123456789":
            return token
        if "." in token or self._tokens[self._at] == "[":
            return self._access(token)
        if not self._accept("("):
            self._unused.pop(token, None)
            return self._arguments.get(token, token)
        if token in _REDUCTIONS:
            return Reduce(token, self._list(self._binder, ":"), self._list(self._value, ")")[0])
        function, operands = self._find(token), self._list(self._value, ")")
        if isinstance(function, str):
            return Apply(function, operands)
        return _Reader(function)._applied_to(operands)

    def _binder(self) -> tuple[str, Value | None]:
        return self._next(), self._value(_LEVELS["+"]) if self._accept("<") else None

    def _applied_to(self, operands: tuple[Value, ...]) -> Value:
        self._next()
        self._arguments = dict(zip(self._parenthesized(self._next), operands, strict=True))
        self._unused = dict(self._arguments)
        self._accept("=")
        value = self._value()
        for unused in self._unused.values():
            if not isinstance(unused, str):
                value = Apply(ANCHORED, (value, unused))
        return value


@functools.lru_cache(maxsize=256)
def _definition(source: _Source, functions: frozenset[tuple[str, _Function]]) -> Definition:
    return _Reader(source).definition(dict(functions))


@functools.lru_cache(maxsize=256)
def signature_of(text: str) -> Signature:
    return _Reader(_last_op(text)).signature()


@functools.lru_cache(maxsize=256)
def definition_of(text: str, functions: tuple[tuple[str, str], ...]) -> Definition:
    """`functions` pairs each function parameter that a call gives with the function's name."""
    source = _last_op(text)
    found = frozenset((name, source.scope.get(it, it)) for name, it in functions)
    return _definition(source, found)
