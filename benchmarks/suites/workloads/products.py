"""GEMMs: quantized, grouped, chained and in f32."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from cases import Case, Input, fixed

from .. import gemm, packed
from .making import HIDDEN, TOKENS, WIDTH, bf16, case, f32, ops_beside, weight

EXPERTS, BLOCKS, BLOCK_ROWS, RANK, ALPHA = 8, 128, 128, 16, 2


def _w4a16_case(ops: Any) -> Case:
    """torch's kernel takes the words in an order of its own. Random ones serve for timing it."""
    x, groups = bf16(16, WIDTH), WIDTH // 128
    tiled = Input((HIDDEN // 8, groups, 32, 4), torch.int32)
    return case(
        "w4a16_m16",
        ops.w4a16,
        lambda x, w, s: packed.scaled_linear(x, packed.unpack(w, 4, [1, 0]), s, 8),
        [x, Input((HIDDEN, WIDTH // 2), torch.uint8), weight(HIDDEN, groups)],
        [bf16(16, HIDDEN)],
        lambda x, w, scales_and_zeros: torch._weight_int4pack_mm(x, w, 128, scales_and_zeros),
        baseline_inputs=[x, tiled, weight(groups, HIDDEN, 2)],
    )


def _w8a16(x: Any, w: Any, s: Any) -> Any:
    return (x @ w.to(x.dtype).T * s).to(x.dtype)


def _lora(x: Any, w: Any, down: Any, up: Any) -> Any:
    return (x @ w.T).addmm_(x @ down.T, up.T, alpha=ALPHA)


def _grouped_case(ops: Any) -> Case:
    rows = BLOCKS * BLOCK_ROWS
    x, w = bf16(rows, WIDTH), weight(EXPERTS, WIDTH, WIDTH)
    expert = torch.arange(BLOCKS) * EXPERTS // BLOCKS
    offsets = torch.arange(1, EXPERTS + 1) * rows // EXPERTS
    return case(
        "grouped_gemm",
        ops.grouped_gemm,
        lambda x, w, _: (x.unflatten(0, (EXPERTS, -1)) @ w.mT).flatten(0, 1),
        [x, w, fixed(expert.int())],
        [x],
        lambda x, w, offsets: torch._grouped_mm(x, w.mT, offsets),
        baseline_inputs=[x, w, fixed(offsets.int())],
    )


def _mlp(x: Any, up: Any, down: Any) -> Any:
    return (x @ up.T).relu_() @ down.T


def cases() -> Iterator[Case]:
    ops, cube, square = ops_beside(__file__), (WIDTH, WIDTH, WIDTH), bf16(WIDTH, WIDTH)
    yield _w4a16_case(ops)
    inputs = [square, replace(square, dtype=torch.int8), f32(WIDTH)]
    yield case("w8a16_nocast", ops.w8a16, _w8a16, inputs, [square])
    yield replace(gemm.fp8_block_case(cube), name="fp8_block_gemm", run=ops.fp8_block_gemm)
    yield replace(gemm.fp8_block_case(cube), name="fp8_block_matmul")
    x, w = bf16(TOKENS, WIDTH), weight(WIDTH, WIDTH)
    yield case("lora", ops.lora, _lora, [x, w, weight(RANK, WIDTH), bf16(WIDTH, RANK)], [x], _lora)
    yield _grouped_case(ops)
    for name in ("mlp_dynamic", "mlp_static"):
        yield case(name, getattr(ops, name), _mlp, [x, w, w], [x], _mlp)
    yield replace(gemm.product(cube, "f32"), name="gemm_f32", run=ops.gemm)
    yield replace(gemm.tf32_case(cube), name="gemm_tf32", run=ops.gemm)
