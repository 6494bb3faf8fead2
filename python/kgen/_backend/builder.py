"""What the rule for one node of a graph builds its values with."""

import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from .._dtypes import FRAMEWORK_NAMES
from .elementwise import FLOATS, literal
from .sizes import Size, Sizes, Symbols, Unsupported, hint, is_dense, product, row_major
from .values import Access, Kind, Statement, Value, View, through_copies

# What kgen computes in. It also reads 8-bit integers, but their arithmetic would have to wrap.
RESULTS = (*FLOATS, "i32", "i64", "bool")
TYPES = {getattr(torch, FRAMEWORK_NAMES[name]): name for name in (*RESULTS, "i8", "u8")}
_BYTES = {name: dtype.itemsize for dtype, name in TYPES.items()}


class Graph(Protocol):
    symbols: Symbols
    found: dict[Any, Any]

    def add(self, value: Value) -> Value: ...
    def call(self, node: Any, reason: str, arguments: Any, keywords: Any) -> View | Value: ...


def shape_of(tensor: Any, symbols: Symbols) -> tuple[Sizes, Sizes]:
    """The sizes and strides of a traced tensor."""
    plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise Unsupported("it is no plain tensor")
    sizes = tuple(map(symbols.read, tensor.shape))
    if any(hint(size) == 0 for size in sizes):
        raise Unsupported("a tensor is empty")
    return sizes, tuple(map(symbols.read, tensor.stride()))


def counter(sizes: Sequence[Size], axis: int) -> View:
    """The position along an axis."""
    return View(None, tuple(sizes), tuple(int(at == axis) for at in range(len(sizes))))


class Builder:
    def __init__(self, graph: Graph, node: Any) -> None:
        self.graph, self.node = graph, node
        self.name = node.target.overloadpacket.__name__
        # The arguments by name.
        self.given: dict[str, Any] = {}
        for at, it in enumerate(node.target._schema.arguments):
            default = node.kwargs.get(it.name, it.default_value)
            self.given[it.name] = node.args[at] if at < len(node.args) else default
        traced = node.meta["val"]
        self.traced = list(traced) if isinstance(traced, list | tuple) else [traced]
        self.device = self.traced[0].device

    def result(self, at: int = 0) -> tuple[View, str]:
        """The layout and the type that a result was traced with."""
        traced = self.traced[at]
        sizes, strides = shape_of(traced, self.graph.symbols)
        if TYPES.get(traced.dtype) not in RESULTS:
            raise Unsupported(f"kgen does not compute in {traced.dtype}")
        if not is_dense(sizes, strides) or self.graph.symbols.read(traced.storage_offset()) != 0:
            raise Unsupported("its result is not dense")
        return View(None, sizes, strides), TYPES[traced.dtype]

    def size(self, argument: Any) -> Size:
        traced = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
        if not isinstance(traced, int | torch.SymInt):
            raise Unsupported("it counts in floats")
        return self.graph.symbols.read(traced)

    def view(self, argument: Any) -> View:
        """A tensor that kgen can read on the result's device."""
        view = self.graph.found[argument]
        if not isinstance(view, View) or view.value is None:
            raise Unsupported("an operand is empty, or has a size that depends on data")
        if view.value.type is None:
            raise Unsupported(f"kgen does not read {argument.meta['val'].dtype}")
        if view.value.device != self.device:
            raise Unsupported("it moves data between devices")
        return view

    def type_of(self, argument: Any) -> str:
        return TYPES[argument.meta["val"].dtype]

    def operand(self, argument: Any, sizes: Sizes) -> tuple[Access, str]:
        """A tensor or a varying number, broadcast, and its type."""
        traced, found = argument.meta["val"], self.graph.found[argument]
        is_tensor = isinstance(traced, torch.Tensor)
        on_host = is_tensor and traced.ndim == 0 and traced.device.type == "cpu"
        if is_tensor and not (on_host and self.device.type != "cpu"):
            view = through_copies(self.view(argument)).broadcast(sizes)
            return view.access(), self.type_of(argument)
        if is_tensor and (traced.is_complex() or not isinstance(found, View) or found.offset != 0):
            raise Unsupported("it moves data between devices")
        value: Any = found.value if isinstance(found, View) else found
        if is_tensor and (value.kind is not Kind.GIVEN or value.count != 1):
            raise Unsupported("it moves data between devices")
        is_float = traced.is_floating_point() if is_tensor else "Float" in type(traced).__name__
        kind = "f32" if is_float or isinstance(traced, float) else "i64"
        return Access(value, (0,) * len(sizes), scalar=kind), kind

    def statement(
        self, formula: str, operands: dict[str, Any], layout: View, kind: str | None, exact: bool
    ) -> Statement:
        """One over `layout`, whose operands are promoted to `kind`, and rounded to it if `exact`.

        An operand is a node, a number, or a view that needs no promotion.
        """
        texts, reads = {}, list[Access]()
        for _, name, _, _ in string.Formatter().parse(formula):
            if name is None or name in texts:
                continue
            argument, text = operands[name], f"{{{len(reads)}}}"
            if isinstance(argument, View):
                reads.append(through_copies(argument).broadcast(layout.sizes).access())
                own = kind
            elif isinstance(argument, torch.fx.Node):
                access, own = self.operand(argument, layout.sizes)
                reads.append(access)
            else:
                text = literal(argument, kind or "f32")
                own = "f32" if kind in FLOATS else "i32"
            widens = own in FLOATS and (kind == "f32" or not exact)
            if kind not in (None, own, "bool") and not widens and name not in ("condition", "mask"):
                text = f"{kind}({text})"
            texts[name] = text
        return Statement(
            layout.sizes, len(layout.sizes), layout.access(), formula.format(**texts), tuple(reads)
        )

    def make(
        self, kind: Kind, layout: View, type: str, *statements: Statement, **more: Any
    ) -> View:
        count = product(layout.sizes)
        value = Value(self.node, "", kind, type, self.device, count, hint(count) * _BYTES[type])
        value = replace(value, held=((count,), (1,)), **more)
        value.statements = tuple(it.simplified() for it in statements)
        return layout._replace(value=self.graph.add(value))

    def map(self, formula: str, layout: View, type: str, /, **operands: Any) -> View:
        made = self.statement(formula, operands, layout, type, exact=False)
        return self.make(Kind.MAP, layout, type, made)

    def temporary(self, formula: str, sizes: Sizes, type: str, **operands: Any) -> View:
        return self.map(formula, View(None, sizes, row_major(sizes)), type, **operands)
