"""The forward pass of attention."""

from collections.abc import Sequence

from ..builder import Builder, counter
from ..elementwise import literal
from ..sizes import Size, Sizes, Unsupported, hint, product, quotient, row_major, tidy
from ..values import Access, Kind, Statement, View, in_memory
from .pieces import joined
from .table import rule

# The largest head that a chain of GEMMs takes, as do torch's fast kernels.
_LARGEST_HEAD = 256
# The scores of larger ones are stored, for so few queries at a time that they take at most this
# many times the memory of the operands.
_MOST_SCRATCH = 4
_ROW = [0, 1, 2, 3]


def _by_group(view: View, groups: Size) -> View:
    """With its heads as two axes: that of the keys' heads, and the queries' within one."""
    (batch, heads, *sizes), (b, h, *strides) = view.sizes, view.strides
    sharers = quotient(heads, groups)
    return View(
        view.value,
        (batch, groups, sharers, *sizes),
        (b, tidy(h * sharers), h, *strides),
        view.offset,
    )


def _attend(it: Builder, operands: Sequence[View], layout: View, first: int, fused: bool) -> View:
    """For the queries from `first` on, as many as `layout` has."""
    (q, k, v), type = operands, it.result()[1]
    q, result = _by_group(q, k.sizes[1]), _by_group(layout, k.sizes[1])
    q = q._replace(offset=tidy(q.offset + first * q.strides[3]))
    rows, keys, depth = result.sizes[:4], k.sizes[2], q.sizes[4]

    def step(
        kind: Kind, formula: str, sizes: Sizes, kept: int, *reads: Access, type: str = "f32"
    ) -> View:
        own = View(None, sizes[:kept], row_major(sizes[:kept]))
        write = own.pick([*range(kept), *[None] * (len(sizes) - kept)], sizes).access()
        made = Statement(sizes, kept, write, formula, reads)
        return it.make(Kind.SCORES if fused else kind, own, type, made)

    pairs, sizes = (*rows, keys), (*rows, keys, depth)
    scale = literal(depth**-0.5 if it.given["scale"] is None else it.given["scale"], "f32")
    factors = q.pick([*_ROW, None, 4], sizes), k.pick([0, 1, None, None, 2, 3], sizes)
    formula = f"sum({{over}}: {{0}} * {{1}}) * {scale}"
    z = step(Kind.GEMM, formula, sizes, 5, *map(in_memory, factors))
    if it.given["is_causal"]:
        places = counter(pairs, 4).access(), counter(pairs, 3)._replace(offset=first).access()
        z = step(Kind.MAP, "where({1} <= {2}, {0}, -inf)", pairs, 5, z.access(), *places)
    peak = step(Kind.REDUCTION, "max({over}: {0})", pairs, 4, z.access()).pick([*_ROW, None], pairs)
    p = step(Kind.MAP, "exp({0} - {1})", pairs, 5, z.access(), peak.access())
    total = step(Kind.REDUCTION, "sum({over}: {0})", pairs, 4, p.access())
    if not fused:
        p = step(Kind.MAP, "{0}", pairs, 5, p.access(), type=type)
    sizes = (*rows, v.sizes[3], keys)
    reads = (
        p.pick([*_ROW, None, 4], sizes).access(from_memory=not fused),
        in_memory(v.pick([0, 1, None, None, 3, 2], sizes)),
        total.pick([*_ROW, None, None], sizes).access(),
    )
    write = result.pick([*_ROW, 4, None], sizes).access()
    made = Statement(sizes, 5, write, f"sum({{over}}: {type}({{0}}) * {{1}}) / {{2}}", reads)
    return it.make(Kind.ATTENTION if fused else Kind.GEMM, layout, type, made)


def _attend_in_parts(it: Builder, operands: Sequence[View], layout: View) -> View:
    (batch, heads, queries, depth), keys = layout.sizes, operands[1].sizes[2]
    # A score takes 4 bytes and its weight 2, and an element of an operand 2.
    scratch = 3 * hint(product([batch, heads, queries, keys]))
    room = _MOST_SCRATCH * sum(hint(product(each.sizes)) for each in (*operands, layout))
    counts = [count for count in (1, 2, 4, 8) if scratch <= count * room]
    if not counts or type(queries) is not int or queries % counts[0]:
        raise Unsupported("its heads are too large to fuse, and its scores to store")
    length = queries // counts[0]
    if length == queries:
        return _attend(it, operands, layout, 0, fused=False)
    sizes = batch, heads, length, depth
    part = View(None, sizes, row_major(sizes))
    parts = [_attend(it, operands, part, first, fused=False) for first in range(0, queries, length)]
    return joined(it, 2, [(length, each) for each in parts])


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
    (_, heads, queries, depth), (_, groups, keys, _) = q.sizes, k.sizes
    if quotient(heads, groups) is None or type(depth) is not int or 1 in (queries, keys, depth):
        raise Unsupported("it has one query or key, or heads whose size or sharing varies")
    if given["is_causal"] and queries != keys and "flash" in it.name and "cpu" not in it.name:
        raise Unsupported("this kernel of torch's has its own alignment of queries to keys")

    if depth > _LARGEST_HEAD:
        return [_attend_in_parts(it, (q, k, v), layout)]
    return [_attend(it, (q, k, v), layout, 0, fused=True)]
