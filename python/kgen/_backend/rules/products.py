"""GEMMs and convolutions."""

import torch

from ..builder import Builder
from ..elementwise import FLOATS, literal
from ..sizes import Unsupported, product, row_major
from ..values import Kind, Statement, View, in_memory, through_copies
from .table import rule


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
    reads = [in_memory(each) if is_summed else each.access() for each in (a, b)]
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
    reason = "the back end has no rule for such a convolution"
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
