"""SwiGLU, and the QKV projection with RoPE, against the bare GEMM of the same size."""

from collections.abc import Iterator
from typing import Any

import torch
from cases import TYPES, Case, Input
from torch.nn import functional

import kgen

BATCH, LENGTH, HEAD_SIZE = 4, 8192, 128
# Each width with LLaMA's hidden width, which is 8/3 of it rounded up to 256.
HIDDEN_WIDTHS = {1024: 2816, 2048: 5632, 4096: 11008}


def weights(rows: int, columns: int, dtype: torch.dtype) -> Input:
    """Small enough that the product of two GEMMs' results stays far inside f16."""
    return Input((rows, columns), dtype, deviation=1 / 32)


def _bare_gemm(x: Any, weight: Any, *tables: Any) -> Any:
    return functional.linear(x, weight)


def _swiglu(x: Any, weight: Any) -> Any:
    gate, up = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gate) * up


def _jax_swiglu(jnp: Any, x: Any, weight: Any) -> Any:
    gate, up = jnp.split(x @ weight.T, 2, -1)
    return gate / (1 + jnp.exp(-gate)) * up


def swiglu_cases(type_name: str, backward: bool) -> Iterator[Case]:
    dtype, tokens = TYPES[type_name], BATCH * LENGTH
    for width, hidden in HIDDEN_WIDTHS.items():
        yield Case(
            name=f"{tokens}x{hidden}x{width} {type_name}",
            group=type_name,
            inputs=[Input((tokens, width), dtype), weights(2 * hidden, width, dtype)],
            output_bytes=tokens * hidden * dtype.itemsize,
            run=lambda x, weight: kgen.ops.swiglu(x, weight),
            formula=_swiglu,
            jax_formula=_jax_swiglu,
            baseline=_bare_gemm,
            flops=4 * tokens * hidden * width,
        )


def _qkv_rope(library: Any, x: Any, weight: Any, cos: Any, sin: Any) -> Any:
    """Pairs neighbours in q and k, as AXLearn does. `library` is torch or jax.numpy."""

    def rotate(heads: Any) -> Any:
        even, odd, c, s = heads[..., ::2], heads[..., 1::2], cos[:, None], sin[:, None]
        return library.stack((even * c - odd * s, odd * c + even * s), -1).reshape(heads.shape)

    packed = (x @ weight.T).reshape(*x.shape[:2], 3, -1, HEAD_SIZE)
    return rotate(packed[:, :, 0]), rotate(packed[:, :, 1]), packed[:, :, 2]


def qkv_rope_cases(type_name: str, backward: bool) -> Iterator[Case]:
    def run(x: Any, weight: Any, cos: Any, sin: Any) -> Any:
        heads = x.shape[-1] // HEAD_SIZE
        return kgen.ops.qkv_rope(x, weight, heads=heads, cos=cos, sin=sin, interleaved=True)

    dtype = TYPES[type_name]
    table = Input((LENGTH, HEAD_SIZE // 2), dtype)
    for width in HIDDEN_WIDTHS:
        x = Input((BATCH, LENGTH, width), dtype)
        yield Case(
            name=f"{BATCH}x{LENGTH}x{width} {type_name}",
            group=type_name,
            inputs=[x, weights(3 * width, width, dtype), table, table],
            output_bytes=3 * x.bytes,
            run=run,
            formula=lambda *inputs: _qkv_rope(torch, *inputs),
            jax_formula=_qkv_rope,
            baseline=_bare_gemm,
            flops=6 * BATCH * LENGTH * width * width,
        )
