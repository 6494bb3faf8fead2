"""Checks attention's arrays, and turns its options into the arguments of attention.kg's ops."""

import math
from typing import Any

from .._symbolic import is_symbolic, surely
from .._views import Views, broadcast
from .arguments import (
    FLOATS,
    INDICES,
    real_number,
    require_type,
    shape_of,
    shape_with_axes,
    whole_number,
)

# A window is an i32, and one of this many keys already hides nothing.
_WIDEST_WINDOW = 2**31 - 1


def _check_heads(heads: int, name: str, groups: int) -> None:
    if surely(groups == 0) or surely(heads % groups != 0):
        raise ValueError(f"'q' has {heads} heads, which the {groups} of '{name}' do not divide")


def _check_integers(name: str, array: Any, *axes: str) -> None:
    shape_with_axes(name, array, *axes)
    require_type(name, array, INDICES)


def check(q: Any, k: Any, v: Any, mask: Any, lengths: Any) -> tuple[Views, str]:
    """The mask's view, and the function that applies it. The op itself compares the other sizes."""
    queries = shape_with_axes("q", q, "B", "H", "S", "D")
    keys = shape_with_axes("k", k, "B", "G", "L", "D")
    shape_with_axes("v", v, "B", "G", "L", "E")
    require_type("q", q, FLOATS)
    _check_heads(queries[1], "k", keys[1])
    if lengths is not None:
        _check_integers("lengths", lengths, "B")
    if mask is None:
        return (), "mask_none"
    kind = require_type("mask", mask, ("bool", *FLOATS))
    views = broadcast("mask", shape_of("mask", mask), (*queries[:3], keys[2]))
    return views, "mask_bool" if kind == "bool" else "mask_added"


def check_paged(q: Any, k_pages: Any, v_pages: Any, table: Any, lengths: Any) -> None:
    queries = shape_with_axes("q", q, "B", "H", "D")
    keys = shape_with_axes("k_pages", k_pages, "pages", "slots", "G", "D")
    shape_with_axes("v_pages", v_pages, "pages", "slots", "G", "E")
    require_type("q", q, FLOATS)
    _check_heads(queries[1], "k_pages", keys[2])
    _check_integers("table", table, "B", "W")
    _check_integers("lengths", lengths, "B")


def _window(window: Any) -> Any:
    if not is_symbolic(window):
        return min(whole_number("window", window, 0), _WIDEST_WINDOW)
    if surely(window < 0):
        raise ValueError(f"'window' must be at least 0, not {int(window)}")
    return _WIDEST_WINDOW if surely(window > _WIDEST_WINDOW) else window


def _softcap(softcap: Any) -> Any:
    number = real_number("softcap", softcap)
    # Comparing a symbolic float would fix its value.
    if not is_symbolic(number) and not 0 < number < math.inf:
        raise ValueError(f"'softcap' must be positive and finite, not {number}")
    return number


def options(causal: bool, scale: Any, window: Any, softcap: Any) -> tuple[Any, ...]:
    """The arguments from `scale` to `seen`."""
    return (
        None if scale is None else real_number("scale", scale),
        None if softcap is None else _softcap(softcap),
        None if window is None else _window(window),
        "scale_default" if scale is None else "scale_given",
        "cap_none" if softcap is None else "cap_tanh",
        "see_window" if window is not None else "see_causal" if causal else "see_all",
    )
