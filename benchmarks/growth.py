"""Prints how a prefix sum and an embedding's gradient grow with ten times the length or indices."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timing
import torch
from cases import Function, Tensors
from suites.embedding import EMBEDDING, SHAPES, indices
from suites.loading import load

import kgen

CALLS, ROUNDS = 10, 5
# Rows and length.
PREFIXES = [(1, 1 << 20), (1, 1 << 23), (8, 1 << 17), (64, 1 << 16), (4096, 4096)]


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.float16, device=timing.DEVICE)


def pairs() -> Iterator[tuple[str, Any, list[Tensors]]]:
    """A name, an op, and its inputs at both sizes."""
    cumsum = load(Path(__file__).parent / "windows.kg").cumsum
    for rows, length in PREFIXES:
        yield f"cumsum {rows}x{length}", cumsum, [(normal(rows, length * n),) for n in (1, 10)]
    gradient = kgen.jit(EMBEDDING).vjp
    for kind in ("even", "zipf"):
        for rows, width, count in SHAPES:
            table = normal(rows, width)
            inputs: list[Tensors] = [
                (table, indices(kind, rows, n).to(timing.DEVICE), normal(n, width))
                for n in (count, 10 * count)
            ]
            yield f"embedding {kind} {rows}x{width}, {count}", gradient, inputs


def repeats_its_bits(function: Function, inputs: Tensors) -> bool:
    first = function(*inputs)
    return all(torch.equal(first, function(*inputs)) for _ in range(CALLS))


def main() -> None:
    print(timing.card())
    print(f"{'case':36}{'us':>9}{'at 10x':>9}{'time':>7}{'workspace':>11}  same bits")
    for name, op, sizes in pairs():
        graphs = {str(i): timing.Graph(op, [inputs], CALLS) for i, inputs in enumerate(sizes)}
        short, long = timing.take_turns(graphs, ROUNDS).values()
        less, more = (op.compile(*inputs).workspace_bytes for inputs in sizes)
        grown = f"{more / less:.1f}" if less else f"{more} B"
        same = all(repeats_its_bits(op, inputs) for inputs in sizes)
        print(f"{name:36}{short:9.1f}{long:9.1f}{long / short:7.1f}{grown:>11}  {same}")


if __name__ == "__main__":
    main()
