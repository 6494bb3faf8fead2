"""GEMMs of experts. They are bf16 whatever the type, since torch's fast kernel takes no other."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cases import Case, Input, fixed
from torch.nn import functional

import kgen

from .loading import library, load

DTYPE = torch.bfloat16


class Shape(NamedTuple):
    experts: int
    rows: int
    n: int
    k: int


# Layers like those of Mixtral, Phi-3.5-MoE, gpt-oss, DeepSeek-V2-Lite and Qwen3.
SHAPES = [
    Shape(8, 4096, 14336, 4096),
    Shape(16, 8192, 4096, 6400),
    Shape(32, 16384, 5760, 2880),
    Shape(64, 24576, 2816, 2048),
    Shape(128, 32768, 1536, 2048),
    Shape(128, 32768, 2048, 768),
]
FEW_ROWS = [Shape(8, 256, 14336, 4096), Shape(128, 2048, 1536, 2048)]
EXPERTS_PER_TOKEN = 4


def _counts(shape: Shape, step: int = 1) -> list[int]:
    """Each expert's rows, in multiples of `step`. The largest are several times the smallest."""
    draw = random.Random(0)
    shares = list(itertools.accumulate(draw.uniform(0.2, 1.8) for _ in range(shape.experts)))
    ends = [round(share / shares[-1] * shape.rows / step) * step for share in shares]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def _offsets(counts: list[int]) -> Input:
    return fixed(torch.tensor(counts).cumsum(0).int())


def _by_expert(x: Any, weight: Any, counts: list[int]) -> Any:
    return torch.cat([rows @ each for rows, each in zip(x.split(counts), weight, strict=True)])


def _case(shape: Shape, counts: list[int]) -> Case:
    """The weights are contiguous in K, as a stack of linear layers is."""
    experts, rows, n, k = shape
    weight = Input((experts, n, k), DTYPE, axes=(0, 2, 1), deviation=1 / 64)
    return Case(
        name=f"{experts} experts {rows}x{n}x{k}",
        inputs=[Input((rows, k), DTYPE), weight, _offsets(counts)],
        output_bytes=rows * n * DTYPE.itemsize,
        run=lambda x, weight, offsets: kgen.ops.grouped_matmul(x, weight, offsets),
        formula=lambda x, weight, _: _by_expert(x, weight, counts),
        baseline=torch._grouped_mm,
        flops=2 * rows * n * k,
    )


def forward_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (_case(shape, _counts(shape)) for shape in SHAPES + FEW_ROWS)


def _gradient_cases(shape: Shape) -> Iterator[Case]:
    # torch asserts on the GPU that the groups of a summed axis are aligned, in some layouts.
    counts, op = _counts(shape, 8), library("grouped").grouped_matmul
    forward = _case(shape, counts)
    x, weight, offsets = forward.inputs
    dy = Input((shape.rows, shape.n), DTYPE)
    yield replace(
        forward,
        name=f"{forward.name} dx",
        group="dx",
        inputs=[x, weight, offsets, dy],
        output_bytes=x.bytes,
        run=lambda *inputs: op.vjp(*inputs, wrt="x"),
        baseline=lambda x, weight, offsets, dy: torch._grouped_mm(dy, weight.mT, offsets),
        gradients=(0,),
    )
    yield replace(
        forward,
        name=f"{forward.name} dweight",
        group="dweight",
        inputs=[x, replace(weight, rotates=False), offsets, dy],
        output_bytes=weight.bytes,
        run=lambda *inputs: op.vjp(*inputs, wrt="weight"),
        baseline=lambda x, weight, offsets, dy: torch._grouped_mm(dy.T, x, offsets).mT,
        gradients=(1,),
    )
    yield replace(
        forward,
        name=f"{forward.name} sums",
        group="sums",
        inputs=[replace(dy, axes=(1, 0)), x, offsets],
        output_bytes=weight.bytes,
        formula=lambda dy, x, _: torch.stack(
            [a @ b for a, b in zip(dy.split(counts, 1), x.split(counts), strict=True)]
        ),
    )


def gradient_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for shape in SHAPES:
        yield from _gradient_cases(shape)


def _fused_cases(shape: Shape) -> Iterator[Case]:
    def gelu(x: Any, w: Any, bias: Any, token: Any, _: Any) -> Any:
        groups = zip(x[token].split(counts), w, bias, strict=True)
        y = torch.cat([functional.linear(*each) for each in groups])
        return functional.gelu(y, approximate="tanh")

    def swiglu(x: Any, w: Any, token: Any, _: Any) -> Any:
        gate, up = _by_expert(x[token], w.mT, counts).chunk(2, -1)
        return functional.silu(gate) * up

    (experts, rows, n, k), counts = shape, _counts(shape)
    ops, bare = load(Path(__file__).parent.parent / "experts.kg"), _case(shape, counts)
    x, w = Input((rows // EXPERTS_PER_TOKEN, k), DTYPE), replace(bare.inputs[1], axes=None)
    token = torch.randperm(rows, generator=torch.Generator().manual_seed(0)) // EXPERTS_PER_TOKEN
    routing = [fixed(token.int()), _offsets(counts)]
    bare = replace(
        bare,
        baseline=torch.bmm,
        baseline_inputs=[Input((experts, rows // experts, k), DTYPE), bare.inputs[1]],
    )
    yield replace(
        bare,
        name=f"{bare.name} gelu",
        group="gelu",
        inputs=[x, w, Input((experts, n), DTYPE, rotates=False), *routing],
        run=ops.gathered_gelu,
        formula=gelu,
    )
    yield replace(
        bare,
        name=f"{bare.name} swiglu",
        group="swiglu",
        inputs=[x, w, *routing],
        output_bytes=bare.output_bytes // 2,
        run=ops.gathered_swiglu,
        formula=swiglu,
    )


def fused_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for shape in SHAPES:
        yield from _fused_cases(shape)
