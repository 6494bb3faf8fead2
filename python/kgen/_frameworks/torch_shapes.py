"""The results of a call that does not run. Every extent that is a symbol stays one."""

from collections.abc import Sequence
from typing import Any

import torch

from .._dtypes import FRAMEWORK_NAMES, name_of
from .._op import Op
from .._spec import Spec
from .._syntax.reader import signature_of
from .._syntax.sizes import Sizes, length
from .._syntax.tree import Axis

# Stands for an extent that depends on data. Most ways to split an axis divide it.
_UNKNOWN_EXTENT = 5040


def example(number: Any) -> int:
    """The value that a symbolic size has in the call being traced, without fixing it to that."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    if number.node.has_hint():
        return int(number.node.hint)
    shapes, expression = number.node.shape_env, number.node.expr
    values = {}
    for symbol in expression.free_symbols:
        unknown, limits = shapes.is_unbacked_symint(symbol), shapes.var_to_range[symbol]
        guess = min(max(_UNKNOWN_EXTENT, limits.lower), limits.upper)
        values[symbol] = guess if unknown else shapes.size_hint(symbol)
    return int(expression.subs(values))


def _axes_of(op: Op, name: str) -> tuple[Axis, ...]:
    """A gradient's tensors have the axes of the forward op's."""
    signature = signature_of(op._text.decode())
    declared = {it.name: it.shape for it in (*signature.parameters, *signature.results)}
    return declared[name.removesuffix(".grad")] or ()


def sizes_of(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> Sizes:
    """Tensors with the wrong number of axes are passed over."""
    signature = signature_of(op._text.decode())
    axes = [axis for it in (*signature.parameters, *signature.results) for axis in it.shape or ()]
    stars = {axis.segments[0][0] for axis in axes if axis.star}
    given = {name: it for name, it in keywords.items() if isinstance(it, int)}
    sizes = Sizes({name: [it] if name in stars else it for name, it in given.items()})
    tensors = (
        (declared, [[[extent]] for extent in value.shape])
        for name, value in zip(op._slots.parameters, values, strict=True)
        if isinstance(value, torch.Tensor) and value.ndim >= len(declared := _axes_of(op, name)) - 1
    )
    sizes.solve(tensors, signature.defined)
    return sizes


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        shape, strides = (tuple(map(example, sizes)) for sizes in (value.shape, value.stride()))
        return Spec(shape, name_of(value.dtype), strides)
    if isinstance(value, torch.SymInt):
        return example(value)
    return 0.0 if hasattr(value, "__float__") and not isinstance(value, int) else value


def _common_device(op: Op, values: Sequence[Any]) -> Any:
    named = zip(op._slots.parameters, values, strict=True)
    devices = [(name, it.device) for name, it in named if isinstance(it, torch.Tensor)]
    first, device = devices[0]
    for name, other in devices:
        if other != device:
            raise ValueError(f"{op._name}: '{name}' is on {other}, but '{first}' is on {device}")
    return device


def new_results(
    op: Op, values: Sequence[Any], keywords: dict[str, Any], device: Any = None
) -> list[Any]:
    """Checked and laid out by the same binding as a real call's."""
    device, sizes = device or _common_device(op, values), sizes_of(op, values, keywords)
    conditions = [length(one) == length(other) for one, other in sizes.equal]
    # What is required of data-dependent extents decides their examples. The binding reports any
    # other mistake better than a failed condition does.
    for condition in conditions:
        if isinstance(condition, torch.SymBool) and not condition.node.has_hint():
            torch._check(condition)
    slots = op._bind(tuple(map(_stand_in, values)), keywords)[len(values) :]
    for condition in conditions:
        torch._check(condition)

    results = []
    for name, (extents, steps, kind) in zip(op._slots.results, slots, strict=True):
        spans = sizes.spans(_axes_of(op, name))
        shape = list(extents if spans is None else map(length, spans))
        strides, stride = list(steps), 1
        for *_, axis in sorted(zip(steps, extents, range(len(shape)), strict=True)):
            strides[axis] = stride
            stride = stride * torch.sym_max(shape[axis], 1)
        dtype = getattr(torch, FRAMEWORK_NAMES[kind])
        results.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
    return results
