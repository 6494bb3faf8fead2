"""Turns the options that the RoPE functions share into a choice of op and its arguments."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from .._views import Axis, Sizes, Views, broadcast
from .arguments import whole_number

_CONTEXT = "original_max_position_embeddings"
# For each kind of scaling, the keys that it needs and those that it may have.
_SCALING_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _CONTEXT), ()),
    "yarn": (
        ("factor", _CONTEXT),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, float | Real):
        raise TypeError(f"'{name}' must be a number, not {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"'{name}' must be positive and finite, not {value}")
    return float(value)


def _yarn(given: dict[str, Any], theta: float, width: int) -> tuple[float, float, float]:
    """The pairs between which the frequencies are blended, and the gain."""
    if theta == 1:
        raise ValueError("yarn scaling needs a 'theta' other than 1")

    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(given[_CONTEXT] / (2 * math.pi * times), theta)

    def gain_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(given["factor"], 1))

    low = pair_that_turns(given.get("beta_fast", 32))
    high = pair_that_turns(given.get("beta_slow", 1))
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    gain = gain_for(1)
    if "mscale" in given and "mscale_all_dim" in given:
        gain = gain_for(given["mscale"]) / gain_for(given["mscale_all_dim"])
    return low, high + 0.001 * (low == high), given.get("attention_factor", gain)


def _scaling(scaling: Any, theta: float, width: int) -> tuple[Any, ...]:
    """The arguments `scaling`, `factor`, `low`, `high` and `gain` of the ops that take theta."""
    given = {key: value for key, value in scaling.items() if value is not None}
    older = given.pop("type", None)
    kind = given.pop("rope_type", older)
    if kind not in _SCALING_KEYS:
        kinds = ", ".join(_SCALING_KEYS)
        raise ValueError(f"the 'rope_type' of 'scaling' must be one of {kinds}, not {kind!r}")
    needed, allowed = _SCALING_KEYS[kind]
    for key, value in list(given.items()):
        if key not in needed and key not in allowed:
            keys = ", ".join(("rope_type", *needed, *allowed))
            raise ValueError(f"{kind} scaling has no key {key!r}; its keys are {keys}")
        if key.startswith("mscale") and value == 0:
            del given[key]  # Hugging Face reads this as absent.
        elif key != "truncate":
            given[key] = _positive(key, value)
    for key in needed:
        if key not in given:
            raise ValueError(f"{kind} scaling needs the key '{key}'")

    low, high, gain = 0.0, 1.0, 1.0
    if kind == "yarn":
        low, high, gain = _yarn(given, theta, width)
    elif kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        if high <= low:
            raise ValueError(f"'high_freq_factor' ({high}) must exceed 'low_freq_factor' ({low})")
        low, high = (2 * math.pi * turns / given[_CONTEXT] for turns in (low, high))
    return f"scaling_{kind}", given.get("factor", 1.0), low, high, gain


def _table(
    name: str, shape: Sizes, tokens: Sizes, outer: int, inner: int, gathered: bool
) -> tuple[Axis, ...]:
    """The view that the ops want of a table. `tokens` is (B, S, H)."""
    if len(shape) == 3:
        raise ValueError(
            f"'{name}' has 3 axes, which could be [B, S, D] or [S, H, D]; pass "
            f"{name}[:, :, None] for the first, or {name}[None] for the second"
        )
    if len(shape) != 2 and (gathered or len(shape) != 4):
        wanted = "2 axes when there are positions" if gathered else "2 or 4 axes"
        raise ValueError(f"'{name}' must have {wanted}, not {len(shape)}")

    last = len(shape) - 1
    if shape[-1] == outer * inner:
        within = (outer, last, inner), (2, last, 0), (inner, last, 1)
    elif shape[-1] == 2 * outer * inner:
        within = (outer, last, 2 * inner), (2, last, inner), (inner, last, 1)
    else:
        raise ValueError(
            f"the last axis of '{name}' is {shape[-1]}, but must be {outer * inner} (one per pair) "
            f"or {2 * outer * inner} (one per element); rotary_dim rotates only part of each head"
        )

    if gathered:
        return (shape[0], 0, 1), *within
    batch, length, heads = tokens
    if len(shape) == 2:
        if shape[0] < length:
            raise ValueError(f"'{name}' has {shape[0]} rows, but the sequence has {length} tokens")
        return (batch, 0, 0), (length, 0, 1), *within
    if shape[0] not in (1, batch) or shape[1] not in (1, length) or shape[2] not in (1, heads):
        raise ValueError(
            f"'{name}' has shape {list(shape)}, which does not broadcast to {[*tokens, shape[-1]]}"
        )
    across = (batch, 0, 1 if shape[0] != 1 else 0), (length, 1, 1 if shape[1] == length else 0)
    return (*across, *within) if shape[2] == 1 else (*across, (heads, 2, 1), *within)


def choose_angles(
    shape: Sizes,
    cos: Sizes | None,
    sin: Sizes | None,
    positions: Sizes | None,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: Mapping[str, Any] | None,
) -> tuple[str, Views, tuple[Any, ...] | None, int, int]:
    """From shapes alone, the first being (B, S, H, D): the suffix of the op's name, its views, its
    arguments after the positions if it takes theta, and the sizes A and P."""
    width = shape[3] if rotary_dim is None else whole_number("rotary_dim", rotary_dim, 0)
    if width > shape[3]:
        raise ValueError(f"'rotary_dim' is {width}, but the head size is only {shape[3]}")
    if width % 2:
        what = "the head size" if rotary_dim is None else "'rotary_dim'"
        raise ValueError(f"{what} must be even, not {width}")
    outer, inner = (width // 2, 1) if interleaved else (1, width // 2)
    gathered = positions is not None
    views = () if positions is None else broadcast("positions", positions, shape[:2])

    if cos is None and sin is None:
        theta = _positive("theta", theta)
        stretch = () if scaling is None else _scaling(scaling, theta, width)
        position = "position_listed" if gathered else None
        return "_theta", views, (position, theta, *stretch), outer, inner
    if cos is None or sin is None:
        raise ValueError("'cos' and 'sin' must be given together")
    if scaling is not None:
        raise ValueError("'scaling' applies to angles from theta, and not to 'cos' and 'sin'")
    cos_view = _table("cos", cos, shape[:3], outer, inner, gathered)
    sin_view = _table("sin", sin, shape[:3], outer, inner, gathered)
    if cos != sin:
        raise ValueError(f"'cos' has shape {list(cos)}, but 'sin' has {list(sin)}")
    kind = "_at" if gathered else "_per_head" if len(cos_view) == 6 else ""
    return kind, (*views, ("cos", cos_view), ("sin", sin_view)), None, outer, inner


def is_packed(name: str, shape: Sizes, positions: Any, axes: str) -> bool:
    """Whether `shape` has one axis of tokens in place of B and S. `axes` names the rest."""
    rank = 3 + axes.count(",")
    if len(shape) == rank or (len(shape) == rank - 1 and positions is not None):
        return len(shape) < rank
    raise ValueError(
        f"'{name}' has shape {list(shape)}, but must be [B, S, {axes}], "
        f"or [tokens, {axes}] with positions"
    )
