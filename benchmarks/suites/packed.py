"""GEMMs with packed weights, against cuBLAS on weights of the activations' type."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from cases import TYPES, Case, Function, Input
from torch.nn import functional

import kgen

from .gemm import Shape
from .loading import load

# N and K.
LAYERS = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]
FEW_ROWS, MANY_ROWS = [1, 16], [64, 256, 1024, 4096]
FORMATS = ["compressed-tensors", "gptq", "awq"]
GROUP_SIZE = 128
# The place in a word of each of its eight columns.
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words: Any, bits: int, places: Sequence[int]) -> Any:
    """The fields of each word side by side, along the last axis."""
    fields = [((words >> bits * place) & (2**bits - 1)).to(torch.int8) for place in places]
    return torch.stack(fields, -1).flatten(-2)


def scaled_linear(x: Any, codes: Any, scales: Any, zeros: Any) -> Any:
    """`codes` is [N, K]. `scales` is [N, groups], and so is `zeros` unless it is a number."""
    grouped = codes.unflatten(1, (scales.shape[1], -1))
    centred = grouped - (zeros if isinstance(zeros, int) else zeros[..., None])
    return x @ (centred * scales[..., None]).flatten(1).T


def _compressed_tensors(x: Any, packed: Any, scales: Any) -> Any:
    return scaled_linear(x, unpack(packed, 4, range(8)), scales, 8)


def _gptq(x: Any, packed: Any, scales: Any, zeros: Any) -> Any:
    points = (unpack(zeros, 4, range(8)) + 1) % 16
    return scaled_linear(x, unpack(packed.T, 4, range(8)), scales.T, points.T)


def _awq(x: Any, packed: Any, scales: Any, zeros: Any) -> Any:
    codes, points = (unpack(each, 4, AWQ_PLACES).T for each in (packed, zeros))
    return scaled_linear(x, codes, scales.T, points)


def _mxfp4(x: Any, w: Any, power: Any) -> Any:
    codes = unpack(w, 4, range(2)).flatten(1)
    exponent, fraction = (codes >> 1) & 3, codes & 1
    doubled = torch.where(exponent == 0, fraction, (2 + fraction) << (exponent - 1).clamp(min=0))
    halves = (power.to(x.dtype) - 128).exp2()
    return scaled_linear(x, torch.where(codes < 8, doubled, -doubled), halves, 0)


def _int2(x: Any, w: Any, s: Any) -> Any:
    return scaled_linear(x, unpack(w, 2, range(16)), s, 2)


def _case(
    label: str, shape: Shape, type_name: str, weights: list[Input], run: Function, formula: Function
) -> Case:
    (m, n, k), dtype = shape, TYPES[type_name]
    x = Input((m, k), dtype)
    return Case(
        name=f"{m}x{n}x{k} {label} {type_name}",
        group=f"{label} {type_name}",
        inputs=[x, *weights],
        output_bytes=m * n * dtype.itemsize,
        run=run,
        formula=formula,
        baseline=functional.linear,
        baseline_inputs=[x, Input((n, k), dtype)],
        flops=2 * m * n * k,
    )


def _words(*shape: int) -> Input:
    return Input(shape, torch.int32)


def _scales(rows: int, columns: int, type_name: str) -> Input:
    return Input((rows, columns), TYPES[type_name], deviation=1 / 64)


def _int4_case(format: str, shape: Shape, type_name: str) -> Case:
    """Zero points are there if the format's files usually have them."""
    _, n, k = shape
    groups = k // GROUP_SIZE
    by_group = [_scales(groups, n, type_name), _words(groups, n // 8)]
    formats: dict[str, tuple[list[Input], Function]] = {
        "compressed-tensors": (
            [_words(n, k // 8), _scales(n, groups, type_name)],
            _compressed_tensors,
        ),
        "gptq": ([_words(k // 8, n), *by_group], _gptq),
        "awq": ([_words(k, n // 8), *by_group], _awq),
    }
    weights, formula = formats[format]

    def run(*inputs: Any) -> Any:
        return kgen.ops.linear_int4(*inputs, format=format)

    return _case(format, shape, type_name, weights, run, formula)


def int4_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for format, m, (n, k) in itertools.product(FORMATS, FEW_ROWS, LAYERS):
        yield _int4_case(format, (m, n, k), type_name)


def int4_row_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for format, m, (n, k) in itertools.product(FORMATS, MANY_ROWS, LAYERS[1:3]):
        yield _int4_case(format, (m, n, k), type_name)


def format_cases(type_name: str, backward: bool) -> Iterator[Case]:
    ops = load(Path(__file__).parent.parent / "packed.kg")
    shapes = [(m, n, k) for m in FEW_ROWS for n, k in LAYERS]
    for m, n, k in shapes:
        power = Input((n, k // 32), torch.uint8, derive=lambda bits: 119 + bits % 4)
        weights = [Input((n, k // 32, 16), torch.uint8), power]
        yield _case("mxfp4", (m, n, k), type_name, weights, ops.mxfp4, _mxfp4)
    for m, n, k in shapes:
        weights = [_words(n, k // 16), _scales(n, k // GROUP_SIZE, type_name)]
        yield _case("int2", (m, n, k), type_name, weights, ops.int2, _int2)
