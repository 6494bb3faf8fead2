"""The torch calls that cannot simply run: those that autograd, autocast or a tracer must see."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .. import _core, _views
from .._op import Op, through
from .._symbolic import surely
from .calls import Call, refuse_inout, returned
from .torch_autograd import KgenFunction, has_tangents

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


def _without_views(op: Op, values: list[Any], every: bool) -> Op:
    """Takes in torch the views that it must know of, and returns the op with the rest."""
    kept = []
    for name, view in op._views:
        if name not in op._slots.parameters:
            continue
        place = op._slots.parameters.index(name)
        if every or view == _views.BATCH or getattr(values[place], "requires_grad", False):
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
        extents = zip(target.shape, result.shape, strict=False)
        alike = (target.ndim, target.dtype) == (result.ndim, result.dtype)
        if not alike or any(surely(a != b) for a, b in extents):
            raise ValueError(
                f"{call.op._name}: '{name}' is {target.dtype}{list(target.shape)}, "
                f"but must be {result.dtype}{list(result.shape)}"
            )
        target.copy_(result)
        delivered.append(out)
    return returned(delivered)


def _root(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def call(op: _core.Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if torch._C._is_tracing():
        raise RuntimeError(
            f"{op._name}: torch.jit.trace cannot see its kernels; use torch.export instead"
        )
    if torch._C._are_functorch_transforms_active() and any(
        torch.is_tensor(it) and torch._C._functorch.is_functorch_wrapped_tensor(it)
        for it in (*arguments, *keywords.values())
    ):
        raise TypeError(f"{op._name}: the transforms of torch.func are not supported")
    parts = Call(op, arguments, keywords)
    op, values = parts.op, parts.values
    if torch._C._is_any_autocast_enabled():
        _reconcile(op, values)
    outs = [out for out in parts.outs if out is not None]
    tensors = [each for each in (*values, *outs) if isinstance(each, torch.Tensor)]
    dual = has_tangents(tensors)
    differentiated = dual or (torch.is_grad_enabled() and any(it.requires_grad for it in tensors))
    traced = torch._C._len_torch_dispatch_stack() > 0 or any(
        each.is_meta
        or (
            type(each) not in _PLAIN
            and type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        )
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
        op = _without_views(op, values, traced or dual)
    if not traced:
        return _deliver(parts, KgenFunction.apply(op, parts.keywords, *values))
    if dual:
        raise ValueError(f"{op._name}: only plain tensors in eager calls can carry tangents")
    if any(map(_is_dtensor, tensors)):
        from . import torch_dtensor

        return _deliver(parts, torch_dtensor.call(op, values, parts.keywords))
    from . import torch_library

    return _deliver(parts, torch_library.call(op, values, parts.keywords))
