"""What torch.compile's first stage puts in its graph, in place of kgen's own Python.

Tracing imports this module, which is how it comes to be registered without `import kgen` needing
torch. The next stage runs `call` on fake tensors, and so reaches _frameworks/torch_library.py.
"""

from typing import Any

import torch

from . import by_key


def _fixed(value: Any) -> Any:
    return float(value) if isinstance(value, torch.SymFloat) else value


def call(key: str, /, *arguments: Any, **keywords: Any) -> Any:
    arguments, keywords = torch.utils._pytree.tree_map(_fixed, (arguments, dict(keywords)))
    return by_key[key](*arguments, **keywords)


torch.compiler.allow_in_graph(call)
