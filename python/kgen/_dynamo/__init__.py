"""What torch.compile records rather than reads. Only `graph` needs torch."""

import weakref
from collections.abc import Callable
from typing import Any

# A graph refers to an op, or to a function of kgen.ops, by a constant.
by_key: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
