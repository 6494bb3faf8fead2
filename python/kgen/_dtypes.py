"""The names of the element types, in the language and in the frameworks."""

import functools

# NumPy, ml_dtypes, torch, JAX and CuPy agree on the names on the right.
import importlib
from typing import Any

from . import _core

FRAMEWORK_NAMES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "i8": "int8",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "bool": "bool",
}
INTEGER_TYPES = ("i8", "i32", "i64", "u8", "bool")

_SPELLINGS = {
    **{name: name for name in FRAMEWORK_NAMES},
    **{theirs: ours for ours, theirs in FRAMEWORK_NAMES.items()},
    "fp32": "f32",
    "float": "f32",
    "fp16": "f16",
    "half": "f16",
    "bool_": "bool",
}


def find_type(dtype: object) -> str | None:
    """The language's name for a type that is given by name or as a framework's dtype."""
    if isinstance(dtype, str):
        return _SPELLINGS.get(dtype.lower())
    if isinstance(dtype, type):
        # Python's own float has 64 bits.
        return None if dtype is float else _SPELLINGS.get(dtype.__name__)
    if not any(base.__name__ == "dtype" for base in type(dtype).__mro__):
        return None
    return _SPELLINGS.get(str(getattr(dtype, "name", dtype)).removeprefix("torch."))


@functools.cache
def name_of(dtype: object) -> str:
    """As `find_type`, but an unknown type keeps the framework's name, for an error to quote."""
    return find_type(dtype) or str(dtype)


def type_name(dtype: object) -> str:
    """As `find_type`, but an unknown type is a ValueError."""
    if name := find_type(dtype):
        return name
    raise ValueError(f"unknown element type {dtype!r}; the types are {', '.join(FRAMEWORK_NAMES)}")


@functools.cache
def numpy_type(name: str) -> Any:
    """NumPy's dtype for one of the language's types."""
    import numpy as np

    theirs = FRAMEWORK_NAMES[name]
    if name in ("f32", "f16", *INTEGER_TYPES):
        return np.dtype(theirs)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), theirs))
    except ImportError:
        message = f"a NumPy array of {name} needs ml_dtypes; `pip install ml_dtypes` installs it"
        raise _core.ToolchainError(message) from None
