"""Checks of the library's arguments, and what autocast does to them."""

import operator
import sys
from typing import Any

from .. import _core
from .._dtypes import name_of


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"'{name}' must be an integer, not {type(value).__name__}") from None
    if number < lowest:
        raise ValueError(f"'{name}' must be at least {lowest}, not {number}")
    return number


def _describe(name: str, array: Any) -> tuple[tuple[int, ...], str]:
    """For a DLPack producer that has no attributes to say it."""
    try:
        return _core.describe_array(array)
    except TypeError as error:
        raise TypeError(f"'{name}' {error}") from None


def shape_of(name: str, array: Any) -> tuple[int, ...]:
    try:
        return tuple(array.shape)
    except AttributeError:
        return _describe(name, array)[0]


def type_of(name: str, array: Any) -> str:
    return name_of(array.dtype) if hasattr(array, "dtype") else _describe(name, array)[1]


def autocast(a: Any, b: Any) -> tuple[Any, Any]:
    """The operands of a GEMM, in the type that torch.autocast asks for, if it is on."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return a, b
    from .._frameworks.torch_calls import lowered

    return lowered(a), lowered(b)
