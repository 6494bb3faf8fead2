"""Calls on JAX arrays, as custom calls of XLA. python/src/Xla.cpp runs them."""

import functools
import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _core, _forms, _views
from .._dtypes import name_of, numpy_type
from .._op import Op, through
from .._spec import Spec, spec
from . import calls

_TARGET = "kgen"
for _platform, _handler in _core.xla_handlers().items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


def _constant(op: Op, name: str, kind: str, value: Any) -> Any:
    """A scalar or a function as the custom call's attribute has it, in a form that hashes."""
    if kind == "fn" and isinstance(value, str):
        return value
    if kind == "scalar" and isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"{op._name}: '{name}' does not fit in 64 bits")
        return "integer", int(value)
    if kind == "scalar" and isinstance(value, numbers.Real):
        return "bits", struct.unpack("q", struct.pack("d", value))[0]
    wanted = {"tensor": "an array", "scalar": "a number", "fn": "the name of a function"}[kind]
    message = f"{op._name}: '{name}' must be {wanted}, not {type(value).__name__}"
    if kind == "scalar" and isinstance(value, jax.Array):
        message += "; make it static, or declare it as a tensor with no axes"
    raise TypeError(message)


def _stand_in(array: Any, constant: Any) -> Any:
    if array is None:
        return 0 if isinstance(constant, tuple) else constant
    return Spec(tuple(array.shape), name_of(array.dtype), spec(array.shape, "f32").strides)


def _workspace_bytes(op: Op, specs: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    """Compiles now, for the default GPU, since XLA allocates before a program runs."""
    emulated = op._own_options().get("target", "").startswith("emu:")
    if emulated or jax.default_backend() == "cpu":
        return 0
    return op._prepare_on(specs, keywords, _core.gpu(jax.local_devices()[0].local_hardware_id))


def _custom_call(
    op: Op, arrays: Sequence[Any], constants: Sequence[Any], keywords: dict[str, Any]
) -> list[Any]:
    """The results and then the inout tensors. Both sequences have an entry for each parameter."""
    specs = tuple(map(_stand_in, arrays, constants))
    slots = op._bind(specs, keywords)
    arguments = [
        {"shape": slot[0], "strides": slot[1], "type": slot[2]}
        if slot
        else dict([constant])
        if isinstance(constant, tuple)
        else constant
        for slot, constant in zip(slots, constants, strict=False)
    ]
    form = _forms.form_of(op, keywords=keywords, arguments=arguments)
    op._offer_to_xla()

    # XLA's buffers are row-major, so a result is declared with its axes in memory order.
    orders = [_views.memory_order(strides) for _, strides, *_ in slots[len(arrays) :]]
    types = [
        jax.ShapeDtypeStruct([shape[axis] for axis in order], numpy_type(kind))
        for (shape, _, kind), order in zip(slots[len(arrays) :], orders, strict=True)
    ]
    places = [place for place, array in enumerate(arrays) if array is not None]
    aliases = {}
    for operand, place in enumerate(places):
        if place in op._slots.inouts:
            aliases[operand] = len(types)
            types.append(jax.ShapeDtypeStruct(arrays[place].shape, arrays[place].dtype))
    types.append(jax.ShapeDtypeStruct([max(_workspace_bytes(op, specs, keywords), 1)], jnp.uint8))
    function = jax.ffi.ffi_call(
        _TARGET, types, vmap_method="sequential", input_output_aliases=aliases
    )
    results = list(function(*(arrays[place] for place in places), form=form))[:-1]
    for index, order in enumerate(orders):
        results[index] = results[index].transpose([order.index(it) for it in range(len(order))])
    return results


def _folded(gradient: Any, array: Any, view: _views.View | None) -> Any:
    """The gradient of an array, from that of a view of it."""
    if view is None:
        return gradient
    return jax.vjp(lambda it: _views.taken(it, view, jnp.broadcast_to), array)[1](gradient)[0]


@functools.lru_cache(maxsize=1024)
def _function(
    base: Op, constants: tuple[Any, ...], sizes: tuple[Any, ...], options: tuple[Any, ...]
) -> Callable[..., Any]:
    """It takes an array or None for each parameter."""
    keywords, count = dict(sizes), len(base._slots.results)
    op, training = (it.with_options(**dict(options)) for it in (base, base._training or base))

    def primal(*arrays: Any) -> list[Any]:
        return _custom_call(op, arrays, constants, keywords)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        calls.refuse_inout(op)
        arrays = [it and it.value for it in primals]
        results = _custom_call(training, arrays, constants, keywords)
        # What is kept may hold only arrays, so () and None say whether a gradient is wanted.
        wanted = [() if it and it.perturbed else None for it in primals]
        return results[:count], (arrays, wanted, [results[at] for at in training._slots.saved])

    def backward(kept: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        arrays, marks, saved = kept
        wanted = tuple(mark is not None for mark in marks)
        zero = jax.custom_derivatives.SymbolicZero
        seeds = [None if isinstance(it, zero) else it for it in cotangents]
        extra = seeds + [None] * (len(training._slots.results) - count) + saved
        vjp, blanks = training._derivative_for(wanted), [None] * len(extra)
        found = iter(_custom_call(vjp, arrays + extra, [*constants, *blanks], keywords))
        views = dict(op._views)
        return tuple(
            _folded(next(found), array, views.get(name)) if flag else None
            for name, array, flag in zip(op._slots.parameters, arrays, wanted, strict=True)
        )

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    compiled: Callable[..., Any] = jax.jit(function, inline=True)
    return compiled


def call(op: _core.Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    parts = calls.Call(op, arguments, keywords)
    op = parts.op
    if any(out is not None for out in parts.outs):
        raise TypeError(f"{op._name}: JAX arrays cannot be written, so there can be no 'out'")
    packed = {name for name, view in op._views if view == _views.BATCH}
    if packed:
        op = through(op._plain or op, tuple(it for it in op._views if it[0] not in packed))

    arrays: list[Any] = []
    constants = []
    for (name, kind, *_), value in zip(op._parameters, parts.values, strict=True):
        is_array = kind == "tensor" and hasattr(value, "shape")
        array: Any = value if is_array else None
        arrays.append(array[None] if is_array and name in packed else array)
        constants.append(None if is_array or value is None else _constant(op, name, kind, value))
    sizes, options = tuple(parts.keywords.items()), tuple(op._all_options().items())
    results = list(_function(op, tuple(constants), sizes, options)(*arrays))
    for index, name in enumerate(op._slots.results):
        if name in packed:
            results[index] = results[index].squeeze(0)
    return calls.returned(results)
