"""Joins the ops of neighbouring groups into one, which costs one call from Python."""

from collections.abc import Collection, Sequence
from typing import Any

from .._spec import Spec
from .sizes import Sizes, hint, product, row_major
from .text import SizeNames, Text, Window
from .values import Value, View

_BYTES_ALIGNED = 16


def _view_for(window: Window) -> tuple[View, bool]:
    """The tensor to pass, and whether it has one axis for all the window's digits."""
    value, sizes, strides, offset = window
    if strides is not None:
        return View(value, sizes, strides, offset), False
    if sizes and value.held == (sizes, row_major(sizes)):
        return View(value, sizes, row_major(sizes)), False
    return View(value, (product(sizes),), (1,)), True


class Run:
    """An op that calls those of some groups in turn. Only the values in `wanted` leave it."""

    def __init__(self, texts: Sequence[Text], wanted: Collection[Value]) -> None:
        self.texts = texts
        self.device = texts[0].results[0].value.device
        self.names = names = SizeNames()
        # The arguments, and what each is called.
        self.tensors: dict[View, str] = {}
        self.scalars: dict[tuple[Value, str], str] = {}
        self.results: list[Value] = []
        # For some results, the argument that they overwrite.
        self.overwritten: dict[Value, View] = {}
        made: dict[Value, str] = {}
        ops: dict[str, str] = {}
        parameters, results, lines = [], [], []
        for text in texts:
            arguments = []
            for window in text.tensors:
                if window.value in made:
                    arguments.append(made[window.value])
                    continue
                view, flat = _view_for(window)
                if view not in self.tensors:
                    name = self.tensors[view] = f"x{len(self.tensors)}"
                    parameters.append(names.declare(name, window.value.type, window.sizes, flat))
                arguments.append(self.tensors[view])
            for scalar in text.scalars:
                arguments.append(self.scalars.setdefault(scalar, f"c{len(self.scalars)}"))
            arguments += [f"{name} = {names.of(size)}" for size, name in text.names.items()]
            for value, sizes, _, _ in text.results:
                made[value] = f"{'ty'[value in wanted]}{len(made)}"
                if value in wanted:
                    self.results.append(value)
                    results.append(names.declare(made[value], value.type, sizes, True))
            op = ops.setdefault(text.source, f"group{len(ops)}")
            targets = ", ".join(made[it.value] for it in text.results)
            lines.append(f"  {targets} = {op}({', '.join(arguments)})\n")
        # An op learns its device from its arguments.
        parameters = parameters or ["device: f32[1]"]
        parameters += [f"{name}: {kind}" for (_, kind), name in self.scalars.items()]
        dynamic = f" dynamic({', '.join(names.values())})" if names else ""
        self.source = "".join(f"op {name}{source}\n" for source, name in ops.items()) + (
            f"op run({', '.join(parameters)})\n    -> ({', '.join(results)})"
            f"{names.clause()}{dynamic} {{\n{''.join(lines)}}}\n"
        )

    def inputs(self) -> list[Value]:
        return [it.value for it in self.tensors if it.value] + [it for it, _ in self.scalars]

    def example(self) -> tuple[tuple[Any, ...], dict[str, int]]:
        """Stand-ins for the arguments of the call that is being compiled, and its keywords."""
        specs = []
        for value, sizes, strides, offset in self.tensors:
            assert value and value.type
            address = hint(offset) * _item_bytes(value) % _BYTES_ALIGNED
            specs.append(Spec(_hints(sizes), value.type, _hints(strides), address))
        numbers = [1.0 if kind == "f32" else 1 for _, kind in self.scalars]
        keywords = {name: hint(size) for size, name in self.names.items()}
        return (*(specs or [Spec((1,), "f32", (1,))]), *numbers), keywords

    def signature(self) -> tuple[Any, ...]:
        """Equal for runs that have the same plan."""
        arguments, keywords = self.example()
        layouts = [(it.strides, it._address) for it in arguments if isinstance(it, Spec)]
        return self.source, self.device, *layouts, *keywords.values()


def _hints(sizes: Sizes) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def _item_bytes(value: Value) -> int:
    assert value.held
    return value.bytes // hint(product(value.held[0]))
