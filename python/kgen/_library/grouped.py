"""Checks a grouped GEMM's arguments, and names its op in grouped.kg."""

from typing import Any

from .._symbolic import surely
from .arguments import FLOATS, INDICES, require_type, shape_of, shape_with_axes, type_of


def choose(x: Any, weight: Any, offsets: Any) -> str:
    left, right = shape_with_axes("x", x, "M", "K"), shape_of("weight", weight)
    (groups,) = shape_with_axes("offsets", offsets, "E")
    if len(right) not in (2, 3):
        raise ValueError(f"'weight' has shape {list(right)}, but must be [E, K, N] or [K, N]")
    require_type("offsets", offsets, INDICES)
    kind, other = require_type("x", x, FLOATS), type_of("weight", weight)
    if other != kind:
        raise TypeError(f"'x' is {kind}, but 'weight' is {other}")
    if surely(left[1] != right[-2]):
        raise ValueError(f"'x' has K = {left[1]}, but 'weight' {list(right)} has K = {right[-2]}")
    if len(right) == 2:
        return "grouped_sums"
    if surely(groups != right[0]):
        raise ValueError(f"'weight' has {right[0]} experts, but there are {groups} 'offsets'")
    return "grouped_matmul"
