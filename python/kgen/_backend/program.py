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
    """A result of torch's in the layout that tracing foretold, which is not always its own."""
    if all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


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
        returned = self._returned(graph.results)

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
        for at, (call, line) in enumerate(zip(calls, lines, strict=True)):
            body.append(line)
            if isinstance(call, TorchCall) and call.result in self._strided and call.result.held:
                name, strides = call.result.name, _tuple(call.result.held[1])
                body.append(
                    f"if {name}.stride() != {strides}: {name} = restrided({name}, {strides})"
                )
            used = dict.fromkeys(_inputs(call) + _results(call))
            body += self._freed([it for it in used if it in local and last[it] == at])
        self.source = "def program(arguments):\n" + "".join(f"    {it}\n" for it in body + returned)

    def function(self) -> Callable[[list[Any]], Any]:
        exec(compile(self.source, "<kgen program>", "exec"), self._globals)
        function: Callable[[list[Any]], Any] = self._globals["program"]
        return function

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

    def _returned(self, results: Sequence[Any]) -> list[str]:
        """The backward graph relies on the strides of what this one returns."""
        self._strided.update(it.value for it in results if isinstance(it, View) and it.value)
        return [f"return {self._expression(list(results))}"]
