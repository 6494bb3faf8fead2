"""Tensors that are written in pieces."""

import math
from collections.abc import Sequence

from ..builder import Builder
from ..sizes import Size, Unsupported, hint, quotient, tidy
from ..values import Kind, Statement, View
from .table import rule

# kgen fuses a tensor that is written in this many pieces.
_MOST_PIECES = 8


def joined(it: Builder, axis: int, pieces: Sequence[tuple[Size, View | None]]) -> View:
    """The pieces end to end, where None is zeros. They are cut to one length, and numbered."""
    layout, kind = it.result()
    lengths = [length for length, _ in pieces]
    unit = math.gcd(*lengths) if all(type(each) is int for each in lengths) else lengths[0]
    counts = [quotient(length, unit) for length in lengths]
    if any(type(count) is not int for count in counts) or sum(filter(None, counts)) > _MOST_PIECES:
        raise Unsupported("its pieces are too many or too unequal")
    sizes = (*layout.sizes[:axis], unit, *layout.sizes[axis + 1 :])
    statements: list[Statement] = []
    for count, (_, piece) in zip(counts, pieces, strict=True):
        for at in range(count or 0):
            start = tidy(len(statements) * unit * layout.strides[axis])
            part = View(None, sizes, layout.strides, start)
            if piece is None:
                statements.append(it.statement("{x}", {"x": 0}, part, kind, exact=False))
                continue
            offset = tidy(piece.offset + at * unit * piece.strides[axis])
            source = {"x": piece._replace(sizes=sizes, offset=offset)}
            statements.append(it.statement("{x}", source, part, kind, exact=False))
    return it.make(Kind.MAP, layout, kind, *statements)


@rule("cat")
def _concatenate(it: Builder) -> View:
    layout, kind = it.result()
    axis = it.given["dim"] % len(layout.sizes)
    # torch lets a vector of no elements join anything.
    tensors = [each for each in it.given["tensors"] if str(each.meta["val"].numel()) != "0"]
    pieces = [it.view(each) for each in tensors]
    if any(it.type_of(each) != kind for each in tensors):
        raise Unsupported("its pieces differ in type")
    return joined(it, axis, [(piece.sizes[axis], piece) for piece in pieces])


@rule("slice_backward")
def _padded_slice(it: Builder) -> View:
    sizes = it.result()[0].sizes
    piece, axis = it.view(it.given["grad_output"]), it.given["dim"] % len(sizes)
    start = it.size(it.given["start"])
    if it.size(it.given["step"]) != 1 or type(start) is not int:
        raise Unsupported("its slice has gaps, or a start that varies")
    start = tidy(start + sizes[axis]) if start < 0 else start
    after = tidy(sizes[axis] - start - piece.sizes[axis])
    if hint(start) < 0:
        raise Unsupported("its slice starts outside the tensor")
    pieces = [(start, None), (piece.sizes[axis], piece), (after, None)]
    return joined(it, axis, [each for each in pieces if each[0] != 0])
