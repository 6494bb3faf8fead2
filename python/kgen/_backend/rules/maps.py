"""Elementwise operators, and those that depend on an element's position."""

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from ..builder import TYPES, Builder, counter
from ..elementwise import COMPARISONS, CONVERSIONS, FORMULAS, UNPROMOTED
from ..sizes import Unsupported, hint, tidy
from ..values import Access, Kind, Statement, View, through_copies
from .table import rule


@rule(*FORMULAS)
def _elementwise(it: Builder) -> View:
    layout, kind = it.result()
    formula = FORMULAS[it.name]
    formula = formula if isinstance(formula, str) else formula(it.given, kind)
    if not formula or it.given.get("pin_memory"):
        raise Unsupported("the language lacks this form of it")
    common, compares = None if it.name in UNPROMOTED else kind, it.name in COMPARISONS
    if compares:
        sides = [it.given[name] for name in ("self", "other")]
        sides = [side.meta["val"] if isinstance(side, torch.fx.Node) else side for side in sides]
        promotion = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        common = TYPES.get(elementwise_dtypes(*sides, type_promotion_kind=promotion)[1])
        if common in (None, "i8", "u8"):
            raise Unsupported("kgen does not compute in the type that it compares in")
    elif kind == "bool":
        formula = f"({formula}) != 0"
    made = it.statement(formula, it.given, layout, common, exact=compares)
    sources = {read.value.type for read in made.reads if read.value}
    # A constant's type decides its value, as a cast's does.
    rounds = not sources or (it.name in CONVERSIONS and sources != {kind})
    return it.make(Kind.MAP, layout, kind, made, rounds=rounds or "fill" in it.name)


@rule("arange", "iota")
def _count(it: Builder) -> View:
    layout, kind = it.result()
    start, step = it.size(it.given.get("start", 0)), it.size(it.given.get("step", 1))
    made = Statement(layout.sizes, 1, layout.access(), "{0}", (Access(None, (step,), start),))
    return it.make(Kind.MAP, layout, kind, made, rounds=True)


@rule("tril", "triu")
def _triangle(it: Builder) -> View:
    layout, kind = it.result()
    strides = (*[0] * (len(layout.sizes) - 2), -1, 1)
    above = View(None, layout.sizes, strides, tidy(-it.size(it.given["diagonal"])))
    formula = f"where({{above}} {'<=' if it.name == 'tril' else '>='} 0, {{x}}, 0)"
    return it.map(formula, layout, kind, above=above, x=it.given["self"])


@rule("select_backward")
def _one_place(it: Builder) -> View:
    layout, kind = it.result()
    axis, index = it.given["dim"] % len(layout.sizes), it.size(it.given["index"])
    index = index + layout.sizes[axis] if hint(index) < 0 else index
    axes: list[int | None] = list(range(len(layout.sizes) - 1))
    axes.insert(axis, None)
    x = it.view(it.given["grad_output"]).pick(axes, layout.sizes)
    away = counter(layout.sizes, axis)._replace(offset=tidy(-index))
    return it.map("where({away} == 0, {x}, 0)", layout, kind, away=away, x=x)


@rule("scatter")
def _one_hot(it: Builder) -> View:
    layout, kind = it.result()
    index = it.view(it.given["index"])
    axis = it.given["dim"] % max(len(layout.sizes), 1)
    rows = (*layout.sizes[:axis], 1, *layout.sizes[axis + 1 :])
    if "value" not in it.given or "reduce" in it.given or index.sizes != rows or not layout.sizes:
        raise Unsupported("torch's scatters are faster")
    place = counter(layout.sizes, axis)
    formula = "where({place} == {at}, {value}, {self})"
    made = it.statement(formula, it.given | {"place": place, "at": index}, layout, kind, False)
    base = through_copies(it.view(it.given["self"])).value
    on_zeros = base and [each.formula for each in base.statements] in (["0"], ["0.0"])
    one_hot = (it.given["value"], layout.sizes[axis]) if on_zeros else None
    return it.make(Kind.MAP, layout, kind, made, one_hot=one_hot)
