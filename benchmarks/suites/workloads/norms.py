"""Norms, statistics and elementwise ops."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from cases import Case
from torch.nn import functional

from .making import HIDDEN, TOKENS, WIDTH, bf16, case, f32, ops_beside, widen

EPS = 1e-6


def _inverse_rms(x: Any) -> Any:
    return (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def _rms_norm(x: Any, gain: Any) -> Any:
    return widen(x) * _inverse_rms(widen(x)) * gain


def _add_rmsnorm(x: Any, residual: Any, gain: Any) -> Any:
    total = x + residual
    return _rms_norm(total, gain).to(x.dtype), total


def _add_rmsnorm_gradient(x: Any, residual: Any, gain: Any, dy: Any, dtotal: Any) -> Any:
    total, dnormed = widen(x + residual), widen(dy) * gain
    inverse = _inverse_rms(total)
    normed = total * inverse
    across = dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)
    dx = (inverse * across + dtotal).to(x.dtype)
    return dx, dx, (dy * normed).sum(0).to(gain.dtype)


def _to_fp8(x: Any) -> Any:
    scale = x.abs().amax(-1).clamp(min=1e-10) / 448
    return (x / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _rms_fp8_token(x: Any, gain: Any) -> Any:
    return _to_fp8(_rms_norm(x, gain))


def _rms_fp8_block(x: Any, gain: Any) -> Any:
    q, scale = _to_fp8(_rms_norm(x, gain).unflatten(1, (-1, 128)))
    return q.flatten(1), scale


def _silu_mul(h: Any) -> Any:
    gate, up = h.chunk(2, -1)
    return functional.silu(gate) * up


def _adaln(x: Any, modulation: Any) -> Any:
    parts = modulation.view(len(x), 6, 1, -1)
    return functional.layer_norm(x, x.shape[2:], eps=EPS) * (1 + parts[:, 1]) + parts[:, 0]


def _bn_stats(x: Any) -> Any:
    return torch.var_mean(widen(x), (0, 2, 3), correction=0)


def _column_sum(x: Any) -> Any:
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def cases() -> Iterator[Case]:
    ops, x, gain = ops_beside(__file__), bf16(TOKENS, WIDTH), bf16(WIDTH)
    yield case("add_rmsnorm", ops.add_rmsnorm, _add_rmsnorm, [x, x, gain], [x, x])
    yield case(
        "add_rmsnorm_vjp", ops.add_rmsnorm.vjp, _add_rmsnorm_gradient, [x, x, gain, x, x], [x, x]
    )
    q = replace(x, dtype=torch.float8_e4m3fn)
    yield case("rms_fp8_token", ops.rms_fp8_token, _rms_fp8_token, [x, gain], [q])
    yield case("rms_fp8_block", ops.rms_fp8_block, _rms_fp8_block, [x, gain], [q])
    both = bf16(TOKENS, 2 * HIDDEN)
    yield case("silu_mul", ops.silu_mul, _silu_mul, [both], [bf16(TOKENS, HIDDEN)])
    patches = bf16(2, 4608, 3072)
    yield case("adaln", ops.adaln, _adaln, [patches, bf16(2, 6 * 3072)], [patches])
    yield case("bn_stats", ops.bn_stats, _bn_stats, [bf16(64, 256, 56, 56)], [f32(2, 256)])
    tall = bf16(2 * TOKENS, WIDTH)
    yield case("column_sum", ops.column_sum, _column_sum, [tall], [f32(WIDTH)], _column_sum)
    square = bf16(TOKENS, TOKENS)
    yield case("transpose", ops.transpose, lambda x: x.T.contiguous(), [square], [square])
