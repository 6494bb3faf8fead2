"""Loads and sums at subscripts that are read from a tensor."""

from collections.abc import Sequence

from ..builder import Builder
from ..elementwise import FLOATS
from ..sizes import Unsupported, hint, product
from ..values import Access, Kind, Lookup, Statement, View, operands_at, through_copies
from .table import rule


def _looked_up(it: Builder, source: View, indices: Sequence[View], layout: View) -> View:
    """`source` has the result's axes, and then one for each index."""
    assert source.value is not None and source.value.type is not None
    rank, kind = len(layout.sizes), source.value.type
    # To pick a few elements of elementwise work, it is enough to pick its operands.
    is_smaller = hint(product(layout.sizes)) < hint(source.value.count or 0)
    is_cast = [each.formula for each in source.value.statements] == ["{0}"]
    operands = operands_at(source) if is_smaller or is_cast else None
    if operands and all(each.value and each.value.type in FLOATS for each in operands):
        (made,) = source.value.statements
        if not any(read.scalar for read in made.reads):
            picked = [_looked_up(it, each, indices, layout).access() for each in operands]
            made = Statement(layout.sizes, rank, layout.access(), made.formula, tuple(picked))
            return it.make(Kind.MAP, layout, kind, made, rounds=True)
    places = [at for at in range(len(indices)) if source.strides[rank + at] != 0]
    lookups = tuple(
        Lookup(read, source.sizes[rank + at], source.strides[rank + at])
        for read, at in enumerate(places)
    )
    read = Access(source.value, source.strides[:rank], source.offset, lookups, bool(lookups))
    reads = (*(indices[at].access() for at in places), read)
    made = Statement(layout.sizes, rank, layout.access(), f"{{{len(places)}}}", reads)
    return it.make(Kind.MAP, layout, kind, made)


def _gather(
    it: Builder, source: View, axes: Sequence[int | None], indices: dict[int, View]
) -> View:
    """`axes` are those of `source` that the result keeps, and `indices` subscript the others."""
    layout, kind = it.result()
    if kind not in FLOATS:
        raise Unsupported("a subscript that is out of range would go unnoticed in integers")
    sizes = (*layout.sizes, *(source.sizes[axis] for axis in indices))
    return _looked_up(it, source.pick([*axes, *indices], sizes), list(indices.values()), layout)


@rule("embedding")
def _embedding(it: Builder) -> View:
    sizes, index = it.result()[0].sizes, it.view(it.given["indices"])
    rows = range(len(index.sizes))
    index = index.pick([*rows, None], sizes)
    return _gather(it, it.view(it.given["weight"]), [*[None for _ in rows], 1], {0: index})


@rule("embedding_dense_backward")
def _embedding_gradient(it: Builder) -> View:
    layout, kind = it.result()
    index, terms = it.view(it.given["indices"]), through_copies(it.view(it.given["grad_output"]))
    if it.given["scale_grad_by_freq"] or 1 in (*layout.sizes, product(index.sizes)):
        raise Unsupported("it scales by frequency, or has one row, column or index")
    # A store that is out of range is skipped.
    padding = View(None, (), (), it.size(it.given["padding_idx"]))
    formula = "{at}" if padding.offset == -1 else "where({at} == {padding}, -1, {at})"
    index = it.temporary(formula, index.sizes, "i64", at=index, padding=padding)
    sizes, rows = terms.sizes, [None for _ in index.sizes]
    lookup = Lookup(0, layout.sizes[0], layout.strides[0])
    write = layout.pick([*rows, 1], sizes).access(lookups=(lookup,))
    reads = index.pick([*range(len(rows)), None], sizes).access(), terms.access(from_memory=True)
    zeros = Statement(layout.sizes, 2, layout.access(), "0", ())
    return it.make(
        Kind.SCATTER, layout, kind, zeros, Statement(sizes, len(sizes), write, "{1}", reads)
    )


@rule("gather", "index_select")
def _gather_along(it: Builder) -> View:
    sizes, index = it.result()[0].sizes, it.view(it.given["index"])
    if not sizes or not index.sizes:
        raise Unsupported("a tensor has no axes")
    axis, axes = it.given["dim"] % len(sizes), range(len(sizes))
    places = axes if it.name == "gather" else [0 if at == axis else None for at in axes]
    kept = [None if at == axis else at for at in axes]
    return _gather(it, it.view(it.given["self"]), kept, {axis: index.pick(places, sizes)})


@rule("index", "_unsafe_index")
def _index(it: Builder) -> View:
    sizes, source = it.result()[0].sizes, it.view(it.given["self"])
    given = {at: each for at, each in enumerate(it.given["indices"]) if each is not None}
    views = {at: it.view(each) for at, each in given.items()}
    if any(it.type_of(each) not in ("i32", "i64") for each in given.values()):
        raise Unsupported("it selects by a mask")
    rank = max(len(view.sizes) for view in views.values())
    # The indices' axes stand in place of those that they subscript, if these are neighbours.
    first = min(views) if max(views) - min(views) < len(views) else 0
    kept: list[int | None] = [at for at in range(len(source.sizes)) if at not in views]
    kept[first:first] = [None] * rank
    for at, view in views.items():
        if it.name == "index":
            whole = View(None, (), (), source.sizes[at])
            formula = "where({at} < 0, {at} + {whole}, {at})"
            view = it.temporary(formula, view.sizes, "i64", at=view, whole=whole)
        before, own = first + rank - len(view.sizes), range(len(view.sizes))
        views[at] = view.pick(
            [*[None] * before, *own, *[None] * (len(sizes) - first - rank)], sizes
        )
    return _gather(it, source, kept, views)
