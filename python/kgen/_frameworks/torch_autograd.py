"""The derivatives of torch calls, eager or traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import _core
from .._op import Op
from .calls import as_tuple
from .derivatives import Point, Runner


def has_tangents(tensors: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(it).tangent is not None for it in tensors
    )


def remember(
    context: Any,
    op: Op,
    keywords: dict[str, Any],
    values: Sequence[Any],
    results: Sequence[Any],
    run: Runner,
) -> None:
    """Keeps what `gradients` needs."""
    context.op, context.keywords, context.run = op, keywords, run
    # Autograd's threads are outside the caller's `kgen.options` block.
    context.options = _core.block_options.get(None)
    tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
    context.others = [None if isinstance(value, torch.Tensor) else value for value in values]
    saved = () if (op._plain or op)._forward else op._slots.saved
    context.save_for_backward(*tensors, *(results[place] for place in saved))
    context.set_materialize_grads(False)


def _at_point(context: Any, work: Callable[[Point, Sequence[Any]], list[Any]]) -> list[Any]:
    """`work` takes the call that was remembered, and its saved results."""
    tensors = context.saved_tensors
    values = [b if a is None else a for a, b in zip(tensors, context.others, strict=False)]
    token = context.options and _core.block_options.set(context.options)
    try:
        point = Point(context.op, values, context.keywords, context.run)
        return work(point, tensors[len(values) :])
    finally:
        if token:
            _core.block_options.reset(token)


def gradients(context: Any, wanted: Sequence[bool], seeds: Sequence[Any]) -> list[Any]:
    """One entry for each parameter."""
    return _at_point(context, lambda point, saved: point.gradients(wanted, seeds, saved))


def run_eagerly(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> Sequence[Any]:
    return as_tuple(op(*values, **keywords))


class KgenFunction(torch.autograd.Function):
    """Autograd for eager calls, at a fraction of the cost of a registered operator's."""

    @staticmethod
    def forward(context: Any, op: Op, keywords: dict[str, Any], *values: Any) -> Any:
        results = as_tuple(op._run(values, keywords))
        remember(context, op, keywords, values, results, run_eagerly)
        if forward_ad._current_level >= 0:
            context.save_for_forward(*(it if torch.is_tensor(it) else None for it in values))
            context.results = [(it.shape, it.dtype, it.device) for it in results]
        return results

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        return None, None, *gradients(context, context.needs_input_grad[2:], seeds)

    @staticmethod
    def jvp(context: Any, _op: None, _keywords: None, *directions: Any) -> Any:
        def work(point: Point, _: Sequence[Any]) -> list[Any]:
            pairs = zip(directions, point.values, strict=True)
            return point.tangents([it if it is None else it.to(like.dtype) for it, like in pairs])

        found = []
        for it, (shape, dtype, device) in zip(
            _at_point(context, work), context.results, strict=True
        ):
            if it is None and dtype.is_floating_point:
                it = torch.zeros(shape, dtype=dtype, device=device)
            found.append(it if dtype.is_floating_point else None)
        return tuple(found)
