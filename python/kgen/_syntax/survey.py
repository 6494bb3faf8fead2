"""Follows an op's extents through its statements and calls, to count its GEMMs' work and to find
the axes along which it can be cut into independent parts."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .sizes import Sizes, Span
from .tree import (
    ANCHORED,
    Access,
    Apply,
    Assignment,
    Axis,
    Binder,
    Call,
    Definition,
    Reduce,
    Value,
    accesses,
    names,
)

# The extents that each variable runs over. Only that of a `*` axis has more or fewer than one.
_Variables = dict[str, list[Any]]


class _Tensor(NamedTuple):
    spans: list[Span]
    # The span at which a `*` axis starts.
    star: int | None

    def segment(self, index: int | None) -> "_Tensor":
        spans = [[it[index]] if index is not None and len(it) > 1 else it for it in self.spans]
        return _Tensor(spans, self.star)

    def by_subscript(self, count: int) -> list[list[Any]]:
        extents = [[extent] for span in self.spans for extent in span[0]]
        if self.star is not None:
            start = sum(len(span[0]) for span in self.spans[: self.star])
            taken = slice(start, start + len(extents) - count + 1)
            extents[taken] = [[it for (it,) in extents[taken]]]
        return extents


def _star_of(shape: Sequence[Axis]) -> int | None:
    return next((at for at, axis in enumerate(shape) if axis.star), None)


def _flat(spans: Iterable[Span]) -> list[Any]:
    return [extent for span in spans for segment in span for extent in segment]


def _paired(declared: Sequence[Axis], spans: list[Span]) -> tuple[Sequence[Axis], list[Span]]:
    """If the numbers of axes differ, subscripts are matched instead."""

    def fits() -> bool:
        spare = len(spans) - len(declared)
        return spare == 0 if _star_of(declared) is None else spare >= -1

    if not fits():
        spans = [new for it in spans for new in ([it] if it[1:] else [[[x]] for x in it[0]])]
    if not fits():
        declared = [
            new
            for it in declared
            for new in (
                [it] if it.segments[1:] else [Axis(((x,),), it.star) for x in it.segments[0]]
            )
        ]
    return declared, spans


class _Findings:
    def __init__(self) -> None:
        # For each GEMM, its multiply-adds and how many of its operands want a gradient.
        self.gemms: list[tuple[Any, int]] = []
        # The extents, by identity, that cannot be cut: the op reduces along them, or counts or
        # gathers along them, or splits them, or needs them to equal another.
        self.pinned: set[int] = set()

    def pin(self, extents: Iterable[Any]) -> None:
        self.pinned.update(map(id, extents))

    def tie(self, some: list[Any], others: list[Any]) -> None:
        if list(map(id, some)) != list(map(id, others)):
            self.pin(some + others)


class _Frame:
    """One call of an op. `wanted` names the tensors that lead back to one that wants a gradient."""

    def __init__(
        self, op: Definition, sizes: Sizes, wanted: Iterable[str], findings: _Findings
    ) -> None:
        self._op, self._sizes, self._findings = op, sizes, findings
        self.wanted = set(wanted)
        self.tensors = {
            it.name: _Tensor(spans, _star_of(it.shape))
            for it in (*op.signature.parameters, *op.signature.results)
            if it.shape is not None and (spans := sizes.spans(it.shape)) is not None
        }
        for name, value in op.signature.defined:
            self._visit(name, {})
            self._visit(value, {})
        for statement in op.body:
            if isinstance(statement, Call):
                self._call(statement)
            else:
                self._assign(statement.target, statement.value)

    def _wants(self, value: Value) -> bool:
        return any(it.tensor in self.wanted for it in accesses(value))

    def _assign(self, target: Access, value: Value) -> None:
        variables: _Variables = {}
        stars: set[str] = set()
        for subscript in target.subscripts or ():
            if isinstance(subscript, Apply):
                name, end = subscript.operands
                variables[str(name)] = self._extent(Binder(str(name), (("<", end),)))
        for each in (target, value):
            self._bind(each, variables, stars)
        if target.tensor not in self.tensors:
            self.tensors[target.tensor] = self._temporary(target, variables, stars)
        for each in (target, value):
            self._visit(each, variables)
        # Two variables over one extent meet each other's parts.
        extents = [it for each in variables.values() for it in each]
        self._findings.pin(a for a, b in itertools.combinations(extents, 2) if a is b)
        if self._wants(value):
            self.wanted.add(target.tensor)

    def _extent(self, binder: Binder) -> list[Any]:
        """That of a variable which takes it from its bounds."""
        ends = {"<": 0, ">": 0}
        for sign, bound in binder.bounds:
            self._visit(bound, {})
            if (value := self._sizes.evaluate(bound)) is not None:
                ends[sign[0]] = value + (sign in ("<=", ">"))
        return [ends["<"] - ends[">"]]

    def _temporary(self, target: Access, variables: _Variables, stars: set[str]) -> _Tensor:
        writes = [
            it.target.subscripts or ()
            for it in self._op.body
            if isinstance(it, Assignment) and it.target.tensor == target.tensor
        ]
        spans: list[Span] = []
        star = None
        for subscripts in zip(*writes, strict=True):
            first = next(names(subscripts[0]))
            star = len(spans) if first in stars else star
            constants = [int(it) for it in map(str, subscripts) if it.isdigit()]
            spans += [[[it]] for it in variables.get(first, [max(constants, default=0) + 1])]
        return _Tensor(spans, star)

    def _subscripts(self, access: Access) -> list[tuple[Value, list[Any]]]:
        """Each with the extents that it runs over, unless the tensor's sizes are open."""
        given = access.subscripts or ()
        if access.tensor not in self.tensors:
            return []
        tensor = self.tensors[access.tensor].segment(access.segment)
        return list(zip(given, tensor.by_subscript(len(given)), strict=True))

    def _is_variable(self, name: str) -> bool:
        scalars = (it.name for it in self._op.signature.parameters if it.shape is None)
        return name.isidentifier() and name not in self._sizes.values and name not in scalars

    def _bind(self, value: Value | None, variables: _Variables, stars: set[str]) -> None:
        """Gives extents to the variables that are free in `value`."""
        if isinstance(value, Apply):
            for operand in value.operands:
                self._bind(operand, variables, stars)
        elif isinstance(value, Reduce):
            own, inner = dict(value.binders), dict[str, list[Any]]()
            for each in (value.body, *(bound for it in own.values() for _, bound in it)):
                self._bind(each, inner, stars)
            for name in inner.keys() - own.keys():
                self._findings.tie(variables.setdefault(name, inner[name]), inner[name])
        elif isinstance(value, Access) and (subscripts := self._subscripts(value)):
            tensor = self.tensors[value.tensor].segment(value.segment)
            star = tensor.star if tensor.star is None else len(_flat(tensor.spans[: tensor.star]))
            for place, (subscript, extents) in enumerate(subscripts):
                if isinstance(subscript, str) and self._is_variable(subscript):
                    self._findings.tie(variables.setdefault(subscript, extents), extents)
                    stars.update([subscript] * (place == star))
                else:
                    self._bind(subscript, variables, stars)

    def _visit(self, value: Value | None, variables: _Variables) -> None:
        if isinstance(value, str):
            used = variables.get(value, self._sizes.values.get(value))
            self._findings.pin(used if isinstance(used, list) else [used])
        elif isinstance(value, Apply):
            for operand in value.operands[: 1 if value.name == ANCHORED else None]:
                self._visit(operand, variables)
        elif isinstance(value, Access):
            for subscript, extents in self._subscripts(value):
                if subscript not in variables:
                    self._findings.pin(extents)
                    self._visit(subscript, variables)
        elif isinstance(value, Reduce):
            self._reduce(value, variables)

    def _free(self, value: Value) -> _Variables:
        variables: _Variables = {}
        self._bind(value, variables, set())
        return variables

    def _reduce(self, value: Reduce, outer: _Variables) -> None:
        used = self._free(value.body)
        own = {
            it.name: used[it.name] if it.name in used else self._extent(it) for it in value.binders
        }
        for name, bounds in value.binders:
            self._findings.pin(own[name])
            for _, bound in bounds:
                self._visit(bound, outer)
        scope = outer | own
        self._visit(value.body, scope)

        def moved_by(part: Value) -> _Variables:
            windows = (name for access in accesses(part) for name in names(access))
            return {it: scope[it] for it in windows if it in scope} | self._free(part)

        body = value.body
        while isinstance(body, Apply) and body.name == ANCHORED:
            body = body.operands[0]
        if value.name == "sum" and isinstance(body, Apply) and body.name == "*":
            left, right = (moved_by(it).keys() for it in body.operands)
            if left != right and own.keys() & left & right:
                work = math.prod(it for extents in moved_by(value.body).values() for it in extents)
                self._findings.gemms.append((work, sum(map(self._wants, body.operands))))

    def _call(self, call: Call) -> None:
        signature = call.callee.signature
        declared = {it.name: it.shape for it in (*signature.parameters, *signature.results)}
        given = call.arguments | {
            it.name: target for it, target in zip(signature.results, call.targets, strict=True)
        }
        keywords, passed = {}, []
        for name, value in given.items():
            if isinstance(value, Access):
                if tensor := self.tensors.get(value.tensor):
                    passed.append((declared[name] or (), tensor.segment(value.segment)))
            elif name in declared:
                self._visit(value, {})
            elif str(value).isdigit() or value in self._sizes.values:
                size = str(value)
                keywords[name] = int(size) if size.isdigit() else self._sizes.values[size]
        stars = {it.segments[0][0] for shape in declared.values() for it in shape or () if it.star}
        for name in stars & keywords.keys():
            keywords[name] = keywords[name] if type(keywords[name]) is list else [keywords[name]]
        sizes = Sizes(keywords)
        sizes.solve((_paired(shape, tensor.spans) for shape, tensor in passed), signature.defined)
        for one, other in sizes.equal:
            self._findings.tie(_flat([one]), _flat([other]))
            if len(_flat([one])) > 1:
                self._findings.pin(_flat([one]))

        wanted = (name for name, value in call.arguments.items() if self._wants(value))
        callee = _Frame(call.callee, sizes, wanted, self._findings)
        for result, target in zip(signature.results, call.targets, strict=True):
            if result.name in callee.wanted:
                self.wanted.add(target.tensor)
            if target.tensor not in self.tensors:
                made = callee.tensors[result.name]
                self.tensors[target.tensor] = _as_the_caller_sees(made, result.shape or (), passed)


def _as_the_caller_sees(
    result: _Tensor, shape: Sequence[Axis], passed: list[tuple[tuple[Axis, ...], _Tensor]]
) -> _Tensor:
    """A callee's `*` axis stands for the caller's axes that it took, be they plain or a `*`."""
    for declared, tensor in passed:
        at = _star_of(declared)
        if result.star is not None and at is not None and declared[at] == shape[result.star]:
            taken = len(tensor.spans) - len(declared) + 1
            if tensor.star is None or not at <= tensor.star <= at + taken:
                return _Tensor(result.spans, None)
            return _Tensor(result.spans, result.star + tensor.star - at)
    return result


def gemm_flops(op: Definition, sizes: Sizes, wanted: Collection[str] | None = None) -> Any:
    """Of the op, or of its gradient for the parameters in `wanted`, less what is recomputed."""
    findings = _Findings()
    _Frame(op, sizes, wanted or (), findings)
    return sum(2 * work * (1 if wanted is None else count) for work, count in findings.gemms)


class _Extent(int):
    """Unlike small integers, equal ones are distinct objects."""


def independent_axes(
    op: Definition, sizes: Mapping[str, Any], fixed: Collection[str]
) -> list[dict[str, int]]:
    """The ways to cut a call into parts that need nothing from each other. Each gives the axis to
    cut of each tensor that has it, which all that are written do. No size in `fixed` is cut."""
    own = Sizes(
        {
            name: list(map(_Extent, value)) if isinstance(value, list) else _Extent(value)
            for name, value in sizes.items()
        }
    )
    findings = _Findings()
    tensors = _Frame(op, own, (), findings).tensors
    for name in own.values.keys() & fixed:
        findings.pin(value if isinstance(value := own.values[name], list) else [value])
    cuts: dict[int, dict[str, int]] = {}
    for it in (*op.signature.parameters, *op.signature.results):
        for axis, span in enumerate(tensors[it.name].spans if it.name in tensors else ()):
            first, *others = extents = _flat([span])
            cut = cuts.setdefault(id(first), {})
            if others or it.name in cut or not isinstance(first, _Extent):
                findings.pin(extents)
            cut[it.name] = axis
    results = {it.name for it in op.signature.results}
    return [
        cut for key, cut in cuts.items() if key not in findings.pinned and results <= cut.keys()
    ]
