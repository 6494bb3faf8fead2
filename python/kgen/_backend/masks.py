"""Simplifies calls of torch's attention, before torch picks their kernels and their gradients.

A model that is being traced cannot look at its mask, so it passes even a plain causal one as a
tensor, and copies shared heads to go with it. Both cost attention much of its speed.
"""

import operator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Repeatable(TorchDispatchMode):
    """Refuses any operator that might give another result the next time."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        if is_random or function.namespace != "aten" or "empty" in function.name():
            raise RuntimeError(f"{function} is not repeatable")
        return function(*args, **(kwargs or {}))


def _traced(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


class _Simplifier:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._constants: dict[Any, Any] = {}
        self._interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
        assigned = [it.args[0] for it in module.graph.nodes if it.target is operator.setitem]
        self._assigned = [it for it in map(_traced, assigned) if isinstance(it, torch.Tensor)]

    def _is_never_written(self, node: Any) -> bool:
        traced = _traced(node)
        if not isinstance(traced, torch.Tensor) or traced.is_inference() or traced._version != 0:
            return False
        return not any(torch._C._is_alias_of(traced, it) for it in self._assigned)

    def _constant(self, node: Any) -> Any:
        """The node's value, if it depends on no argument of the graph."""
        found, pending = self._interpreter.env, [node]
        while pending:
            last = pending[-1]
            if last in found:
                pending.pop()
            elif last.op not in ("call_function", "call_method") or not self._is_never_written(
                last
            ):
                return None
            elif missing := [it for it in last.all_input_nodes if it not in found]:
                pending += missing
            else:
                try:
                    with _Repeatable():
                        found[last] = self._interpreter.run_node(last)
                except RuntimeError:
                    return None
        return found[node]

    def _is_causal(self, mask: Any, queries: Any, keys: Any) -> bool | None:
        """False if the mask hides nothing, and None if it is needed."""
        if type(queries) is not int or type(keys) is not int:
            return None
        value = self._constant(mask)
        if value is None or value.is_meta:
            return None
        seen = value if value.dtype == torch.bool else value == 0
        if seen is not value and not (seen | (value <= torch.finfo(value.dtype).min)).all():
            return None
        if seen.all():
            return False
        # is_causal aligns the first query with the first key.
        triangle = torch.ones(queries, keys, dtype=torch.bool, device=value.device).tril()
        return True if queries == keys and (seen == triangle).all() else None

    def _shared_heads(self, node: Any) -> Any:
        """The `[batch, groups, 1, keys, size]` tensor that `node` repeats for each head."""
        if node.op != "call_method" or node.target not in ("reshape", "flatten"):
            return None
        spread = node.args[0]
        if spread.op != "call_method" or spread.target != "expand":
            return None
        source = spread.args[0]
        if not (self._is_never_written(node) and self._is_never_written(source)):
            return None
        few, many, merged = ([*map(str, _traced(it).shape)] for it in (source, spread, node))
        if len(few) != 5 or len(many) != 5 or few != [*many[:2], "1", *many[3:]]:
            return None
        return source if [merged[0], *merged[2:]] == [many[0], *many[3:]] else None

    def simplify(self, node: Any) -> None:
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        query, key = _traced(given["query"]), _traced(given["key"])
        if query is None or key is None or query.is_nested:
            return
        if isinstance(given.get("attn_mask"), torch.fx.Node) and not given.get("is_causal"):
            question = given["attn_mask"], query.shape[-2], key.shape[-2]
            name = " ".join(map(str, question))
            if name not in self._constants:
                self._constants[name] = self._is_causal(*question)
            if self._constants[name] is not None:
                given |= {"attn_mask": None, "is_causal": self._constants[name]}
        shared = [self._shared_heads(given[name]) for name in ("key", "value")]
        if given.get("attn_mask") is None and all(shared) and _shares_heads_quickly(query):
            groups = {str(_traced(it).shape[1]) for it in shared}
            if len(groups) == 1 and str(key.shape[1]) == str(query.shape[1]):
                with self._module.graph.inserting_before(node):
                    for name, source in zip(("key", "value"), shared, strict=True):
                        given[name] = self._module.graph.call_method("squeeze", (source, 2))
                given["enable_gqa"] = True
        node.args, node.kwargs = (), given


def _shares_heads_quickly(query: Any) -> bool:
    """Whether torch has a fused kernel that takes fewer heads of keys than of queries."""
    size = query.shape[-1]
    if query.ndim != 4 or type(size) is not int or size > 256:
        return False
    if not query.is_cuda:
        return bool(query.device.type == "cpu")
    is_narrow = query.dtype in (torch.float16, torch.bfloat16)
    has_flash = torch.cuda.get_device_capability(query.device)[0] >= 8
    return bool(is_narrow and has_flash and torch.backends.cuda.flash_sdp_enabled())


def simplify_attention(module: Any) -> None:
    """Changes the graph that torch.compile's first stage made."""
    attention = torch.nn.functional.scaled_dot_product_attention
    if calls := [it for it in module.graph.nodes if it.target is attention]:
        simplifier = _Simplifier(module)
        for node in calls:
            simplifier.simplify(node)
        module.recompile()
