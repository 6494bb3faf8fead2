"""The torch operators that stand for every kgen op in a traced graph.

The first argument of each is JSON that holds the op's text, its options and the form of the call.
So a graph means the same in any process, and torch's caches tell two bodies of one name apart.
"""

import functools
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .. import _forms
from .._op import Op, rebuild
from .._syntax.reader import definition_of
from .._syntax.survey import gemm_flops
from . import calls
from .torch_autograd import gradients, has_tangents, remember
from .torch_shapes import new_results, sizes_of

_LIBRARY = torch.library.Library("kgen", "DEF")
_ARGUMENTS = "str form, Tensor[] tensors, SymInt[] integers, float[] reals"
# A new result follows its input's axis order, so the compiler must not choose other strides.
_STRIDES = getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order
_TAGS = (_STRIDES, torch.Tag.pt2_compliant_tag)
# Calls with a `_Varying` scalar go to twins of the operators, since a CUDA graph would fix it.
_UNCAPTURED = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_TAGS_BY_SUFFIX = {"": _TAGS, "_varying": _TAGS + _UNCAPTURED}

# The ops that were traced in this process, which have their plans already.
_traced: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()


class _Varying:
    """A float that changes from run to run. A graph can pass one only as a tensor on the host."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __float__(self) -> float:
        return float(self.tensor)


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
        elif kind == "scalar" and isinstance(value, _Varying):
            source, value = "tensors", value.tensor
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
def _read(form: str) -> tuple[Op, list[Any], dict[str, Any], list[int]]:
    """The op, where each argument is, the keywords, and the places of the varying scalars."""
    op, fields = _traced.get(form) or rebuild(form), json.loads(form)
    sources = fields["arguments"]
    scalars = (at for at, (_, kind, *_) in enumerate(op._parameters) if kind == "scalar")
    varying = [at for at in scalars if sources[at] and sources[at][0] == "tensors"]
    return op, sources, fields["keywords"], varying


def _decode(form: str, *lists: Sequence[Any]) -> tuple[Op, tuple[Any, ...], dict[str, Any]]:
    op, sources, keywords, varying = _read(form)
    named = dict(zip(("tensors", "integers", "reals", "written"), lists, strict=False))
    values = [named[it[0]][it[1]] if type(it) is list else it for it in sources]
    for place in varying:
        values[place] = _Varying(values[place])
    return op, tuple(values), keywords


def _run(form: str, *lists: Sequence[Any]) -> list[Any]:
    op, values, keywords = _decode(form, *lists)
    if has_tangents(lists[0]):
        raise ValueError(f"{op._name}: a call in a traced graph cannot carry tangents")
    return list(calls.as_tuple(op._run(values, keywords)))


def _update(form: str, *lists: Sequence[Any]) -> None:
    op, values, keywords = _decode(form, *lists)
    if has_tangents([*lists[0], *lists[-1]]):
        calls.refuse_inout(op)
    outs = lists[-1][len(lists[-1]) - len(op._slots.results) :]
    results = calls.as_tuple(op._run(values, keywords | op._out_keyword(outs)))
    for out, result in zip(outs, results, strict=True):
        if result is not out:
            out.copy_(result)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    op, values, keywords = _decode(*inputs)
    remember(ctx, op, keywords, values, output, call)
    ctx.places = [at for at, it in enumerate(values) if isinstance(it, torch.Tensor | _Varying)]


def _backward(context: Any, seeds: list[Any]) -> tuple[Any, ...]:
    _, flags, *numbers = context.needs_input_grad
    wanted = [False] * len(context.others)
    for place, flag in zip(context.places, flags, strict=True):
        wanted[place] = flag
    found = gradients(context, wanted, seeds)
    # torch takes an empty list for a list of tensors.
    return None, [found[at] for at in context.places], *([] if it == [] else None for it in numbers)


def _flops(form: str, *lists: Sequence[Any], out_val: Any = None) -> Any:
    op, values, keywords = _decode(form, *lists)
    definition = definition_of(op._text.decode(), calls.functions_of(op, values))
    wanted = [name.removesuffix(".grad") for name in op._slots.results] if op._forward else None
    return gemm_flops(definition, sizes_of(op, values, keywords), wanted)


_OPERATORS = []
for _suffix, _tags in _TAGS_BY_SUFFIX.items():
    _call, _write = f"call{_suffix}", f"update{_suffix}"
    _LIBRARY.define(f"{_call}({_ARGUMENTS}) -> Tensor[]", tags=_tags)
    # `written` holds the inout tensors and then the results.
    _LIBRARY.define(f"{_write}({_ARGUMENTS}, Tensor(a!)[] written) -> ()", tags=_tags)
    _LIBRARY.impl(_call, _run, "CompositeExplicitAutograd")
    _LIBRARY.impl(_write, _update, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"kgen::{_call}", lambda *it: new_results(*_decode(*it)), lib=_LIBRARY
    )
    torch.library.register_fake(f"kgen::{_write}", lambda *_: None, lib=_LIBRARY)
    torch.library.register_autograd(
        f"kgen::{_call}", _backward, setup_context=_remember, lib=_LIBRARY
    )
    _OPERATORS += [getattr(torch.ops.kgen, it) for it in (_call, _write)]

flop_counter.register_flop_formula(_OPERATORS, get_raw=True)(_flops)
# A counter copies the formulas when it is made, which may be before this module is first needed.
for _mode in _get_current_dispatch_mode_stack():
    if isinstance(_counter := getattr(_mode, "counter", _mode), flop_counter.FlopCounterMode):
        _counter.flop_registry.update(dict.fromkeys(_OPERATORS, _flops))


def call(op: Op, values: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    values = [
        _Varying(torch.ones((), dtype=torch.float64, device="cpu") * it)
        if isinstance(it, torch.SymFloat)
        else it
        for it in values
    ]
    suffix = "_varying" if any(isinstance(it, _Varying) for it in values) else ""
    *arguments, inouts = encode(op, values, keywords)
    if not inouts:
        return list(getattr(torch.ops.kgen, f"call{suffix}").default(*arguments))
    # torch's compiler takes no operator that both writes arguments and returns a list.
    results = new_results(op, values, keywords)
    getattr(torch.ops.kgen, f"update{suffix}").default(*arguments, inouts + results)
    return results
