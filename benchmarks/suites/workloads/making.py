"""What the topics make their cases with."""

from pathlib import Path
from typing import Any

import torch
from cases import Case, Function, Input, compiled, fixed

from ..loading import load

TOKENS, WIDTH, HIDDEN, VOCABULARY = 8192, 4096, 14336, 128256


def ops_beside(module_file: str) -> Any:
    return load(Path(module_file).with_suffix(".kg"))


def bf16(*shape: int, **more: Any) -> Input:
    return Input(shape, torch.bfloat16, **more)


def f32(*shape: int, **more: Any) -> Input:
    return Input(shape, torch.float32, **more)


def weight(*shape: int) -> Input:
    return bf16(*shape, deviation=1 / 64)


def indices(limit: int, *shape: int) -> Input:
    return fixed(torch.randint(limit, shape, generator=torch.Generator().manual_seed(0)))


def widen(x: Any) -> Any:
    """To f32, unless it is the reference's float64."""
    return x if x.dtype == torch.float64 else x.float()


def case(
    name: str,
    run: Function,
    formula: Function,
    inputs: list[Input],
    outputs: list[Input],
    baseline: Function | None = None,
    **more: Any,
) -> Case:
    """With no `baseline`, it is torch.compile of `formula`."""
    written = sum(each.bytes for each in outputs)
    return Case(name, inputs, written, run, formula, baseline or compiled(formula), **more)
