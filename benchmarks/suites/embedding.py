"""The gradient of a gather of rows, against torch's."""

from collections.abc import Iterator
from typing import Any

import torch
from cases import TYPES, Case, Input, fixed

import kgen

EMBEDDING = """op embedding(table: T[V, D], at: I[M]) -> (y: T[M, D]) dynamic(M) {
  y[m, d] = table[at[m], d]
}"""
# Rows, width and indices.
SHAPES = [(32000, 4096, 8192), (50257, 768, 65536), (1000, 128, 262144)]


def _by_torch(table: Any, at: Any, dy: Any) -> Any:
    return torch.ops.aten.embedding_dense_backward(dy, at, len(table), -1, False)


def indices(kind: str, rows: int, count: int) -> Any:
    odds = torch.arange(1.0, rows + 1) ** {"even": 0, "zipf": -1}[kind]
    draw = torch.Generator().manual_seed(0)
    return torch.multinomial(odds, count, replacement=True, generator=draw)


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    op, dtype = kgen.jit(EMBEDDING), TYPES[type_name]
    for name in ("even", "zipf"):
        for rows, width, count in SHAPES:
            at, table = indices(name, rows, count), Input((rows, width), dtype)
            yield Case(
                name=f"{name} {rows}x{width}, {count} {type_name}",
                group=name,
                inputs=[table, fixed(at), Input((count, width), dtype)],
                output_bytes=table.bytes,
                run=op.vjp,
                formula=lambda table, at: table[at],
                baseline=_by_torch,
                gradients=(0,),
            )
