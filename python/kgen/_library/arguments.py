"""Checks of the library's arguments, and what autocast does to them."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from .. import _core
from .._dtypes import name_of
from .._symbolic import is_symbolic, surely

_Function = TypeVar("_Function", bound=Callable[..., Any])

FLOATS, INDICES = ("f32", "f16", "bf16"), ("i32", "i64")


def warn(message: str) -> None:
    """At the innermost frame outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("kgen."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"kgen: {message}", RuntimeWarning, stacklevel=level)


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"'{name}' must be an integer, not {type(value).__name__}") from None
    if number < lowest:
        raise ValueError(f"'{name}' must be at least {lowest}, not {number}")
    return number


def real_number(name: str, value: Any) -> Any:
    """A symbol of torch's stays one."""
    if is_symbolic(value):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"'{name}' must be a number, not {type(value).__name__}")
    return float(value)


def axes_after(name: str, axis: Any, rank: int) -> int:
    """As in torch, an array with no axes counts as having one."""
    rank = max(rank, 1)
    number = whole_number(name, axis, -rank)
    if number >= rank:
        raise ValueError(f"'{name}' must be at most {rank - 1}, not {number}")
    return rank - 1 - number % rank


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list | Integral) or is_symbolic(value)


def shape_may_come_second(function: _Function) -> _Function:
    """Lets `normalized_shape` follow `x`, where torch's functions have it."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 1 and _is_shape(arguments[1]):
            x, shape, *rest = arguments
            return function(x, *rest, normalized_shape=shape, **keywords)
        return function(*arguments, **keywords)

    return cast(_Function, call)


def normalized_axes(x: Any, normalized_shape: Any) -> int:
    """How many of the last axes of `x` form a row."""
    if normalized_shape is None:
        return 1
    wanted = normalized_shape if isinstance(normalized_shape, tuple | list) else [normalized_shape]
    wanted = [it if is_symbolic(it) else whole_number("normalized_shape", it, 0) for it in wanted]
    shape = shape_of("x", x)
    ends = zip(reversed(wanted), reversed(shape), strict=False)
    if not 0 < len(wanted) <= len(shape) or any(surely(a != b) for a, b in ends):
        raise ValueError(
            f"'normalized_shape' is {wanted}, but must be one or more of the last axes of 'x', "
            f"which has shape {list(shape)}"
        )
    return len(wanted)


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


def shape_with_axes(name: str, array: Any, *axes: str) -> tuple[int, ...]:
    """The shape of an array that must have these axes."""
    shape = shape_of(name, array)
    if len(shape) != len(axes):
        raise ValueError(f"'{name}' has shape {list(shape)}, but must be [{', '.join(axes)}]")
    return shape


def require_type(name: str, array: Any, allowed: tuple[str, ...]) -> str:
    kind = type_of(name, array)
    if kind not in allowed:
        raise TypeError(
            f"'{name}' is {kind}, but must be {', '.join(allowed[:-1])} or {allowed[-1]}"
        )
    return kind


def autocast(*operands: Any) -> tuple[Any, ...]:
    """The operands of a GEMM, in the type that torch.autocast asks for, if it is on."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return operands
    from .._frameworks.torch_calls import lowered

    return tuple(map(lowered, operands))
