"""An op of your own: QK-norm, RoPE and the write to a KV cache, for one step of decoding.

It needs only NumPy. The same op takes torch, JAX or CuPy arrays.
"""

from typing import Any

import numpy as np

import kgen

prepare = kgen.jit("""
op norm_rope(x: T[N, H, (2, P)], weight: T[(2, P)], cos: f32[L, P], sin: f32[L, P], at: i32[N])
    -> (y: T[N, H, (2, P)]) dynamic(N, L) {
  scale[n, h] = rsqrt(mean(j, p: square(x[n, h, j, p])) + 1e-6)
  z[n, h, j, p] = x[n, h, j, p] * scale[n, h] * weight[j, p]
  y[n, h, 0, p] = z[n, h, 0, p] * cos[at[n], p] - z[n, h, 1, p] * sin[at[n], p]
  y[n, h, 1, p] = z[n, h, 1, p] * cos[at[n], p] + z[n, h, 0, p] * sin[at[n], p]
}

op prepare(q: T[N, H, (2, P)], k: T[N, G, (2, P)], v: T[N, G, D], q_weight: T[(2, P)],
           k_weight: T[(2, P)], cos: f32[L, P], sin: f32[L, P], at: i32[N],
           keys: inout T[N, L, G, (2, P)], values: inout T[N, L, G, D])
    -> (queries: T[N, H, (2, P)]) dynamic(N, L) {
  queries = norm_rope(q, q_weight, cos, sin, at)
  rotated = norm_rope(k, k_weight, cos, sin, at)
  keys[n, at[n], g, j, p] = rotated[n, g, j, p]
  values[n, at[n], g, d] = v[n, g, d]
}
""")


def with_numpy(x: Any, weight: Any, angles: Any) -> Any:
    x = x.astype(np.float64)
    real, imaginary = np.split(x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight, 2, -1)
    turned = (real + 1j * imaginary) * np.exp(1j * angles[:, None])
    return np.concatenate([turned.real, turned.imag], -1)


def main() -> None:
    rng, size, length = np.random.default_rng(0), 64, 16
    q, k, v = (rng.standard_normal((3, heads, size)).astype(np.float16) for heads in (8, 2, 2))
    weights = rng.uniform(0.5, 1.5, (2, size)).astype(np.float16)
    angles = np.arange(length)[:, None] / 1e4 ** (np.arange(0, size, 2) / size)
    at, cache = np.array([5, 0, 15], np.int32), np.zeros((3, length, 2, size), np.float16)
    tables = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    arrays: list[Any] = [q, k, v, *weights, *tables, at, cache, cache.copy()]
    try:
        arrays = [kgen.to_device(array) for array in arrays]
    except kgen.ToolchainError:
        print("There is no GPU, so this runs on the emulator.")

    written = prepare(*arrays), *arrays[-2:]
    queries, keys, values = (it.numpy() if hasattr(it, "numpy") else it for it in written)
    expected = np.zeros((2, *cache.shape))
    expected[:, np.arange(3), at] = with_numpy(k, weights[1], angles[at]), v
    np.testing.assert_allclose(queries, with_numpy(q, weights[0], angles[at]), atol=4e-3)
    np.testing.assert_allclose([keys, values], expected, atol=4e-3)
    print(
        f"The queries and both caches are right; kernels: {len(prepare.compile(*arrays).kernels)}"
    )


if __name__ == "__main__":
    main()
