"""Splits a training graph into its forward and backward parts, and so picks what is saved."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

_aten = torch.ops.aten
_GEMMS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default)
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)


def _bytes(node: Any) -> str:
    traced = node.meta["val"]
    return str(traced.numel() * traced.dtype.itemsize)


def partition(module: Any, inputs: Any, **keywords: Any) -> Any:
    """torch's minimum cut takes a GEMM's result to be in memory anyway, and so free to save.

    With an epilogue it is not. So where a residual is added to a result that nothing else needs,
    the sum may not be computed again from it.
    """
    nodes = list(module.graph.nodes)
    has_checkpoints = any("recompute" in node.meta for node in nodes)
    for node in () if has_checkpoints else nodes:
        if node.target not in _GEMMS:
            continue
        last = node
        while len(last.users) == 1 and (last is node or last.target in _RESHAPES):
            (last,) = last.users
        if last.target is _aten.add.Tensor and _bytes(last) == _bytes(node):
            last.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(module, inputs, **keywords)
