"""GEMMs."""

import torch

from ..builder import Builder
from ..elementwise import FLOATS, literal
from ..sizes import Unsupported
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
