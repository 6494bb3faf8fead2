"""Checks the losses' arguments, and turns their options into a choice among losses.kg's ops."""

from typing import Any

from .._symbolic import is_symbolic, surely
from .arguments import FLOATS, INDICES, require_type, shape_of, whole_number


def check(name: str, rows: Any, target: Any) -> None:
    """`rows` holds the logits, or what they are made from."""
    shape, given = shape_of(name, rows), shape_of("target", target)
    require_type(name, rows, FLOATS)
    require_type("target", target, INDICES)
    if len(given) != len(shape) - 1 or any(
        surely(a != b) for a, b in zip(given, shape, strict=False)
    ):
        raise ValueError(
            f"'target' has shape {list(given)}, but must have all but the last axis of "
            f"'{name}', which has shape {list(shape)}"
        )


def choose(name: str, ignore_index: Any, reduction: Any) -> tuple[str, tuple[Any, ...]]:
    """The op's name, and its arguments after `target`."""
    if not is_symbolic(ignore_index):
        ignore_index = whole_number("ignore_index", ignore_index, -(2**63))
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"'reduction' must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return f"{name}_rows", (ignore_index,)
    return name, (ignore_index, f"loss_{reduction}")
