"""Writes the op that carries tangents through another: forward-mode differentiation, as text.

Its slopes are those of docs/gradients.md. It is an op like any other, so it has a gradient and a
tangent of its own, and the two together give derivatives of every order.
"""

from collections.abc import Collection

from .._dtypes import INTEGER_TYPES, find_type
from .tree import (
    ANCHORED,
    Access,
    Apply,
    Assignment,
    Call,
    Declaration,
    Definition,
    Reduce,
    Value,
    accesses,
)

_CUBIC = "tanh(0.7978845608028654 * ({0} + 0.044715 * {0} * square({0})))"
# By name and number of operands: what each operand's tangent `d` adds to the result's.
_TERMS: dict[tuple[str, int], tuple[str | None, ...]] = {
    ("+", 2): ("{d}", "{d}"),
    ("-", 2): ("{d}", "-{d}"),
    ("-", 1): ("-{d}",),
    ("*", 2): ("{d} * {1}", "{0} * {d}"),
    ("/", 2): ("{d} / {1}", "-{d} * ({0} / {1}) / {1}"),
    ("where", 3): (None, "where({0}, {d}, 0.0)", "where({0}, 0.0, {d})"),
    ("maximum", 2): ("where({0} > {1}, {d}, 0.0)", "where({0} > {1}, 0.0, {d})"),
    ("minimum", 2): ("where({0} < {1}, {d}, 0.0)", "where({0} < {1}, 0.0, {d})"),
    ("pow", 2): (
        "where({1} == 0, 0.0, {d} * {1} * pow({0}, {1} - 1))",
        "where({0} == 0, 0.0, {d} * pow({0}, {1}) * log({0}))",
    ),
    (ANCHORED, 2): ("{d}", None),
    ("identity", 1): ("{d}",),
    ("abs", 1): ("where({0} > 0, {d}, where({0} < 0, -{d}, 0.0))",),
    ("relu", 1): ("where({0} > 0, {d}, 0.0)",),
    ("square", 1): ("2 * {0} * {d}",),
    ("sqrt", 1): ("0.5 * {d} / sqrt({0})",),
    ("rsqrt", 1): ("-0.5 * {d} * rsqrt({0}) * square(rsqrt({0}))",),
    ("exp", 1): ("{d} * exp({0})",),
    ("log", 1): ("{d} / {0}",),
    ("exp2", 1): ("{d} * 0.6931471805599453 * exp2({0})",),
    ("log1p", 1): ("{d} / (1 + {0})",),
    ("sin", 1): ("{d} * cos({0})",),
    ("cos", 1): ("-{d} * sin({0})",),
    ("tanh", 1): ("{d} * (1 - square(tanh({0})))",),
    ("erf", 1): ("{d} * 1.1283791670955126 * exp(-square({0}))",),
    ("sigmoid", 1): ("{d} * sigmoid({0}) * sigmoid(-{0})",),
    ("silu", 1): ("{d} * sigmoid({0}) * (1 + {0} * sigmoid(-{0}))",),
    ("gelu", 1): (
        "{d} * (0.5 + 0.5 * erf(0.7071067811865476 * {0})"
        " + 0.3989422804014327 * {0} * exp(-0.5 * square({0})))",
    ),
    ("gelu_tanh", 1): (
        f"{{d}} * (0.5 + 0.5 * {_CUBIC} + 0.3989422804014327 * (1 - square({_CUBIC}))"
        " * {0} * (1 + 0.134145 * square({0})))",
    ),
}
# Conditions, and functions of or to integers.
_STEPS = (
    *("<", "<=", ">", ">=", "==", "!=", "and", "or", "not", "isnan"),
    *("//", "%", "<<", ">>", "&", "|", "^", "e2m1", "floor", "round"),
)


def _converted(kind: str, tangent: str) -> str | None:
    """A conversion passes a tangent on, but for one to integers, which hold no half."""
    if kind in INTEGER_TYPES:
        return None
    return f"where({kind}(0.5) == 0.5, {tangent}, 0.0)" if kind[0].isupper() else tangent


def has_tangent(result: Declaration) -> bool:
    return result.type not in INTEGER_TYPES


class _Tangents:
    """Those of the values in one op, whose parameters in `varied` have tangents."""

    def __init__(self, op: Definition, varied: Collection[str]) -> None:
        declared = (*op.signature.parameters, *op.signature.results)
        self._floats = {it.type for it in declared if it.name in varied}
        self._types = {it.name: it.type for it in op.signature.results}
        names = {it.name for it in declared}
        for statement in op.body:
            names.update(it.tensor for it in _targets(statement))
        self.suffix = "_d"
        while any(name.endswith(self.suffix) for name in names):
            self.suffix += "d"

        # A tensor has a tangent in all its statements or in none.
        self.active = {*varied, *(it.name for it in op.signature.results if has_tangent(it))}
        count = 0
        while count < len(self.active):
            count = len(self.active)
            for statement in op.body:
                self.active.update(it.tensor for it in self.written(statement))

    def written(self, statement: Assignment | Call) -> list[Access]:
        """The targets whose tangents a statement writes."""
        if isinstance(statement, Assignment):
            target = statement.target
            if target.tensor in self._types:
                return [target] * (target.tensor in self.active)
            return [target] * (target.tensor in self.active or bool(self.of(statement.value)))
        pairs = zip(statement.targets, statement.callee.signature.results, strict=True)
        targets = [target for target, result in pairs if has_tangent(result)]
        touched = (it for value in statement.arguments.values() for it in accesses(value))
        return targets if any(it.tensor in self.active for it in (*touched, *targets)) else []

    def twin(self, access: Access) -> str:
        return str(access._replace(tensor=access.tensor + self.suffix))

    def assignment(self, target: Access, value: Value, sign: str) -> str:
        tangent = self.of(value)
        if tangent and target.tensor in self._types:
            tangent = self._as(self._types[target.tensor], tangent)
        return f"{self.twin(target)} {sign} {ANCHORED}({tangent or '0.0'}, {target})"

    def _as(self, kind: str, tangent: str) -> str | None:
        return tangent if kind in self._floats else _converted(kind, tangent)

    def of(self, value: Value) -> str | None:
        """None stands for 0."""
        terms = self._terms(value)
        return f"({' + '.join(terms)})" if terms else None

    def _terms(self, value: Value) -> list[str]:
        if isinstance(value, Access):
            return [self.twin(value)] * (value.tensor in self.active)
        if isinstance(value, Reduce):
            return self._reduced(value)
        if isinstance(value, str) or value.name in _STEPS:
            return []
        if value.name == "pad":
            return self._padded(*value.operands)
        if value.name == "clamp":
            x, low, high = value.operands
            return self._terms(Apply("minimum", (high, Apply("maximum", (low, x)))))
        forms = _TERMS.get((value.name, len(value.operands)))
        if forms is None and not (value.name[0].isupper() or find_type(value.name)):
            raise ValueError(f"'{value.name}' has no tangent")
        if forms is None:
            tangent = self.of(value.operands[0])
            tangent = tangent and self._as(value.name, tangent)
            return [tangent] if tangent else []
        return [
            form.format(*value.operands, d=tangent)
            for form, operand in zip(forms, value.operands, strict=True)
            if form and (tangent := self.of(operand))
        ]

    def _padded(self, load: Value, padding: Value) -> list[str]:
        terms = [f"pad({it}, 0.0)" for it in self._terms(load)]
        if tangent := self.of(padding):
            # No element is both numbers.
            terms += [f"where(pad({load}, 1) == 1 and pad({load}, 2) == 2, {tangent}, 0.0)"]
        return terms

    def _reduced(self, value: Reduce) -> list[str]:
        name, binders, body = value
        if name in ("max", "min") and len(binders) > 1:
            return self._reduced(Reduce(name, binders[:1], Reduce(name, binders[1:], body)))

        def over(reduction: str, term: str) -> str:
            return str(Reduce(reduction, binders, f"{ANCHORED}({term}, {body})"))

        if name == "sum" and isinstance(body, Apply) and body.name == "*":
            return [over(name, term) for term in self._terms(body)]  # Each is a GEMM again.
        if name in ("argmax", "argmin") or not (tangent := self.of(body)):
            return []
        if name == "logsumexp":
            return [over("sum", f"exp({body} - {value}) * {tangent}")]
        if name == "var":
            return ["2 * " + over("mean", f"({body} - {value._replace(name='mean')}) * {tangent}")]
        if name in ("max", "min"):
            first = Reduce("argmax", binders, body if name == "max" else Apply("-", (body,)))
            return [over("sum", f"where({binders[0].name} == {first}, {tangent}, 0.0)")]
        return [over(name, tangent)]


def _targets(statement: Assignment | Call) -> tuple[Access, ...]:
    return (statement.target,) if isinstance(statement, Assignment) else statement.targets


class _Program:
    def __init__(self) -> None:
        self.parts = [f"fn {ANCHORED}(value, unused) = value"]
        self._names: dict[tuple[Definition, tuple[str, ...] | None], tuple[str, str]] = {}

    def add(self, op: Definition, varied: tuple[str, ...] | None) -> tuple[str, str]:
        """Writes the op, with tangents unless `varied` is None. Gives its name and their suffix."""
        if (op, varied) in self._names:
            return self._names[op, varied]
        name, parameters, results, dynamic, defined = op.signature
        tangents = _Tangents(op, varied or ())
        if varied is None:
            tangents.active.clear()
        lines = []
        for statement in op.body:
            written = tangents.written(statement)
            if isinstance(statement, Call):
                lines.append(self._call(statement, tangents, written))
                continue
            lines.append(f"{statement.target} {statement.sign} {statement.value}")
            lines += [tangents.assignment(it, *statement[1:]) for it in written]

        def declare(declarations: tuple[Declaration, ...]) -> str:
            twins = (
                it._replace(name=it.name + tangents.suffix, default=None)
                for it in declarations
                if it.name in tangents.active
            )
            return ", ".join(map(str, (*declarations, *twins)))

        name = f"{name}_tangent{len(self._names)}"
        clause = f" dynamic({', '.join(dynamic)})" if dynamic else ""
        if defined:
            clause += f" sizes({', '.join(f'{size} = {value}' for size, value in defined)})"
        head = f"op {name}({declare(parameters)}) -> ({declare(results)}){clause} {{"
        self.parts.append("\n  ".join([head, *lines]) + "\n}")
        self._names[op, varied] = name, tangents.suffix
        return name, tangents.suffix

    def _call(self, call: Call, tangents: _Tangents, written: list[Access]) -> str:
        twins = {
            name: tangents.twin(value)
            for name, value in call.arguments.items()
            if written and isinstance(value, Access) and value.tensor in tangents.active
        }
        callee, suffix = self.add(call.callee, tuple(twins) if written else None)
        arguments = [f"{name} = {value}" for name, value in call.arguments.items()]
        arguments += [f"{name}{suffix} = {twin}" for name, twin in twins.items()]
        targets = [*map(str, call.targets), *map(tangents.twin, written)]
        return f"{', '.join(targets)} = {callee}({', '.join(arguments)})"


def tangent_text(op: Definition, varied: tuple[str, ...]) -> str:
    """A program whose last op takes the parameters of `op` and then the tangents of those in
    `varied`. It gives the results and then the tangents of those that `has_tangent` accepts."""
    program = _Program()
    program.add(op, varied)
    return "\n".join(program.parts)
