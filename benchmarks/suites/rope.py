"""RoPE against stream."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from cases import TYPES, Case, Input

import kgen

from .loading import library

# Batch, sequence, heads and head size in MIOpen's benchmark.
MIOPEN_SHAPES = [
    *((batch, 512, 6, 64) for batch in (4, 8, 16, 32)),
    *((4, length, 6, 64) for length in (256, 128, 64)),
    *((4, 512, 6, size) for size in (128, 256, 512)),
    *((batch, 512, 3, 384) for batch in (4, 8, 16, 32)),
    *((32, length, 3, 384) for length in (256, 128, 64)),
    *((32, 512, 3, size) for size in (192, 768)),
]
# Prefill with several head sizes, then decode batches.
OTHER_SHAPES = [
    *((batch, 2048, 32, size) for size in (80, 96, 128) for batch in (1, 4)),
    (3, 1000, 12, 64),
    *((batch, 1, 32, 128) for batch in (1, 16, 64, 256)),
    (128, 1, 8, 128),
]


def interleaved_formula(x: Any, cos: Any, sin: Any) -> Any:
    """Neighbours pair up, and the tables hold one entry per element."""
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def halves_formula(x: Any, cos: Any, sin: Any) -> Any:
    """The halves pair up, and the tables hold one entry per position and pair."""
    (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


def _backward(miopen: bool, x: Any, cos: Any, sin: Any, dy: Any) -> Any:
    """The library's ops see a head as (A, 2, P), and take tables that are spread to match."""
    (batch, length, _, size), ops = x.shape, library("rope")
    if miopen:
        op, outer, inner = ops.rope_per_head, size // 2, 1
        tables = [each.unflatten(-1, (outer, 2, 1)).expand(batch, *[-1] * 5) for each in (cos, sin)]
    else:
        op, outer, inner = ops.rope, 1, size // 2
        tables = [each[:, None, None].expand(batch, length, 1, 2, inner) for each in (cos, sin)]
    return op.vjp(x, *tables, dy, A=outer, P=inner, wrt=("x",))


def _case(shape: tuple[int, ...], type_name: str, backward: bool, miopen: bool) -> Case:
    dtype, group = TYPES[type_name], type_name + (" bwd" if backward else "")
    data = Input(shape, dtype)
    table = Input((1, *shape[1:]) if miopen else (shape[1], shape[3] // 2), dtype)
    # The gradient does not depend on x, which is therefore never read.
    unread = Input(shape, dtype, rotates=False)
    return Case(
        name=f"{'x'.join(map(str, shape))} {group}",
        group=group,
        inputs=[unread, table, table, data] if backward else [data, table, table],
        output_bytes=data.bytes,
        run=functools.partial(_backward, miopen)
        if backward
        else lambda x, cos, sin: kgen.ops.rope(x, cos, sin, interleaved=miopen),
        formula=interleaved_formula if miopen else halves_formula,
        gradients=(0,) if backward else (),
    )


def miopen_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (_case(shape, type_name, backward, miopen=True) for shape in MIOPEN_SHAPES)


def other_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (_case(shape, type_name, backward, miopen=False) for shape in OTHER_SHAPES)
