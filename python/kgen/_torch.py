"""The torch calls that cannot simply run: those that autograd, autocast or a tracer must see."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _core, _views
from ._calls import Call, as_tuple, refuse_inout, returned
from ._op import Op, through

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def lowered(tensor: Any) -> Any:
    """A float tensor in autocast's type, if autocast is on for its device."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _AUTOCAST_TYPES:
        return tensor
    device = tensor.device.type
    if not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _reconcile(op: Op, values: list[Any]) -> None:
    """Where tensors that must have one type have several, autocast's type settles it."""
    for places in op._slots.same_type:
        if len({getattr(values[place], "dtype", None) for place in places} - {None}) > 1:
            for place in places:
                values[place] = lowered(values[place])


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


def _without_views(op: Op, values: list[Any], traced: bool) -> Op:
    """Takes in torch the views that it must know of, and returns the op with the rest."""
    kept = []
    for name, view in op._views:
        if name not in op._slots.parameters:
            continue
        place = op._slots.parameters.index(name)
        if traced or view == _views.BATCH or getattr(values[place], "requires_grad", False):
            values[place] = _views.taken(values[place], view, torch.broadcast_to)
        else:
            kept.append((name, view))
    return through(op._plain or op, tuple(kept))


def _deliver(call: Call, results: Sequence[Any]) -> Any:
    """Copies results to `out`, which is a write that autograd and the tracers understand."""
    views, delivered = dict(call.op._views), []
    for name, result, out in zip(call.op._slots.results, results, call.outs, strict=False):
        view = views.get(name)
        if out is None:
            delivered.append(result.squeeze(0) if view == _views.BATCH else result)
            continue
        target = out if view is None else _views.taken(out, view, torch.broadcast_to)
        if (target.shape, target.dtype) != (result.shape, result.dtype):
            raise ValueError(
                f"{call.op._name}: '{name}' is {target.dtype}{list(target.shape)}, "
                f"but must be {result.dtype}{list(result.shape)}"
            )
        target.copy_(result)
        delivered.append(out)
    return returned(delivered)


def _root(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def call(op: _core.Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if torch._C._is_tracing():
        raise RuntimeError(
            f"{op._name}: torch.jit.trace cannot see its kernels; use torch.export instead"
        )
    parts = Call(op, arguments, keywords)
    op, values = parts.op, parts.values
    if torch._C._is_any_autocast_enabled():
        _reconcile(op, values)
    outs = [out for out in parts.outs if out is not None]
    tensors = [each for each in (*values, *outs) if isinstance(each, torch.Tensor)]
    differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    traced = torch._C._len_torch_dispatch_stack() > 0 or any(
        type(each) not in _PLAIN
        and type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        for each in tensors
    )
    if not (differentiated or traced):
        return op._run(tuple(values), parts.keywords | op._out_keyword(parts.outs))

    if outs:
        if not all(isinstance(out, torch.Tensor) for out in outs):
            raise TypeError(f"{op._name}: 'out' must hold torch tensors, as the arguments are")
        parts.bind_types_of_outs()
    if differentiated:
        refuse_inout(op)
        op = op._training or op
        # The gradient reads the inputs as they were before `out` was written.
        for out in outs:
            for place, value in enumerate(values):
                if isinstance(value, torch.Tensor) and _root(value) is _root(out):
                    values[place] = value.clone()
    if op._views:
        op = _without_views(op, values, traced)
    if traced:
        from . import _torch_library

        return _deliver(parts, _torch_library.call(op, values, parts.keywords))
    return _deliver(parts, KgenFunction.apply(op, parts.keywords, *values))
