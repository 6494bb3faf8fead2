"""The gradients of torch calls, eager or traced."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _core
from .._op import Op
from .calls import as_tuple


def remember(
    context: Any, op: Op, keywords: dict[str, Any], values: Sequence[Any], results: Sequence[Any]
) -> None:
    """Keeps what `gradients` needs."""
    context.op, context.keywords = op, keywords
    # Autograd's threads are outside the caller's `kgen.options` block.
    context.options = _core.block_options.get(None)
    tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
    context.others = [None if isinstance(value, torch.Tensor) else value for value in values]
    context.save_for_backward(*tensors, *(results[place] for place in op._slots.saved))
    context.set_materialize_grads(False)


def gradients(context: Any, wanted: Sequence[bool], seeds: Sequence[Any]) -> list[Any]:
    """One entry for each parameter."""
    op, tensors, count = context.op, context.saved_tensors, len(context.others)
    values = [b if a is None else a for a, b in zip(tensors, context.others, strict=False)]
    vjp = op._derivative_for(tuple(wanted))
    token = context.options and _core.block_options.set(context.options)
    try:
        found = iter(as_tuple(vjp(*values, *seeds, *tensors[count:], **context.keywords)))
    finally:
        if token:
            _core.block_options.reset(token)
    return [next(found) if flag else None for flag in wanted]


class KgenFunction(torch.autograd.Function):
    """Autograd for eager calls, at a fraction of the cost of a registered operator's."""

    @staticmethod
    def forward(context: Any, op: Op, keywords: dict[str, Any], *values: Any) -> Any:
        results = as_tuple(op._run(values, keywords))
        remember(context, op, keywords, values, results)
        return results

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        return None, None, *gradients(context, context.needs_input_grad[2:], seeds)
