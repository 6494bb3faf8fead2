"""Chooses the op that serves a call of one of the RoPE functions, and remembers the choice."""

import functools
from collections.abc import Mapping
from typing import Any

from .._op import Op
from .._symbolic import is_symbolic
from .._views import Sizes, batched
from . import programs, rope
from .arguments import shape_of

# For each RoPE function, the names of its arrays of tokens, and their last axes.
_ROPES = {
    "rope": (("x", "y"), "H, D"),
    "rope_qk": (("q", "k", "q_out", "k_out"), "H, D"),
    "qkv_rope": (("x", "q", "k", "v"), "K"),
}


@functools.lru_cache(maxsize=1024)
def _decide(
    file: str,
    head: int | None,
    shape: Sizes,
    cos: Any,
    sin: Any,
    positions: Any,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: Any,
) -> tuple[Op, tuple[Any, ...] | None, int, int]:
    """Takes shapes for arrays, and a dict's items. Returns the op, and what rope.py chose."""
    names, axes = _ROPES[file]
    packed = rope.is_packed(names[0], shape, positions, axes)
    shape = (1, *shape) if packed else tuple(shape)
    angles = rope.choose_angles(
        file,
        shape if head is None else (*shape[:2], 1, head),
        *(packed, cos, sin, positions, theta, interleaved, rotary_dim),
        None if scaling is None else dict(scaling),
    )
    views = angles.views + (batched(*names) if packed else ())
    op = programs.find(file, file + angles.suffix, 0, views, angles.program)
    return op, angles.constants, angles.outer, angles.inner


def choose(
    file: str,
    head: int | None,
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: Any,
) -> tuple[Op, tuple[Any, ...], int, int]:
    """The op, its last arguments, and the sizes A and P."""
    if scaling is not None:
        if not isinstance(scaling, Mapping):
            raise TypeError(f"'scaling' must be a dict, not {type(scaling).__name__}")
        scaling = tuple((key, tuple(it) if type(it) is list else it) for key, it in scaling.items())
    try:
        # Hashing a symbolic float would fix its value.
        op, constants, outer, inner = (_decide_once if is_symbolic(theta) else _decide)(
            file,
            head,
            x.shape,
            None if cos is None else cos.shape,
            None if sin is None else sin.shape,
            None if positions is None else positions.shape,
            theta,
            interleaved,
            rotary_dim,
            scaling,
        )
    except (AttributeError, TypeError):
        op = None  # An array with no `shape`, a symbolic size, or a mistake that is named below.
    if op is None:
        others = ("cos", cos), ("sin", sin), ("positions", positions)
        shapes = [None if it is None else shape_of(name, it) for name, it in others]
        shape = shape_of(_ROPES[file][0][0], x)
        op, constants, outer, inner = _decide_once(
            file, head, shape, *shapes, theta, interleaved, rotary_dim, scaling
        )
    if constants:
        return op, (positions, *constants), outer, inner
    return op, (cos, sin) if positions is None else (cos, sin, positions), outer, inner


_decide_once: Any = _decide.__wrapped__
