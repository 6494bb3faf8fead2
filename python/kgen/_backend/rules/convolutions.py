"""Convolutions, as GEMMs over windows of their input."""

from ..builder import Builder
from ..sizes import Unsupported, product, row_major
from ..values import Access, Kind, Lookup, Statement, View, in_memory, through_copies
from .table import fallback, rule


def _has_channels_last(view: View) -> bool:
    return bool(view.strides[1] == 1 and view.sizes[1] != 1 and product(view.sizes[2:]) != 1)


def _channels_last(it: Builder, view: View) -> View:
    """An input or a weight, copied only if its channels are not innermost."""
    n, *rest, c = row_major((view.sizes[0], *view.sizes[2:], view.sizes[1]))
    layout, found = View(None, view.sizes, (n, c, *rest)), through_copies(view)
    if found.broadcast(view.sizes).strides == layout.broadcast(view.sizes).strides:
        return found._replace(strides=layout.strides)
    return it.map("{x}", layout, it.result()[1], x=view)


@rule("convolution")
def _convolution(it: Builder) -> View:
    (layout, kind), given = it.result(), it.given
    rank, axes = len(layout.sizes), range(2, len(layout.sizes))
    if given["transposed"] or given["groups"] != 1:
        raise Unsupported("it is transposed or has groups")
    if kind not in ("f16", "bf16") or not _has_channels_last(layout):
        raise Unsupported("kgen's convolution is faster only in 16 bits, with channels last")
    # A list of one number stands for all the axes.
    steps, padding, dilation = (
        [it.size(given[name][(at - 2) % len(given[name])]) for at in axes]
        for name in ("stride", "padding", "dilation")
    )
    x, weight = (_channels_last(it, it.view(given[name])) for name in ("input", "weight"))
    if any(type(each) is not int for each in (*steps, *padding, *dilation, *weight.sizes)):
        raise Unsupported("its window varies")
    # The loops are the result's axes, the taps, and the input's channels.
    sizes, taps = (*layout.sizes, *weight.sizes[2:], weight.sizes[1]), [None for _ in axes]
    reads = [in_memory(weight.pick([None, 0, *taps, *axes, 1], sizes))]
    lookups = []
    for at, step, before, gap in zip(axes, steps, padding, dilation, strict=True):
        moves = {at: step, rank + at - 2: gap}
        lookups.append(Lookup(len(reads), x.sizes[at], x.strides[at], is_window=True))
        reads.append(Access(None, tuple(moves.get(loop, 0) for loop in range(len(sizes))), -before))
    formula = f"sum({{over}}: pad({{{len(reads)}}}, 0) * {{0}})"
    x = x.pick([0, None, *taps, *taps, 1], sizes)
    reads.append(x.access(lookups=tuple(lookups), from_memory=True))
    if given["bias"] is not None:
        formula += f" + {{{len(reads)}}}"
        bias = through_copies(it.view(given["bias"]))
        reads.append(bias.pick([None, 0, *taps, *taps, None], sizes).access())
    write = layout.pick([*range(rank), *taps, None], sizes).access()
    if product(weight.sizes[1:]) == 1:
        raise Unsupported("it sums nothing")
    return it.make(Kind.GEMM, layout, kind, Statement(sizes, rank, write, formula, tuple(reads)))


@fallback("convolution")
def _around_convolution(it: Builder, reason: str) -> View:
    """kgen only lays out the input and adds the bias, since both fuse with their neighbours."""
    (layout, kind), given = it.result(), it.given
    if len(layout.sizes) != len(given["stride"]) + 2:
        raise Unsupported(reason)
    bias = None if given["bias"] is None else it.view(given["bias"])
    x = it.view(given["input"])
    x = _channels_last(it, x) if _has_channels_last(layout) else x
    plain = it.graph.call(it.node, reason, (x, given["weight"], None, *it.node.args[3:]), {})
    assert isinstance(plain, View)
    if bias is None:
        return plain
    bias = bias.pick([None, 0, *[None] * (len(layout.sizes) - 2)], layout.sizes)
    return it.map("{x} + {bias}", layout, kind, x=plain, bias=bias)
