"""Turns the options that the RoPE functions share into a choice of op and its arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._symbolic import is_symbolic, same_shape, surely
from .._views import Axis, Sizes, Views, broadcast
from . import programs
from .arguments import whole_number
from .rope_scaling import Scaling, lookup, positive

# It hides the op of that name in rope.kg, for angles that the scalars of that one cannot state.
_TABLES = """
fn stretch(w, i, length) = {stretch}
fn position_of(i, first, second, third) = {choice}

op pair_frequencies(plain: f32[A, P], length: f32[]) -> (w: f32[A, P]) {{
  w[a, p] = stretch(plain[a, p], a * P + p, length[])
}}

op rope_tables(positions: I[{rows}B, S] = 0, position: fn, theta: f32, scaling: fn, factor: f32,
               low: f32, high: f32, gain: f32)
    -> (cosines: f32[B, S, A, 2, P], sines: f32[B, S, A, 2, P]) dynamic(B, S) {{
  {length}
  plain = rope_frequencies(theta, factor, low, high, scaling, A = A, P = P)
  w = pair_frequencies(plain, length)
  angle[b, s, a, p] = position_of(a * P + p, {positions}) * w[a, p]
  cosines[b, s, a, j, p] = gain * cos(angle[b, s, a, p])
  sines[b, s, a, j, p] = gain * sin(angle[b, s, a, p])
}}
"""


class Angles(NamedTuple):
    # Of the op's name.
    suffix: str
    views: Views
    # The op's arguments after the positions, if it takes theta.
    constants: tuple[Any, ...] | None
    # The sizes A and P.
    outer: int
    inner: int
    # The text that stands in for the op's, if any.
    program: str | None = None


def _program(file: str, stretch: str, listed: bool, rows: list[int] | None) -> str:
    """The op of `file` that takes theta, with tables of its own."""
    source = programs.source_of(file, f"{file}_theta")
    positions = ["position(s, positions[b, s])"] * 3
    last = "max(s: positions[b, s])"
    if rows is not None:
        source = source.replace("positions: I[", "positions: I[3, ")
        positions = [f"positions[{row}, b, s]" for row in range(3)]
        last = "max(row, s: positions[row, b, s])"
    # In one step, every block of the rotation would search all the positions for itself.
    searched = f"last[b] = {last}\n  length[] = f32(max(b: last[b])) + 1"
    tables = _TABLES.format(
        stretch=stretch,
        choice=lookup([("first", "second", "third")[row] for row in rows or [0]], "i"),
        rows="" if rows is None else "3, ",
        length=searched if listed else "length[] = f32(S)",
        positions=", ".join(positions),
    )
    return f"import {file}\n{tables}\n{source}"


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
        if surely(shape[0] < length):
            raise ValueError(f"'{name}' has {shape[0]} rows, but the sequence has {length} tokens")
        return (batch, 0, 0), (length, 0, 1), *within
    shared = [surely(it == 1) for it in shape[:3]]
    if any(not one and surely(a != b) for one, a, b in zip(shared, shape, tokens, strict=False)):
        raise ValueError(
            f"'{name}' has shape {list(shape)}, which does not broadcast to {[*tokens, shape[-1]]}"
        )
    along = not shared[1] or surely(length == 1)
    across = (batch, 0, int(not shared[0])), (length, 1, int(along))
    return (*across, *within) if shared[2] else (*across, (heads, 2, 1), *within)


def _rows_view(positions: Sizes, tokens: Sizes) -> Views:
    """Of three rows of positions, or of one that stands for all."""
    if len(positions) == 3:
        return broadcast("positions", positions, (3, *tokens))
    broadcast("positions", positions, (3, tokens[1]))
    steps = [int(not surely(it == 1)) for it in positions]
    return (("positions", ((3, 0, steps[0]), (1, 0, 0), (tokens[1], 1, steps[1]))),)


def choose_angles(
    file: str,
    shape: Sizes,
    packed: bool,
    cos: Sizes | None,
    sin: Sizes | None,
    positions: Sizes | None,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: Mapping[str, Any] | None,
) -> Angles:
    """From shapes alone, the first being (B, S, H, D)."""
    head = int(shape[3])
    width = head if rotary_dim is None else whole_number("rotary_dim", rotary_dim, 0)
    if width > head:
        raise ValueError(f"'rotary_dim' is {width}, but the head size is only {head}")
    if (cos is None) != (sin is None):
        raise ValueError("'cos' and 'sin' must be given together")
    read = None
    if scaling is not None:
        if cos is not None:
            raise ValueError("'scaling' applies to angles from theta, and not to 'cos' and 'sin'")
        read = Scaling(scaling, theta, head, None if rotary_dim is None else width)
        width = read.width
    if width % 2:
        what = "the head size" if rotary_dim is None else "'rotary_dim'"
        raise ValueError(f"{what} must be even, not {width}")
    outer, inner = (width // 2, 1) if interleaved else (1, width // 2)

    listed, rows = positions is not None, None
    views: Views = ()
    if positions is not None and read and read.has_sections and len(positions) + packed >= 3:
        views, rows = _rows_view(positions, shape[:2]), read.rows()
    elif positions is not None:
        views = broadcast("positions", positions, shape[:2])

    if cos is None or sin is None:
        position = "position_listed" if listed else None
        if read is None:
            theta = theta if is_symbolic(theta) else positive("theta", theta)
            return Angles("_theta", views, (position, theta), outer, inner)
        found = read.frequencies()
        plain = found.stretch == "w" and rows is None
        program = None if plain else _program(file, found.stretch, listed, rows)
        return Angles("_theta", views, (position, *found[:-1]), outer, inner, program)
    cos_view = _table("cos", cos, shape[:3], outer, inner, listed)
    sin_view = _table("sin", sin, shape[:3], outer, inner, listed)
    if not same_shape(cos, sin):
        raise ValueError(f"'cos' has shape {list(cos)}, but 'sin' has {list(sin)}")
    kind = "_at" if listed else "_per_head" if len(cos_view) == 6 else ""
    return Angles(kind, (*views, ("cos", cos_view), ("sin", sin_view)), None, outer, inner)


def is_packed(name: str, shape: Sizes, positions: Any, axes: str) -> bool:
    """Whether `shape` has one axis of tokens in place of B and S. `axes` names the rest."""
    rank = 3 + axes.count(",")
    if len(shape) == rank or (len(shape) == rank - 1 and positions is not None):
        return len(shape) < rank
    raise ValueError(
        f"'{name}' has shape {list(shape)}, but must be [B, S, {axes}], "
        f"or [tokens, {axes}] with positions"
    )
