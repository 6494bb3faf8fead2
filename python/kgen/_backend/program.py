"""Writes the Python function that makes a graph's calls, one line for each."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .chips import Chips
from .lowering import Lowering
from .runs import Run
from .sizes import Size, in_python
from .values import TorchCall, Value, View


def _restrided(tensor: Any, strides: tuple[int, ...]) -> Any:
    """A tensor of torch's in the layout that tracing foretold, which is not always its own."""
    axes = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if all(size == 1 or found == wanted for size, found, wanted in axes):
        return tensor
    distinct = tensor[tuple(slice(None if wanted else 1) for wanted in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)


def _tuple(sizes: Sequence[Size]) -> str:
    return f"({', '.join(map(in_python, sizes))}{',' * (len(sizes) == 1)})"


def _inputs(call: Run | TorchCall) -> list[Value]:
    return call.inputs() if isinstance(call, Run) else call.inputs


def _results(call: Run | TorchCall) -> list[Value]:
    return call.results if isinstance(call, Run) else [call.result]


class Program:
    def __init__(self, graph: Lowering, calls: Sequence[Run | TorchCall], chips: Chips) -> None:
        self._chips = chips
        self._globals: dict[str, Any] = graph.constants | {
            "math": math,
            "torch": torch,
            "restrided": _restrided,
            # as_strided, without the dispatcher. Its offset is from the tensor's own.
            "view": torch._C._dynamo.guards._reinterpret_tensor,
        }
        self._constants: dict[int, str] = {}
        # The values whose strides something relies on.
        self._strided: set[Value] = set()
        lines = [self._call(call) for call in calls]
        returned = f"return {self._expression(list(graph.results))}"

        last = {it: at for at, call in enumerate(calls) for it in _results(call) + _inputs(call)}
        local = {*graph.arguments, *(it for call in calls for it in _results(call))}
        local -= set(graph.needed)
        body = [*graph.symbols.definitions]
        # The caller's list would keep the saved tensors alive.
        body += [
            f"[{', '.join(it.name for it in graph.arguments)}] = arguments",
            "arguments.clear()",
        ]
        body += self._freed([it for it in graph.arguments if it in local and it not in last])
        # torch.compile guards a graph's own arguments, but hooks may change what was saved.
        body += self._checked([it for it in graph.arguments if not it.name.startswith("arg")])
        for at, (call, line) in enumerate(zip(calls, lines, strict=True)):
            body += [line, *self._checked([call.result] if isinstance(call, TorchCall) else [])]
            used = dict.fromkeys(_inputs(call) + _results(call))
            body += self._freed([it for it in used if it in local and last[it] == at])
        self.source = "def program(arguments):\n" + "".join(
            f"    {it}\n" for it in [*body, returned]
        )

    def function(self) -> Callable[[list[Any]], Any]:
        exec(compile(self.source, "<kgen program>", "exec"), self._globals)
        function: Callable[[list[Any]], Any] = self._globals["program"]
        return function

    def _checked(self, values: Sequence[Value]) -> list[str]:
        layouts = [
            (it.name, _tuple(it.held[1])) for it in values if it in self._strided and it.held
        ]
        return [f"if {it}.stride() != {by}: {it} = restrided({it}, {by})" for it, by in layouts]

    @staticmethod
    def _freed(values: list[Value]) -> list[str]:
        return [f"del {', '.join(it.name for it in values)}"] if values else []

    def _constant(self, thing: Any, prefix: str = "constant") -> str:
        name = self._constants.setdefault(id(thing), f"{prefix}{len(self._constants)}")
        self._globals[name] = thing
        return name

    def _expression(self, thing: Any) -> str:
        if isinstance(thing, Value):
            return thing.name
        if isinstance(thing, View):
            value, sizes, strides, offset = thing
            assert value
            if (sizes, strides) == value.held and offset == 0:
                return value.name
            self._strided.add(value)
            return f"view({value.name}, {_tuple(sizes)}, {_tuple(strides)}, {in_python(offset)})"
        if isinstance(thing, list):
            return f"[{', '.join(map(self._expression, thing))}]"
        if isinstance(thing, tuple):
            return f"({''.join(f'{self._expression(it)}, ' for it in thing)})"
        if isinstance(thing, dict):
            items = (f"{name!r}: {self._expression(it)}" for name, it in thing.items())
            return f"{{{', '.join(items)}}}"
        return repr(thing) if thing is None or type(thing) in (int, bool) else self._constant(thing)

    def _call(self, call: Run | TorchCall) -> str:
        if isinstance(call, Run):
            function = self._constant(self._chips.op(call.source, call.device), "run")
            self._strided.update(call.inputs())
            arguments = [*map(self._expression, call.tensors)]
            arguments = arguments or [
                f"torch.empty(1, dtype=torch.float32, device='{call.device}')"
            ]
            arguments += [
                f"{'float' if kind == 'f32' else 'int'}({it.name})" for it, kind in call.scalars
            ]
            arguments += [f"{name}={in_python(size)}" for size, name in call.names.items()]
            if call.overwritten:
                outs = tuple(map(call.overwritten.get, call.results))
                arguments.append(f"out={self._expression(outs)}")
        else:
            target = call.node.target
            if isinstance(target, torch._ops.OpOverload) and target.is_view:
                self._strided.update(call.inputs)
            # An overload's own __call__ is Python.
            target = target._op if type(target) is torch._ops.OpOverload else target
            function = self._constant(target, "call")
            arguments = [*map(self._expression, call.arguments)]
            arguments += [f"**{self._expression(call.keywords)}"] if call.keywords else []
        targets = ", ".join(it.name for it in _results(call))
        return f"{targets} = {function}({', '.join(arguments)})"
