"""RoPE and GEMM in Triton, for tuning.py to time their compiles. Nothing here launches them."""

import time
from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def rope(x, cos, sin, y, length, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    token, pair = tl.program_id(0), tl.arange(0, PAIRS)[None, :]
    at = (token * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * PAIRS + pair
    c = tl.load(cos + token % length * PAIRS + pair).to(tl.float32)
    s = tl.load(sin + token % length * PAIRS + pair).to(tl.float32)
    first, second = tl.load(x + at).to(tl.float32), tl.load(x + at + PAIRS).to(tl.float32)
    tl.store(y + at, (first * c - second * s).to(tl.float16))
    tl.store(y + at + PAIRS, (second * c + first * s).to(tl.float16))


@triton.jit
def gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + columns * K + k[:, None], (columns < N) & (k[:, None] < K), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums.to(tl.float16), (rows < M) & (columns < N))


def _milliseconds(kernel: Any, pointers: int, *numbers: int, **options: int) -> float:
    tensor = torch.empty(16, dtype=torch.float16, device="cuda")
    start = time.perf_counter()
    kernel.warmup(*[tensor] * pointers, *numbers, grid=(1,), **options)
    return (time.perf_counter() - start) * 1e3


def compile_rope(pairs: int) -> float:
    return _milliseconds(rope, 4, 1024, 32, pairs)


def compile_gemm(bm: int, bn: int, bk: int, warps: int, stages: int) -> float:
    return _milliseconds(gemm, 3, 4096, 4096, 4096, bm, bn, bk, num_warps=warps, num_stages=stages)
