"""Reductions along some axes."""

from typing import Any

from ..builder import Builder, counter
from ..elementwise import FLOATS, literal
from ..sizes import Unsupported, hint, product
from ..values import Access, Kind, Statement, View, operands_at, through_copies
from .table import rule

# For each result, its formula, and what that is when there is only one element.
_SAME, _FIRST = "{0}", "0"
_REDUCTIONS = {
    "sum": [("sum({over}: {0})", _SAME)],
    "mean": [("mean({over}: {0})", _SAME)],
    "amax": [("max({over}: {0})", _SAME)],
    "amin": [("min({over}: {0})", _SAME)],
    "argmax": [("argmax({over}: {0})", _FIRST)],
    "argmin": [("argmin({over}: {0})", _FIRST)],
    "max": [("max({over}: {0})", _SAME), ("argmax({over}: {0})", _FIRST)],
    "min": [("min({over}: {0})", _SAME), ("argmin({over}: {0})", _FIRST)],
    "any": [("max({over}: i32({0} != 0))", "{0} != 0")],
    "all": [("min({over}: i32({0} != 0))", "{0} != 0")],
    "logsumexp": [("logsumexp({over}: {0})", _SAME)],
    "var": [("var({over}: {0})", "{0} - {0}")],
    "var_mean": [("var({over}: {0})", "{0} - {0}"), ("mean({over}: {0})", _SAME)],
}


def _only_term(it: Builder, view: View) -> View | None:
    """The sum along the last axis, if that is a multiple of a one-hot row, as a loss's slope is."""
    value, operands = view.value, operands_at(view)
    if not (value and value.type and operands):
        return None
    *sizes, length = view.sizes
    if value.one_hot:
        place, index = operands[:2]
        is_row = (place.strides[-1], place.offset, index.strides[-1]) == (1, 0, 0)
        if not is_row or length != value.one_hot[1] or any(place.strides[:-1]):
            return None
        return it.temporary("{x}", tuple(sizes), value.type, x=value.one_hot[0])
    (made,), moving = value.statements, [each for each in operands if each.strides[-1] != 0]
    is_multiple = made.formula in ("{0}", "{0} * {1}") and not any(
        each.scalar for each in made.reads
    )
    if not is_multiple or len(moving) != 1 or (term := _only_term(it, moving[0])) is None:
        return None
    factors = [
        term if each is moving[0] else each.pick(range(len(sizes)), sizes) for each in operands
    ]
    formula = made.formula.format("{a}", "{b}")
    return it.temporary(formula, tuple(sizes), value.type, **dict(zip("ab", factors, strict=False)))


def _term(own: str, kind: str) -> str:
    """That of a sum in the type `kind`. The language's casts saturate, where torch's wrap."""
    if own == kind != "bool":
        return "{0}"
    if kind == "bool" or (own in (*FLOATS, "i64") and kind not in FLOATS):
        raise Unsupported("it converts its terms to narrower integers")
    return f"{kind}({{0}})"


@rule(*_REDUCTIONS)
def _reduce(it: Builder) -> Any:
    if "self" not in it.given or "other" in it.given or "unbiased" in it.given:
        raise Unsupported("kgen has no rule for this form of it")
    source, dim = through_copies(it.view(it.given["self"])), it.given.get("dim")
    rank = len(source.sizes)
    dims = [dim] if isinstance(dim, int) else dim
    if dims == [] and it.name in ("any", "all"):
        raise Unsupported("it reduces no axis")
    reduced = sorted({at % rank for at in dims}) if dims and rank else list(range(rank))
    kept = [at for at in range(rank) if at not in reduced]
    sizes = tuple(source.sizes[at] for at in kept + reduced)
    count = product(sizes[len(kept) :])
    if "arg" in "".join(formula for formula, _ in _REDUCTIONS[it.name]) and hint(count) >= 2**31:
        raise Unsupported("its positions need 64 bits")
    results = []
    for at, (formula, alone) in enumerate(_REDUCTIONS[it.name][: len(it.traced)]):
        layout, kind = it.result(at)
        own = it.type_of(it.given["self"])
        terms = source.pick(kept + reduced, sizes)
        if (
            it.name == "sum"
            and len(reduced) == 1
            and own == kind
            and (term := _only_term(it, terms))
        ):
            axes = [kept.index(at) if at in kept else None for at in range(rank)]
            term = term.pick(axes, layout.sizes) if len(layout.sizes) == rank else term
            return it.map("{x}", layout, kind, x=term)
        reads = [terms.access()]
        is_variance, formula = formula.startswith("var"), alone if count == 1 else formula
        if it.name in ("sum", "mean", "logsumexp") and own != kind:
            formula = formula.replace("{0}", _term(own, kind))
        correction = 1 if it.given.get("correction") is None else it.given["correction"]
        if is_variance and correction != 0:
            reads.append(Access(None, (0,) * rank, count))
            formula = f"({formula}) * {{1}} / maximum({{1}} - {literal(correction, 'f32')}, 0.0)"
        places = kept if len(layout.sizes) == rank else range(len(kept))
        write = layout.pick([*places, *[None] * len(reduced)], sizes).access()
        made = Statement(sizes, len(kept), write, formula, tuple(reads))
        results.append(it.make(Kind.MAP if count == 1 else Kind.REDUCTION, layout, kind, made))
    return results if isinstance(it.node.meta["val"], list | tuple) else results[0]


@rule("cumsum")
def _running_sum(it: Builder) -> View:
    (layout, kind), source = it.result(), through_copies(it.view(it.given["self"]))
    term, rank = _term(it.type_of(it.given["self"]), kind), len(layout.sizes)
    axis = it.given["dim"] % max(rank, 1)
    if not rank or layout.sizes[axis] == 1:
        return it.map("{x}", layout, kind, x=it.given["self"])
    sizes = (*layout.sizes, layout.sizes[axis])
    terms = source.pick([*(None if at == axis else at for at in range(rank)), axis], sizes)
    formula = f"sum({{over}} <= {{1}}: {term})"
    if source.strides[axis] == 0:
        raise Unsupported("its terms are all the same")
    write = layout.pick([*range(rank), None], sizes).access()
    made = Statement(sizes, rank, write, formula, (terms.access(), counter(sizes, axis).access()))
    return it.make(Kind.SCAN, layout, kind, made)
