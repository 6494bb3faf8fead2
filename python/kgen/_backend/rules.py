"""What each of torch's operators computes, as statements. A rule that cannot say, refuses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from .builder import TYPES, Builder, counter
from .elementwise import COMPARISONS, CONVERSIONS, FLOATS, FORMULAS, UNPROMOTED, literal
from .sizes import Size, Unsupported, hint, product, quotient, row_major, tidy
from .values import Access, Kind, Lookup, Statement, View, operands_at, through_copies

Rule = Callable[[Builder], Any]
RULES: dict[str, Rule] = {}
# kgen fuses a tensor that is written in this many pieces.
_MOST_PIECES = 8


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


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


def _joined(it: Builder, axis: int, pieces: Sequence[tuple[Size, View | None]]) -> View:
    """The pieces end to end, where None is zeros. They are cut to one length, and numbered."""
    layout, kind = it.result()
    lengths = [length for length, _ in pieces]
    unit = math.gcd(*lengths) if all(type(each) is int for each in lengths) else lengths[0]
    counts = [quotient(length, unit) for length in lengths]
    if any(type(count) is not int for count in counts) or sum(filter(None, counts)) > _MOST_PIECES:
        raise Unsupported("its pieces are too many or too unequal")
    sizes = (*layout.sizes[:axis], unit, *layout.sizes[axis + 1 :])
    statements: list[Statement] = []
    for count, (_, piece) in zip(counts, pieces, strict=True):
        for at in range(count or 0):
            start = tidy(len(statements) * unit * layout.strides[axis])
            part = View(None, sizes, layout.strides, start)
            if piece is None:
                statements.append(it.statement("{x}", {"x": 0}, part, kind, exact=False))
                continue
            offset = tidy(piece.offset + at * unit * piece.strides[axis])
            source = {"x": piece._replace(sizes=sizes, offset=offset)}
            statements.append(it.statement("{x}", source, part, kind, exact=False))
    return it.make(Kind.MAP, layout, kind, *statements)


@rule("cat")
def _concatenate(it: Builder) -> View:
    layout, kind = it.result()
    axis = it.given["dim"] % len(layout.sizes)
    # torch lets a vector of no elements join anything.
    tensors = [each for each in it.given["tensors"] if str(each.meta["val"].numel()) != "0"]
    pieces = [it.view(each) for each in tensors]
    if any(it.type_of(each) != kind for each in tensors):
        raise Unsupported("its pieces differ in type")
    return _joined(it, axis, [(piece.sizes[axis], piece) for piece in pieces])


@rule("slice_backward")
def _padded_slice(it: Builder) -> View:
    sizes = it.result()[0].sizes
    piece, axis = it.view(it.given["grad_output"]), it.given["dim"] % len(sizes)
    start = it.size(it.given["start"])
    if it.size(it.given["step"]) != 1 or type(start) is not int:
        raise Unsupported("its slice has gaps, or a start that varies")
    start = tidy(start + sizes[axis]) if start < 0 else start
    after = tidy(sizes[axis] - start - piece.sizes[axis])
    if hint(start) < 0:
        raise Unsupported("its slice starts outside the tensor")
    pieces = [(start, None), (piece.sizes[axis], piece), (after, None)]
    return _joined(it, axis, [each for each in pieces if each[0] != 0])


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
            if kind == "bool" or (own in FLOATS and kind not in FLOATS):
                raise Unsupported("it converts its terms to integers")
            formula = formula.replace("{0}", f"{kind}({{0}})")
        correction = 1 if it.given.get("correction") is None else it.given["correction"]
        if is_variance and correction != 0:
            reads.append(Access(None, (0,) * rank, count))
            formula = f"({formula}) * {{1}} / maximum({{1}} - {literal(correction, 'f32')}, 0.0)"
        places = kept if len(layout.sizes) == rank else range(len(kept))
        write = layout.pick([*places, *[None] * len(reduced)], sizes).access()
        made = Statement(sizes, len(kept), write, formula, tuple(reads))
        results.append(it.make(Kind.MAP if count == 1 else Kind.REDUCTION, layout, kind, made))
    return results if isinstance(it.node.meta["val"], list | tuple) else results[0]


def _in_memory(view: View) -> Access:
    """An operand of tensor cores. It skips copies, unless they change its contiguous axis."""
    found = through_copies(view)
    pairs = zip(view.sizes, view.strides, found.strides, strict=True)
    is_alike = any(size != 1 and a == b == 1 for size, a, b in pairs)
    return (found if is_alike else view).access(from_memory=True)


@rule("mm", "bmm", "addmm", "baddbmm")
def _matrix_product(it: Builder) -> View:
    layout, kind = it.result()
    alpha, beta = (it.given.get(name, 1) for name in ("alpha", "beta"))
    if kind not in FLOATS:
        raise Unsupported("it multiplies integers")
    if any(isinstance(each, torch.fx.Node) for each in (alpha, beta)):
        raise Unsupported("its factors vary")
    *added, a, b = (it.view(each) for each in it.given.values() if isinstance(each, torch.fx.Node))
    sizes, rank = (*layout.sizes, a.sizes[-1]), len(layout.sizes)
    *batch, m, n = range(rank)
    a, b = a.pick([*batch, m, None, n], sizes), b.pick([*batch, None, n, m], sizes)
    is_summed = sizes[-1] != 1
    formula = "sum({over}: {0} * {1})" if is_summed else "{0} * {1}"
    reads = [_in_memory(each) if is_summed else each.access() for each in (a, b)]
    if alpha != 1:
        formula += f" * {literal(alpha, kind)}"
    if added and beta != 0:
        formula += " + {2}" if beta == 1 else f" + {{2}} * {literal(beta, kind)}"
        term = through_copies(added[0]).broadcast(layout.sizes)
        reads.append(term.pick([*range(rank), None], sizes).access())
    write = layout.pick([*range(rank), None], sizes).access()
    made = Statement(sizes, rank, write, formula, tuple(reads))
    return it.make(Kind.GEMM if is_summed else Kind.MAP, layout, kind, made)


def _laid_out_like(it: Builder, view: View, result: View) -> View:
    """A convolution's input, with its channels innermost if the result's are."""
    if result.strides[1] != 1 or result.sizes[1] == 1 or product(result.sizes[2:]) == 1:
        return view
    n, *rest, c = row_major((view.sizes[0], *view.sizes[2:], view.sizes[1]))
    layout, found = View(None, view.sizes, (n, c, *rest)), through_copies(view)
    if found.broadcast(view.sizes).strides == layout.broadcast(view.sizes).strides:
        return found._replace(strides=layout.strides)
    return it.map("{x}", layout, it.result()[1], x=view)


@rule("convolution")
def _convolution(it: Builder) -> View:
    """kgen only lays out the input and adds the bias, since both fuse with their neighbours."""
    reason = "torch's convolutions are faster"
    (layout, kind), given = it.result(), it.given
    if len(layout.sizes) != len(given["stride"]) + 2:
        raise Unsupported(reason)
    bias = None if given["bias"] is None else it.view(given["bias"])
    x = _laid_out_like(it, it.view(given["input"]), layout)
    plain = it.graph.call(it.node, reason, (x, given["weight"], None, *it.node.args[3:]), {})
    assert isinstance(plain, View)
    if bias is None:
        return plain
    bias = bias.pick([None, 0, *[None] * (len(layout.sizes) - 2)], layout.sizes)
    return it.map("{x} + {bias}", layout, kind, x=plain, bias=bias)


@rule(
    *(f"_scaled_dot_product_{it}_attention" for it in ("flash", "cudnn", "efficient")),
    "_scaled_dot_product_flash_attention_for_cpu",
)
def _attention(it: Builder) -> list[View]:
    given, (layout, kind) = it.given, it.result()
    if any(user.users and user.args[1] != 0 for user in it.node.users):
        raise Unsupported("torch's gradient of attention is faster, and needs torch's statistics")
    if given["dropout_p"] != 0 or given.get("attn_bias") or given.get("attn_mask"):
        raise Unsupported("it has dropout or a tensor for a mask")
    q, k, v = (it.view(given[name]) for name in ("query", "key", "value"))
    if kind == "f32" or len(q.sizes) != 4 or k.sizes[:3] != v.sizes[:3]:
        raise Unsupported("kgen fuses attention only in 16 bits, over four axes")
    (batch, heads, queries, depth), (_, groups, keys, _) = q.sizes, k.sizes
    sharers = quotient(heads, groups)
    if sharers is None or type(depth) is not int or 1 in (queries, keys, depth):
        raise Unsupported("it has one query or key, or heads whose size or sharing varies")
    if given["is_causal"] and queries != keys and "flash" in it.name and "cpu" not in it.name:
        raise Unsupported("this kernel of torch's has its own alignment of queries to keys")

    def by_group(view: View) -> View:
        b, h, *rest = view.strides
        sizes = (batch, groups, sharers, *view.sizes[2:])
        return view._replace(sizes=sizes, strides=(b, tidy(h * sharers), h, *rest))

    def step(formula: str, sizes: Any, kept: int, *reads: Access) -> View:
        own = View(None, sizes[:kept], row_major(sizes[:kept]))
        write = own.pick([*range(kept), *[None] * (len(sizes) - kept)], sizes).access()
        return it.make(Kind.SCORES, own, "f32", Statement(sizes, kept, write, formula, reads))

    rows, row = (batch, groups, sharers, queries), [0, 1, 2, 3]
    pairs, sizes = (*rows, keys), (*rows, keys, depth)
    scale = literal(depth**-0.5 if given["scale"] is None else given["scale"], "f32")
    formula = f"sum({{over}}: {{0}} * {{1}}) * {scale}"
    operands = by_group(q).pick([*row, None, 4], sizes), k.pick([0, 1, None, None, 2, 3], sizes)
    z = step(formula, sizes, 5, *map(_in_memory, operands))
    if given["is_causal"]:
        places = counter(pairs, 4).access(), counter(pairs, 3).access()
        z = step("where({1} <= {2}, {0}, -inf)", pairs, 5, z.access(), *places)
    peak = step("max({over}: {0})", pairs, 4, z.access()).pick([*row, None], pairs)
    p = step("exp({0} - {1})", pairs, 5, z.access(), peak.access())
    total = step("sum({over}: {0})", pairs, 4, p.access())
    sizes = (*rows, v.sizes[3], keys)
    reads = (
        p.pick([*row, None, 4], sizes).access(),
        _in_memory(v.pick([0, 1, None, None, 3, 2], sizes)),
        total.pick([*row, None, None], sizes).access(),
    )
    write = by_group(layout).pick([*row, 4, None], sizes).access()
    made = Statement(sizes, 5, write, f"sum({{over}}: {kind}({{0}}) * {{1}}) / {{2}}", reads)
    return [it.make(Kind.ATTENTION, layout, kind, made)]
