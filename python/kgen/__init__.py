"""A JIT compiler from index notation to GPU kernels."""

import importlib as _importlib
import typing as _typing

from . import _core, _toolchain, cache
from ._core import CompileError, PerformanceWarning, ToolchainError
from ._device import record, to_device
from ._op import jit, load
from ._options import options
from ._spec import spec

if _typing.TYPE_CHECKING:
    from . import nn as nn
    from . import ops
else:

    def __getattr__(name: str) -> object:
        if name in ("nn", "ops"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = _core.version
__all__ = [
    "CompileError",
    "PerformanceWarning",
    "ToolchainError",
    "cache",
    "jit",
    "load",
    "ops",
    "options",
    "record",
    "spec",
    "to_device",
]

_toolchain.search_python_environment()
