"""Runs the three operators of demo.kg, and checks each against float64 NumPy."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kgen

GROUPS = 8


def rope_in_numpy(x: Any, cos: Any, sin: Any) -> Any:
    (low, high), cos, sin = np.split(x, 2, axis=-1), cos[:, None], sin[:, None]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def group_norm_in_numpy(x: Any, weight: Any, bias: Any) -> Any:
    groups = x.reshape(len(x), GROUPS, -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1)[..., None] + 1e-5)
    z = normal.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
    return z / (1 + np.exp(-z))


def has_gpu() -> bool:
    try:
        kgen.to_device(np.zeros(1, np.float32))
    except kgen.ToolchainError:
        return False
    return True


def check(
    name: str, op: Callable[..., Any], truth: Callable[..., Any], arrays: list[Any], on_gpu: bool
) -> bool:
    arrays = [array.astype(np.float16) for array in arrays]
    start = time.perf_counter()
    result = op(*map(kgen.to_device, arrays)).numpy() if on_gpu else op(*arrays)
    elapsed = time.perf_counter() - start
    expected = truth(*(array.astype(np.float64) for array in arrays))
    error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    verdict = "ok" if error < 1e-3 else "WRONG"
    print(f"  {name:15} first call {elapsed * 1e3:5.0f} ms, relative error {error:.1e}  {verdict}")
    return verdict == "ok"


def main() -> int:
    ops = kgen.load(Path(__file__).with_name("demo.kg"))
    group_norm = partial(ops.group_norm_silu, G=GROUPS)
    on_gpu = has_gpu()
    print("On the GPU:" if on_gpu else "On the emulator of sm_90, since there is no GPU:")
    normal = np.random.default_rng(0).standard_normal
    angles = np.outer(np.arange(32), 1e4 ** (-np.arange(32) / 32))
    heads = [normal((2, 32, 4, 64)), np.cos(angles), np.sin(angles)]
    images = [normal((2, 16, 16, 64)).transpose(0, 3, 1, 2), normal(64), normal(64)]
    matrices = [normal((256, 128)), normal((256, 128)).T]
    with kgen.options(target=None if on_gpu else "emu:sm_90"):
        passed = [
            check("RoPE", ops.rope, rope_in_numpy, heads, on_gpu),
            check("GroupNorm+SiLU", group_norm, group_norm_in_numpy, images, on_gpu),
            check("GEMM", ops.gemm, np.matmul, matrices, on_gpu),
        ]
    stats = kgen.cache.stats()
    print(f"  {stats.compiles} kernels compiled, {stats.disk_hits} read from the cache")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
