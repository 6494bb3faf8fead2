"""What torch.compile's first stage puts in its graph, in place of kgen's own Python.

Tracing imports this module, which is how it comes to be registered without `import kgen` needing
torch. The next stage runs these functions on fake tensors, and so reaches kgen._torch_library.
"""

from typing import Any

import torch

from . import _op, ops


def _fixed(value: Any) -> Any:
    return float(value) if isinstance(value, torch.SymFloat) else value


def _call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    arguments, keywords = torch.utils._pytree.tree_map(_fixed, (arguments, dict(keywords)))
    return function(*arguments, **keywords)


def call_op(key: str, /, *arguments: Any, **keywords: Any) -> Any:
    return _call(_op.by_key[key], arguments, keywords)


def call_library(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return _call(getattr(ops, name), arguments, keywords)


torch.compiler.allow_in_graph([call_op, call_library])
