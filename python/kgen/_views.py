"""Other axes over an argument's memory. They are made from shapes alone, so serve any array."""

import math
from collections.abc import Callable
from typing import Any

from ._symbolic import same_shape, surely

Sizes = tuple[int, ...]
# An extent, the array's axis that it runs along, and how many of that axis's elements a step is.
# Axes follow the array's in order, and those along one of them split its start, outer part first.
Axis = tuple[int, int, int]
# BATCH puts an axis of extent 1 in front.
BATCH = "batch"
View = tuple[Axis, ...] | str
# By the name of a parameter or result.
Views = tuple[tuple[str, View], ...]


def broadcast(name: str, own: Sizes, shape: Sizes) -> Views:
    """Repeats an array along each axis of `shape` that it lacks or has only one of."""
    if same_shape(own, shape):
        return ()
    missing = len(shape) - len(own)
    pairs = list(zip(own, shape[missing:], strict=False))
    if missing < 0 or any(surely(a != b) and not surely(a == 1) for a, b in pairs):
        raise ValueError(
            f"'{name}' has shape {list(own)}, which does not broadcast to {list(shape)}"
        )
    kept = [
        (extent, axis, int(surely(size == extent) or not surely(size == 1)))
        for axis, (size, extent) in enumerate(pairs)
    ]
    return ((name, (*((extent, 0, 0) for extent in shape[:missing]), *kept)),)


def batched(*names: str) -> Views:
    return tuple((name, BATCH) for name in names)


def taken(array: Any, view: View, broadcast_to: Callable[[Any, Sizes], Any]) -> Any:
    """The view, by operations that the array's framework can differentiate and trace."""
    if isinstance(view, str):
        return array[None]
    used = [
        math.prod(extent for extent, source, step in view if step and source == axis)
        for axis in range(len(array.shape))
    ]
    if not same_shape(used, array.shape):
        array = array[tuple(slice(0, count) for count in used)]
    array = array.reshape([extent if step else 1 for extent, _, step in view])
    return broadcast_to(array, tuple(extent for extent, _, _ in view))


def memory_order(strides: Sizes) -> list[int]:
    """The axes of a dense array, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
