"""GEMMs against cuBLAS."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from cases import TYPES, Case, Input, parameter
from torch.nn import functional

import kgen

# M, N and K.
Shape = tuple[int, int, int]
LARGE_SHAPES: list[Shape] = [
    *((side, side, side) for side in (512, 1024, 2048, 4096, 8192)),
    (4864, 4096, 8192),
    (2048, 14336, 4096),
    (2048, 4096, 14336),
    (8192, 3072, 1024),
    (1000, 3000, 2000),
]
SKINNY_SHAPES: list[Shape] = [
    (1, 8192, 28672),
    (1, 4096, 4096),
    (16, 8192, 8192),
    (64, 4096, 14336),
    (128, 6144, 4096),
    (256, 256, 32768),
]
SHAPES = LARGE_SHAPES + SKINNY_SHAPES
# A square, and DeepSeek-V3's layers.
BLOCK_SCALED_SHAPES: list[Shape] = [
    (4096, 4096, 4096),
    (4096, 7168, 16384),
    (4096, 24576, 1536),
    (4096, 4096, 7168),
    (4096, 7168, 2048),
    (1024, 7168, 16384),
    (128, 7168, 16384),
    (128, 4096, 7168),
]
# The width, the outputs of the QKV projection and the hidden width of some open transformers.
MODELS = [
    (768, 2304, 3072),
    (1024, 3072, 4096),
    (1536, 2048, 8960),
    (2048, 3072, 8192),
    (2560, 7680, 10240),
    (3072, 9216, 8192),
    (3584, 4608, 18944),
    (4096, 12288, 11008),
    (4096, 6144, 14336),
    (5120, 15360, 13824),
    (8192, 10240, 28672),
]
TOKEN_COUNTS = [1, 8, 32, 96, 256, 577, 1024, 1500, 2048, 3072, 4096, 8192]
# BLAS's letters for a GEMM of row-major matrices, and whether A and B are each contiguous in K.
LAYOUTS = {"TN": (True, True), "TT": (True, False), "NN": (False, True), "NT": (False, False)}


def product(shape: Shape, type_name: str, layout: str = "TN", label: str = "") -> Case:
    """a @ b, for a of M x K and b of K x N."""
    (m, n, k), dtype = shape, TYPES[type_name]
    a_along_k, b_along_k = LAYOUTS[layout]
    group = f"{label or layout} {type_name}"
    return Case(
        name=f"{m}x{n}x{k} {group}",
        group=group,
        inputs=[
            Input((m, k), dtype) if a_along_k else Input((k, m), dtype, axes=(1, 0)),
            Input((n, k), dtype, axes=(1, 0)) if b_along_k else Input((k, n), dtype),
        ],
        output_bytes=m * n * dtype.itemsize,
        run=lambda a, b: kgen.ops.matmul(a, b),
        formula=torch.mm,
        baseline=torch.mm,
        flops=2 * m * n * k,
    )


def listed_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (product(shape, type_name) for shape in SHAPES)


def random_cases(type_name: str, backward: bool) -> Iterator[Case]:
    layers = set()
    for width, qkv, hidden in MODELS:
        layers |= {(qkv, width), (width, width), (hidden, width), (width, hidden)}
    shapes = {(tokens, n, k) for tokens in TOKEN_COUNTS for n, k in layers} - set(SHAPES)
    drawn = random.Random(0).sample(sorted(shapes), 20)
    return (product(shape, type_name) for shape in sorted(drawn))


def layout_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (product(shape, type_name, layout) for layout in ("TT", "NN", "NT") for shape in SHAPES)


def _mm_in_tf32(a: Any, b: Any) -> Any:
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return torch.mm(a, b)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def tf32_case(shape: Shape, layout: str = "TN") -> Case:
    case = product(shape, "f32", layout, f"{layout} tf32")
    return replace(case, baseline=_mm_in_tf32, options={"tf32": True}, tolerance=2e-3)


def tf32_cases(type_name: str, backward: bool) -> Iterator[Case]:
    """f32 whatever the type."""
    return (tf32_case(shape, layout) for layout in LAYOUTS for shape in LARGE_SHAPES)


def gelu_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for shape in SHAPES:
        case = product(shape, type_name, label="gelu")
        yield replace(
            case,
            inputs=[*case.inputs, parameter(shape[1], TYPES[type_name])],
            # cuBLASLt's GELU is the tanh form.
            run=lambda a, b, bias: kgen.ops.linear(a, b.t(), bias, act="gelu_tanh"),
            formula=lambda a, b, bias: functional.gelu(torch.addmm(bias, a, b), approximate="tanh"),
            baseline=lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True),
        )


def _fp8_case(shape: Shape, per_row: bool, fast: bool) -> Case:
    def run(a: Any, b: Any, scale_a: Any, scale_b: Any) -> Any:
        return kgen.ops.matmul(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.bfloat16)

    def formula(a: Any, b: Any, scale_a: Any, scale_b: Any) -> Any:
        return a.to(scale_a.dtype) @ b.to(scale_b.dtype) * scale_a * scale_b

    def baseline(a: Any, b: Any, scale_a: Any, scale_b: Any) -> Any:
        return torch._scaled_mm(
            a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    m, n, _ = shape
    case = product(shape, "bf16", label=("row" if per_row else "tensor") + " fast" * fast)
    scales = [(m, 1), (1, n)] if per_row else [(), ()]
    return replace(
        case,
        inputs=[
            *(replace(each, dtype=torch.float8_e4m3fn) for each in case.inputs),
            *(Input(each, torch.float32, rotates=False) for each in scales),
        ],
        run=run,
        formula=formula,
        baseline=baseline,
        options={"fp8_fast_accumulate": fast},
        # Left in the tensor cores, accumulators keep about 14 bits.
        tolerance=2e-2 if fast else None,
    )


def fp8_cases(type_name: str, backward: bool) -> Iterator[Case]:
    """e4m3 to bf16 whatever the type, on the shapes that torch._scaled_mm takes."""
    shapes = [shape for shape in SHAPES if all(size % 16 == 0 for size in shape)]
    for per_row in (False, True):
        for fast in (False, True):
            yield from (_fp8_case(shape, per_row, fast) for shape in shapes)


def fp8_block_case(shape: Shape) -> Case:
    """torch needs one scale contiguous in M, and the other in K."""

    def formula(a: Any, b: Any, scale_a: Any, scale_b: Any) -> Any:
        rows = scale_a.repeat_interleave(128, 1)
        blocks = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (a.to(rows.dtype) * rows) @ (b.to(blocks.dtype) * blocks)

    (m, n, k), case = shape, _fp8_case(shape, per_row=False, fast=False)
    scales = [(k // 128, m), (n // 128, k // 128)]
    return replace(
        case,
        name=f"{m}x{n}x{k}",
        group="",
        inputs=[*case.inputs[:2], *(Input(each, torch.float32, axes=(1, 0)) for each in scales)],
        formula=formula,
    )


def fp8_block_cases(type_name: str, backward: bool) -> Iterator[Case]:
    """e4m3 to bf16 whatever the type."""
    return map(fp8_block_case, BLOCK_SCALED_SHAPES)
