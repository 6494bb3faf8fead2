"""Checks a convolution's arguments, and turns them into the sizes of conv.kg's op."""

from typing import Any

from .._symbolic import surely
from .._views import Sizes, Views, batched
from .arguments import FLOATS, require_type, shape_of, shape_with_axes, whole_number


def _pair(name: str, value: Any, lowest: int) -> tuple[int, int]:
    values = value if isinstance(value, tuple | list) else [value]
    if not 1 <= len(values) <= 2:
        raise ValueError(f"'{name}' must be one number or two, not {len(values)}")
    return whole_number(name, values[0], lowest), whole_number(name, values[-1], lowest)


def _edges(padding: Any, strides: Sizes, windows: Sizes) -> list[tuple[int, int]]:
    """The zeros before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(zeros, zeros) for zeros in _pair("padding", padding, 0)]
    if padding not in ("same", "valid"):
        raise ValueError(f"'padding' must be one number, two, 'same' or 'valid', not {padding!r}")
    if padding == "valid":
        return [(0, 0), (0, 0)]
    if strides != (1, 1):
        raise ValueError(f"padding='same' needs a 'stride' of 1, not {strides}")
    return [((window - 1) // 2, window // 2) for window in windows]


def _check_channels(channels: int, weight: Sizes, groups: int) -> None:
    if surely(channels % groups != 0):
        raise ValueError(f"'x' has {channels} channels, which {groups} groups do not divide")
    if surely(weight[0] % groups != 0):
        raise ValueError(f"'weight' has {weight[0]} filters, which {groups} groups do not divide")
    if surely(weight[1] * groups != channels):
        raise ValueError(
            f"'weight' has shape {list(weight)}, but its second axis must be {channels // groups}: "
            f"the channels of 'x' over 'groups', which is {groups}"
        )


def views(x: Any, residual: Any) -> Views:
    """One image may come without a batch axis."""
    if len(shape_of("x", x)) != 3:
        return ()
    return batched("x", "y") + (() if residual is None else batched("residual"))


def sizes(
    x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> dict[str, int]:
    image, filters = shape_of("x", x), shape_with_axes("weight", weight, "O", "C", "R", "S")
    if len(image) not in (3, 4):
        raise ValueError(f"'x' has shape {list(image)}, but must be [N, C, H, W] or [C, H, W]")
    require_type("x", x, FLOATS)
    found = {"G": whole_number("groups", groups, 1)}
    _check_channels(image[-3], filters, found["G"])
    if any(surely(taps == 0) for taps in filters[2:]):
        raise ValueError(f"'weight' has shape {list(filters)}, so its window is empty")
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    windows = tuple(
        gap * (int(taps) - 1) + 1 for gap, taps in zip(dilations, filters[2:], strict=True)
    )
    edges = _edges(padding, strides, windows)
    for name, side, window, zeros in zip(
        ("height", "width"), image[-2:], windows, edges, strict=True
    ):
        if surely(side + sum(zeros) < window):
            raise ValueError(
                f"the window's {name} is {window}, but that of 'x' only {side + sum(zeros)} "
                "with its padding"
            )
    (found["Top"], found["Bottom"]), (found["Left"], found["Right"]) = edges
    found["StrideH"], found["StrideW"] = strides
    found["DilationH"], found["DilationW"] = dilations
    return found
