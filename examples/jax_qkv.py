"""AXLearn's QKV projection with RoPE as one kgen call in JAX, under jit and grad."""

from typing import Any

import jax
import jax.numpy as jnp

import kgen

HEADS = 2


def sinusoids(length: int, size: int) -> Any:
    """AXLearn's table: sines in the first half of a row, and cosines in the second."""
    angles = jnp.arange(length)[:, None] / 1e4 ** (jnp.arange(0, size, 2) / size)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def with_jax(x: Any, weight: Any, table: Any) -> tuple[Any, ...]:
    sin, cos = jnp.split(table[:, None], 2, axis=-1)

    def rotate(heads: Any) -> Any:
        even, odd = heads[..., ::2], heads[..., 1::2]
        return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(heads.shape)

    projected = jnp.matmul(x, weight.T, precision="highest")
    q, k, v = jnp.split(projected.reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    return rotate(q), rotate(k), v


def with_kgen(x: Any, weight: Any, table: Any) -> tuple[Any, ...]:
    sin, cos = jnp.split(table, 2, axis=-1)
    return kgen.ops.qkv_rope(x, weight, heads=HEADS, cos=cos, sin=sin, interleaved=True)


def main() -> None:
    on_gpu = jax.default_backend() != "cpu"
    length, size, dtype = (512, 128, jnp.bfloat16) if on_gpu else (6, 8, jnp.float32)
    width, keys = HEADS * size, jax.random.split(jax.random.key(0))
    x = jax.random.normal(keys[0], (2, length, width), dtype)
    weight = jax.random.normal(keys[1], (3 * width, width), dtype) / width**0.5
    table = sinusoids(length, size)

    def step(project: Any, x: Any, weight: Any) -> Any:
        def loss(x: Any, weight: Any) -> Any:
            q, k, v = (it.astype(jnp.float32) for it in project(x, weight, table))
            return jnp.sum(q * jnp.roll(k, 1, axis=1) * v), (q, k, v)

        gradients, results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, weight)
        return *results, *gradients

    found = step(with_kgen, x, weight)
    expected = step(with_jax, x.astype(jnp.float32), weight.astype(jnp.float32))
    for name, a, b in zip(["q", "k", "v", "dx", "dweight"], found, expected, strict=True):
        error = float(jnp.linalg.norm(a.astype(jnp.float32) - b) / jnp.linalg.norm(b))
        print(f"{name}: relative error {error:.2g}")
        assert error < (0.02 if on_gpu else 1e-5)


if __name__ == "__main__":
    main()
