"""Checks that packed weights fit their format, and names the op of int4.kg that reads them."""

from typing import Any, NamedTuple

from .._symbolic import surely
from .._views import Sizes
from .arguments import FLOATS, require_type, shape_of, shape_with_axes, type_of

_CODES_IN_A_WORD = 8


class _Format(NamedTuple):
    """The op's name, and the axes of each tensor."""

    op: str
    packed: tuple[str, str]
    scales: tuple[str, str]
    zeros: tuple[str, str]


_FORMATS = {
    "compressed-tensors": _Format(
        "linear_int4", ("N", "K / 8"), ("N", "groups"), ("N / 8", "groups")
    ),
    "gptq": _Format("gptq", ("K / 8", "N"), ("groups", "N"), ("groups", "N / 8")),
    "awq": _Format("awq", ("K", "N / 8"), ("groups", "N"), ("groups", "N / 8")),
}


def _sizes(x: Sizes, scales: Any, axes: _Format) -> dict[str, int]:
    """What each axis's name stands for."""
    if not x:
        raise ValueError("'x' has shape [], but must be [..., K]")
    sizes = dict(zip(axes.scales, shape_with_axes("scales", scales, *axes.scales), strict=True))
    sizes["K"] = x[-1]
    return sizes | {f"{name} / 8": -(-sizes[name] // _CODES_IN_A_WORD) for name in ("K", "N")}


def _check_words(
    name: str, array: Any, axes: tuple[str, str], sizes: dict[str, int], format: str
) -> None:
    if (kind := type_of(name, array)) != "i32":
        raise TypeError(f"'{name}' is {kind}, but must be i32")
    shape, wanted = shape_of(name, array), [sizes[axis] for axis in axes]
    if len(shape) != 2 or any(surely(a != b) for a, b in zip(shape, wanted, strict=True)):
        raise ValueError(
            f"'{name}' has shape {list(shape)}, but in the format {format!r} it must be "
            f"[{', '.join(axes)}], which is {wanted}: 'x' has K = {sizes['K']}, and 'scales' has "
            f"N = {sizes['N']} and {sizes['groups']} groups"
        )


def _check_groups(depth: int, groups: int, packed_along_k: bool) -> None:
    if surely(groups == 0) or surely(depth % groups != 0):
        raise ValueError(f"'scales' has {groups} groups, which do not divide K = {depth}")
    if packed_along_k and surely(depth // groups % _CODES_IN_A_WORD != 0):
        raise ValueError(
            f"{groups} groups in K = {depth} give a group size of {depth // groups}, "
            "which must be a multiple of 8"
        )


def choose(x: Any, packed: Any, scales: Any, zeros: Any, bias: Any, format: str) -> str:
    if not isinstance(format, str) or format not in _FORMATS:
        raise ValueError(f"'format' must be 'compressed-tensors', 'gptq' or 'awq', not {format!r}")
    axes = _FORMATS[format]
    require_type("x", x, FLOATS)
    require_type("scales", scales, FLOATS)
    sizes = _sizes(shape_of("x", x), scales, axes)
    _check_words("packed", packed, axes.packed, sizes, format)
    _check_groups(sizes["K"], sizes["groups"], "K / 8" in axes.packed)
    if zeros is not None:
        _check_words("zeros", zeros, axes.zeros, sizes, format)
    whole_words = format == "awq" or (format == "gptq" and zeros is not None)
    if whole_words and surely(sizes["N"] % _CODES_IN_A_WORD != 0):
        raise ValueError(f"N is {sizes['N']}, but the format {format!r} needs a multiple of 8")
    if bias is not None and surely(shape_with_axes("bias", bias, "N")[0] != sizes["N"]):
        raise ValueError(
            f"'bias' has shape {list(shape_of('bias', bias))}, but must be [{sizes['N']}]"
        )
    return axes.op + ("" if zeros is None else "_zeros")
