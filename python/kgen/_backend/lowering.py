"""Goes through a graph of torch's operators, and makes each node statements, a view or a call."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch

from .builder import TYPES, Builder, shape_of
from .rules import FALLBACKS, RULES
from .sizes import Symbols, Unsupported, hint, in_python, is_dense, product, tidy
from .values import TorchCall, Value, View


def _is_operator(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _viewed(node: Any) -> Any:
    """The node whose memory this one shares, if it does."""
    if node.target is operator.getitem:
        return _viewed(node.args[0])
    is_view = _is_operator(node) and node.target.is_view
    return node.args[0] if is_view or node.target is torch.ops.aten._unsafe_view.default else None


class Lowering:
    """`steps` has the values that kgen computes and the calls of torch, in the graph's order."""

    def __init__(
        self, module: Any, refused: dict[Any, list[str]], has_kernels: Callable[[Any], bool]
    ) -> None:
        self._refused, self._has_kernels = refused, has_kernels
        self.symbols = Symbols()
        # For each node: a view, a list of them, or the value of anything else.
        self.found: dict[Any, Any] = {}
        self.steps: list[Value | TorchCall] = []
        self.arguments: list[Value] = []
        self.constants: dict[str, Any] = {}
        self._known: dict[Any, Value] = {}
        self._count = 0
        *nodes, output = module.graph.nodes
        # Results must not share memory with each other just because they are equal.
        self._returned = set()
        for node in output.all_input_nodes:
            while node is not None:
                self._returned.add(node.args[0] if node.target is operator.getitem else node)
                node = _viewed(node)
        for at, node in enumerate(it for it in nodes if it.op == "placeholder"):
            self._bind_symbols(node.meta.get("val"), f"arguments[{at}]")
        for node in nodes:
            if node.op in ("placeholder", "get_attr"):
                value = self._given(node)
                self.found[node] = self._whole(value)
                if node.op == "placeholder":
                    self.arguments.append(value)
                else:
                    self.constants[value.name] = operator.attrgetter(node.target)(module)
            elif node not in self.found:
                self.found[node] = self._lower(node)
        self.results, self.needed = self._resolved(output.args[0])

    def _bind_symbols(self, traced: Any, source: str) -> None:
        self.symbols.bind(traced, source)
        if isinstance(traced, torch.Tensor) and traced.layout == torch.strided:
            for method in () if traced.is_nested else ("size", "stride"):
                for axis, size in enumerate(getattr(traced, method)()):
                    self.symbols.bind(size, f"{source}.{method}({axis})")

    def _name(self, node: Any) -> str:
        self._count += 1
        return f"{node.name}__{self._count}"

    def _given(self, node: Any) -> Value:
        value, traced = Value(node, self._name(node)), node.meta.get("val")
        with contextlib.suppress(Unsupported):
            sizes, strides = value.held = shape_of(traced, self.symbols)
            value.type, value.device = TYPES.get(traced.dtype), traced.device
            value.count = product(sizes) if is_dense(sizes, strides) else None
            value.bytes = hint(product(sizes)) * traced.dtype.itemsize
        return value

    @staticmethod
    def _whole(value: Value) -> View | Value:
        return value if value.held is None else View(value, *value.held)

    def _resolved(self, arguments: Any) -> tuple[Any, list[Value]]:
        """With what was found for each node in its place, and the values in that."""
        values: list[Value] = []

        def resolve(it: Any) -> Any:
            it = self.found[it] if isinstance(it, torch.fx.Node) else it
            if isinstance(it, Value):
                values.append(it)
            elif isinstance(it, View):
                resolve(it.value)
            elif isinstance(it, list | tuple):
                return (list if isinstance(it, list) else tuple)(map(resolve, it))
            elif isinstance(it, dict):
                return {name: resolve(each) for name, each in it.items()}
            return it

        return resolve(arguments), values

    def add(self, value: Value) -> Value:
        """Or gives an equal one."""
        key = value.statements, value.type, value.device, value.rounds
        if value.node not in self._returned and self._known.setdefault(key, value) is not value:
            return self._known[key]
        value.name = self._name(value.node)
        self.steps.append(value)
        return value

    def call(self, node: Any, reason: str, arguments: Any, keywords: Any) -> View | Value:
        (arguments, keywords), inputs = self._resolved((arguments, keywords))
        result = self._given(node)
        self.steps.append(TorchCall(node, reason, result, arguments, keywords, inputs))
        found = self.found[node] = self._whole(result)
        # Unpacked at once, its parts do not come between kgen's kernels, and can be freed singly.
        for user in node.users:
            if user.target is operator.getitem and isinstance(user.args[1], int):
                self.call(user, "", user.args, {})
        return found

    def _view(self, node: Any, traced: Any) -> Any:
        if isinstance(traced, list | tuple):
            return [self._view(node, each) for each in traced]
        source, before = self.found[node.args[0]], node.args[0].meta["val"]
        sizes, strides = shape_of(traced, self.symbols)
        if not isinstance(source, View) or traced.dtype != before.dtype:
            raise Unsupported("it is a view that strides cannot describe")
        moved = self.symbols.read(traced.storage_offset() - before.storage_offset())
        return View(source.value, sizes, strides, tidy(source.offset + moved))

    def _lower(self, node: Any) -> Any:
        traced = node.meta.get("val")
        if node.target is operator.getitem and isinstance(self.found[node.args[0]], list):
            parts = self.found[node.args[0]]
            return parts[node.args[1]] if node.users else None
        try:
            if isinstance(traced, torch.SymInt):
                return Value(node, f"({in_python(self.symbols.read(traced))})")
            if not _is_operator(node) or traced is None:
                raise Unsupported("it is no operator on tensors")
            if _viewed(node) is not None:
                return self._view(node, traced)
            name = node.target.overloadpacket.__name__
            if node.target.namespace not in ("aten", "prims") or name not in RULES:
                raise Unsupported("kgen has no rule for it")
            if node.target.namespace == "prims" and name not in ("iota", "convert_element_type"):
                raise Unsupported("kgen has no rule for it")
            return self._by_rule(node, name)
        except Unsupported as reason:
            return self.call(node, str(reason), node.args, node.kwargs)

    def _by_rule(self, node: Any, name: str) -> Any:
        traced = node.meta["val"]
        if not isinstance(traced[0] if isinstance(traced, list | tuple) else traced, torch.Tensor):
            raise Unsupported("it is no operator on tensors")
        builder = Builder(self, node)
        if not self._has_kernels(builder.device):
            raise Unsupported(f"kgen has no kernels for {builder.device.type} tensors")
        reasons = self._refused.get(node, [])
        if not reasons:
            try:
                return RULES[name](builder)
            except Unsupported as reason:
                reasons = self._refused[node] = [str(reason)]
        if name in FALLBACKS and len(reasons) == 1:
            return FALLBACKS[name](builder, reasons[0])
        raise Unsupported(reasons[0])
