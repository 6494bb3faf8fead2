"""The two torch operators that stand for every kgen op in a traced graph.

The first argument of each is JSON that holds the op's text, its options and the form of the call.
So a graph means the same in any process, and torch's caches tell two bodies of one name apart.
"""

import functools
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .. import _forms
from .._dtypes import FRAMEWORK_NAMES, name_of
from .._op import Op, rebuild
from .._spec import Spec
from . import calls
from .torch_autograd import gradients, remember

_LIBRARY = torch.library.Library("kgen", "DEF")
# A new result follows its input's axis order, so the compiler must not choose other strides.
_TAG = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
_LIBRARY.define(
    "call(str form, Tensor[] tensors, SymInt[] integers, float[] reals) -> Tensor[]",
    tags=(_TAG, torch.Tag.pt2_compliant_tag),
)
# `written` holds the inout tensors and then the results.
_LIBRARY.define(
    "update(str form, Tensor[] tensors, SymInt[] integers, float[] reals, Tensor(a!)[] written)"
    " -> ()",
    tags=(_TAG, torch.Tag.pt2_compliant_tag),
)

# The ops that were traced in this process, which have their plans already.
_traced: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()


def encode(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `kgen::update`; `kgen::call` takes all but the last."""
    lists: dict[str, list[Any]] = {"tensors": [], "integers": [], "reals": [], "written": []}
    sources: list[Any] = []
    for (name, kind, inout, _), value in zip(op._parameters, values, strict=True):
        if value is None or (kind == "fn" and isinstance(value, str)):
            sources.append(value)
            continue
        if kind == "tensor" and isinstance(value, torch.Tensor):
            source = "written" if inout else "tensors"
        elif kind == "scalar" and isinstance(value, int | torch.SymInt):
            source = "integers"
        elif kind == "scalar" and hasattr(value, "__float__") and not torch.is_tensor(value):
            source, value = "reals", float(value)
        else:
            wanted = {"tensor": "a tensor", "scalar": "a number", "fn": "the name of a function"}
            found = type(value).__name__
            raise TypeError(f"{op._name}: '{name}' must be {wanted[kind]}, not {found}")
        sources.append([source, len(lists[source])])
        lists[source].append(value)
    form = _forms.form_of(op, keywords=keywords, arguments=sources)
    _traced.setdefault(form, op)
    return form, *lists.values()


@functools.lru_cache(maxsize=1024)
def _read(form: str) -> tuple[Op, list[Any], dict[str, Any]]:
    op, fields = _traced.get(form) or rebuild(form), json.loads(form)
    return op, fields["arguments"], fields["keywords"]


def _decode(form: str, *lists: Sequence[Any]) -> tuple[Op, tuple[Any, ...], dict[str, Any]]:
    op, sources, keywords = _read(form)
    named = dict(zip(("tensors", "integers", "reals", "written"), lists, strict=False))
    return op, tuple(named[it[0]][it[1]] if type(it) is list else it for it in sources), keywords


def _example(number: Any) -> int:
    """The value that a symbolic size has in the call being traced, without fixing it to that."""
    hint = number.node.hint if isinstance(number, torch.SymInt) else None
    return int(number if hint is None else hint)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return _example(value) if isinstance(value, torch.SymInt) else value
    shape, strides = (tuple(map(_example, sizes)) for sizes in (value.shape, value.stride()))
    return Spec(shape, name_of(value.dtype), strides)


def _new_results(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """Laid out by the same binding as a real call's. Only dynamic sizes stay symbolic."""
    slots = op._bind(tuple(map(_stand_in, values)), keywords)
    symbols: dict[str, Any] = {}
    first: Any = None
    for name, value, slot in zip(op._slots.parameters, values, slots, strict=False):
        if slot is None:
            continue
        first = first or (name, value.device)
        if value.device != first[1]:
            raise ValueError(
                f"{op._name}: '{name}' is on {value.device}, but '{first[0]}' is on {first[1]}"
            )
        for size, extent, free in zip(value.shape, slot[0], slot[3], strict=True):
            torch._check(size == (symbols.setdefault(free, size) if free else extent))

    results = []
    for extents, steps, kind, names in slots[len(values) :]:
        shape = [symbols.get(name, extent) for name, extent in zip(names, extents, strict=True)]
        strides, stride = list(steps), 1
        for *_, axis in sorted(zip(steps, extents, range(len(shape)), strict=True)):
            strides[axis] = stride
            stride = stride * torch.sym_max(shape[axis], 1)
        dtype = getattr(torch, FRAMEWORK_NAMES[kind])
        results.append(torch.empty_strided(shape, strides, dtype=dtype, device=first[1]))
    return results


def _run(form: str, *lists: Sequence[Any]) -> list[Any]:
    op, values, keywords = _decode(form, *lists)
    return list(calls.as_tuple(op._run(values, keywords)))


def _update(form: str, *lists: Sequence[Any]) -> None:
    op, values, keywords = _decode(form, *lists)
    outs = lists[-1][len(lists[-1]) - len(op._slots.results) :]
    results = calls.as_tuple(op._run(values, keywords | op._out_keyword(outs)))
    for out, result in zip(outs, results, strict=True):
        if result is not out:
            out.copy_(result)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    op, values, keywords = _decode(*inputs)
    remember(ctx, op, keywords, values, output)
    ctx.places = [place for place, value in enumerate(values) if torch.is_tensor(value)]


def _backward(context: Any, seeds: list[Any]) -> tuple[Any, ...]:
    _, flags, *numbers = context.needs_input_grad
    wanted = [False] * len(context.others)
    for place, flag in zip(context.places, flags, strict=True):
        wanted[place] = flag
    found = gradients(context, wanted, seeds)
    # torch takes an empty list for a list of tensors.
    return None, [found[at] for at in context.places], *([] if it == [] else None for it in numbers)


_LIBRARY.impl("call", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("update", _update, "CompositeExplicitAutograd")
torch.library.register_fake("kgen::call", lambda *it: _new_results(*_decode(*it)), lib=_LIBRARY)
torch.library.register_fake("kgen::update", lambda *_: None, lib=_LIBRARY)
torch.library.register_autograd("kgen::call", _backward, setup_context=_remember, lib=_LIBRARY)


def call(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    *arguments, inouts = encode(op, values, keywords)
    if not inouts:
        return list(torch.ops.kgen.call.default(*arguments))
    # torch's compiler takes no operator that both writes arguments and returns a list.
    results = _new_results(op, values, keywords)
    torch.ops.kgen.update.default(*arguments, inouts + results)
    return results
