"""Calls on DTensors. Each rank runs the op on its shards, where those are independent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._op import Op
from .._syntax.reader import definition_of
from .._syntax.survey import independent_axes
from .calls import functions_of
from .torch_autograd import run_eagerly
from .torch_shapes import example, new_results, sizes_of

# For one axis of the mesh: the axis that is sharded, of each tensor that is.
_Cut = dict[str, int]


def _common_mesh(op: Op, tensors: dict[str, Any]) -> Any:
    first = next(name for name, it in tensors.items() if isinstance(it, DTensor))
    mesh = tensors[first].device_mesh
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            if tensor.ndim > 0:
                raise TypeError(f"{op._name}: '{first}' is a DTensor, so '{name}' must be one too")
        elif tensor.device_mesh != mesh:
            raise ValueError(f"{op._name}: '{name}' and '{first}' are on different device meshes")
    return mesh


def _choose(cuts: list[_Cut], tensors: dict[str, Any], along: int) -> _Cut:
    """That of the first tensor which is sharded in a way that the op allows."""
    for name, tensor in tensors.items():
        placement = tensor.placements[along]
        for cut in cuts:
            if type(placement) is Shard and cut.get(name) == placement.dim % tensor.ndim:
                return cut
    return {}


def _placements(name: str, cuts: list[_Cut]) -> tuple[Any, ...]:
    return tuple(Shard(cut[name]) if name in cut else Replicate() for cut in cuts)


def _local(op: Op, name: str, tensor: Any, cuts: list[_Cut]) -> Any:
    placements = _placements(name, cuts)
    if tensor.placements != placements:
        if op._slots.parameters.index(name) in op._slots.inouts:
            raise ValueError(
                f"{op._name}: '{name}' is written, so its placements must be {placements}, "
                f"not {tensor.placements}"
            )
        tensor = tensor.redistribute(placements=placements)
    # A rank finds only its shards' share of the gradient of a tensor that all have.
    pairs = zip(placements, cuts, strict=True)
    shares = [Partial() if cut and name not in cut else it for it, cut in pairs]
    return tensor.to_local(grad_placements=shares)


def call(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    names = op._slots.parameters
    tensors = {name: it for name, it in zip(names, values, strict=True) if torch.is_tensor(it)}
    mesh = _common_mesh(op, tensors)
    spread = {name: it for name, it in tensors.items() if isinstance(it, DTensor)}
    wholes = new_results(op, values, keywords, "meta")

    sizes = {
        name: list(map(example, it)) if isinstance(it, list) else example(it)
        for name, it in sizes_of(op, values, keywords).values.items()
    }
    definition = definition_of(op._text.decode(), functions_of(op, values))
    written = {names[place] for place in op._slots.inouts}
    allowed = [it for it in independent_axes(definition, sizes, keywords) if written <= it.keys()]
    cuts = [_choose(allowed, spread, along) for along in range(mesh.ndim)]

    shards = [
        _local(op, name, value, cuts) if name in spread else value
        for name, value in zip(names, values, strict=True)
    ]
    results = run_eagerly(op, shards, keywords)
    return [
        DTensor.from_local(
            result, mesh, _placements(name, cuts), shape=whole.shape, stride=whole.stride()
        )
        for name, result, whole in zip(op._slots.results, results, wholes, strict=True)
    ]
