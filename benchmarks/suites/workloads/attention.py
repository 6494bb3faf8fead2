"""Attention with grouped heads, and a rotary embedding."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from cases import Case, Function, compiled, fixed
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .. import paged
from ..attention import by_head
from .making import TOKENS, bf16, case, f32, indices, ops_beside, widen

LENGTH, HEADS, KV_HEADS, HEAD_SIZE, WINDOW, CAP = 4096, 32, 8, 128, 1024, 50
# Qwen2-VL's pairs for time, rows and columns.
SECTIONS = [16, 24, 24]


def _causal(q: Any, k: Any, v: Any) -> Any:
    return by_head(lambda z, b, h, i, j: z.masked_fill(j > i, -torch.inf).softmax(-1), q, k, v)


def _sdpa(q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _in_window(b: Any, h: Any, i: Any, j: Any) -> Any:
    return (j <= i) & (i - j < WINDOW)


def _capped(z: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return CAP * torch.tanh(z / CAP)


def _window_cap(q: Any, k: Any, v: Any) -> Any:
    def weights(z: Any, *where: Any) -> Any:
        return _capped(z, *where).masked_fill(~_in_window(*where), -torch.inf).softmax(-1)

    return by_head(weights, q, k, v)


@functools.cache
def _flex(length: int, device: torch.device) -> Function:
    mask = create_block_mask(_in_window, None, None, length, length, device)
    return compiled(lambda q, k, v: flex_attention(q, k, v, _capped, mask, enable_gqa=True))


def _mrope(x: Any, position: Any, section: Any, cos: Any, sin: Any) -> Any:
    at = position.index_select(0, section).T
    cos, sin = (table.gather(0, at).unsqueeze(1) for table in (cos, sin))
    low, high = widen(x).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def cases() -> Iterator[Case]:
    ops = ops_beside(__file__)
    q, kv = (bf16(1, heads, LENGTH, HEAD_SIZE) for heads in (HEADS, KV_HEADS))
    yield case("attn_causal", ops.attn_causal, _causal, [q, kv, kv], [q], _sdpa)
    yield case(
        "attn_window_cap",
        ops.attn_window_cap,
        _window_cap,
        [q, kv, kv],
        [q],
        lambda q, k, v: _flex(q.shape[2], q.device)(q, k, v),
    )
    yield replace(paged.case(32, LENGTH, "bf16"), name="paged_decode", run=ops.paged_decode)
    x, table = bf16(TOKENS, 28, HEAD_SIZE), f32(LENGTH, sum(SECTIONS))
    section = fixed(torch.repeat_interleave(torch.tensor(SECTIONS)).int())
    inputs = [x, indices(LENGTH, 3, TOKENS), section, table, table]
    yield case("mrope", ops.mrope, _mrope, inputs, [x])
