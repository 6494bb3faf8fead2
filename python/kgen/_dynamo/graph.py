"""What torch.compile's first stage puts in its graph, in place of kgen's own Python.

Tracing imports this module, which is how it comes to be registered without `import kgen` needing
torch. The next stage runs `call` on fake tensors, and so reaches _frameworks/torch_library.py.
"""

from typing import Any

import torch

from . import by_key


def call(key: str, /, *arguments: Any, **keywords: Any) -> Any:
    return by_key[key](*arguments, **keywords)


torch.compiler.allow_in_graph(call)
