"""Checks of the library's arguments, and views of them. Nothing here copies."""

import operator
import sys
from typing import Any

Sizes = tuple[int, ...]


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"'{name}' must be an integer, not {type(value).__name__}") from None
    if number < lowest:
        raise ValueError(f"'{name}' must be at least {lowest}, not {number}")
    return number


def shape_of(name: str, array: Any) -> Sizes:
    try:
        return tuple(array.shape)
    except AttributeError:
        raise TypeError(f"'{name}' must be an array, not {type(array).__name__}") from None


def strides_of(name: str, array: Any) -> Sizes:
    """In the framework's own unit, which is the one that `strided` takes."""
    if hasattr(array, "as_strided"):
        return tuple(array.stride())
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.ndarray):
        return tuple(array.strides)
    raise TypeError(
        f"this call takes a view of '{name}', so it must be a torch or NumPy array, "
        f"not {type(array).__name__}"
    )


def strided(array: Any, shape: Sizes, strides: Sizes) -> Any:
    """Other axes over memory that the caller has checked to lie inside `array`."""
    if hasattr(array, "as_strided"):
        return array.as_strided(shape, strides)
    from numpy.lib.stride_tricks import as_strided

    # NumPy's array interface, which as_strided goes through, cannot name the ml_dtypes types.
    return as_strided(array.view(f"V{array.itemsize}"), shape, strides).view(array.dtype)


def broadcast(name: str, array: Any, shape: Sizes) -> Any:
    """`array` with a stride of 0 along each axis of `shape` that it lacks or has only one of."""
    own = shape_of(name, array)
    if own == shape:
        return array
    missing = len(shape) - len(own)
    if missing < 0 or any(a not in (1, b) for a, b in zip(own, shape[missing:], strict=True)):
        raise ValueError(
            f"'{name}' has shape {list(own)}, which does not broadcast to {list(shape)}"
        )
    steps = zip(own, shape[missing:], strides_of(name, array), strict=True)
    return strided(array, shape, (0,) * missing + tuple(s if a == b else 0 for a, b, s in steps))
