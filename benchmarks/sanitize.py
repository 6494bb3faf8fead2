"""Runs one small case of every kind of schedule, for compute-sanitizer to watch.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python benchmarks/sanitize.py

The other tools are racecheck and synccheck. Without a GPU, the cases run on the emulator.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import kgen
from kgen import ops

LIMITS = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}
GEMMS = [
    "",
    "BM128_BN256_CL2_PP0_SK1_wgmma",
    "BM128_BN128_CL2_PP1_SK1_wgmma",
    "BM64_BN64_SK3_wgmma",
    "SK1_mma",
    "SK2_nS1_mma",
    "fma",
]
CHAINS = ["", "BM128_BK32_SK1_PP1_wgmma", "BM64_BK32_SK2_wgmma", "BK32_SK1_mma"]
GROUPS = ["", "SP1_CL1_columns", "SP1_CL4_columns", "SP4_CL1_columns", "SP3_rows", "plain"]

PEAK = """op peak(q: T[H, S], keys: T[H, L, S], at: i32[]) -> (y: T[H]) {
  y[h] = max(t < at[]: sum(s: q[h, s] * keys[h, t, s]))
}"""
CONV = """op conv(x: T[N, H, W, C], w: T[O, R, S, C]) -> (y: T[N, H, W, O]) {
  y[n, p, q, o] = sum(r, s, c: pad(x[n, p + r - 1, q + s - 1, c], 0) * w[o, r, s, c])
}"""
SCAN = "op scan(x: T[M, L]) -> (y: T[M, L]) { y[m, t] = sum(s <= t: x[m, s]) }"
CENTERED = """op centered(x: T[M, K], w: T[N, K]) -> (y: T[M, N]) {
  h = product(x, w)
  y[m, n] = h[m, n] - mean(i: h[i, n])
}"""
TOP_K = """op top_k(x: T[M, K], w: T[E, K, N], expert: i64[M, J]) -> (y: T[M, J, N]) {
  y[m, j, n] = sum(k: x[m, k] * w[expert[m, j], k, n])
}"""
CODEBOOK = """op codebook(x: T[M, (C, 8)], w: i32[N, C], book: T[16]) -> (y: T[M, N]) {
  y[m, n] = sum(c, j: x[m, c, j] * book[(w[n, c] >> 4 * j) & 15])
}"""
PRODUCT = (
    "op product(x: T[M, K], w: T[N, K]) -> (h: T[M, N]) { h[m, n] = sum(k: x[m, k] * w[n, k]) }"
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# A name, a config, the call, and its float64 result.
Case = tuple[str, str, Callable[[], Any], torch.Tensor]


def cases(dtype: torch.dtype) -> Iterator[Case]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=DEVICE, dtype=dtype)

    x, cos, sin = normal(3, 37, 5, 48), normal(37, 24), normal(37, 24)
    (low, high), c, s = x.double().chunk(2, -1), cos.double()[:, None], sin.double()[:, None]
    turned = torch.cat((low * c - high * s, high * c + low * s), -1)
    yield "rope", "", lambda: ops.rope(x, cos, sin), turned

    image, gain = normal(2, 9, 13, 120).permute(0, 3, 1, 2), normal(120)
    normed = torch.nn.functional.group_norm(image.double(), 12, gain.double())
    for config in GROUPS:
        yield "group_norm", config, lambda: ops.group_norm(image, 12, gain), normed
    seed = torch.randn_like(image)

    def gradient(function: Callable[..., Any], wide: torch.dtype) -> Any:
        leaf = image.to(wide).detach().requires_grad_()
        return torch.autograd.grad(function(leaf, 12, gain.to(wide)), leaf, seed.to(wide))[0]

    exact = gradient(torch.nn.functional.group_norm, torch.float64)
    yield "group_norm, backward", "", lambda: gradient(ops.group_norm, dtype), exact

    peak = kgen.jit(PEAK).with_options(sm_margin=1000)
    q, keys, at = normal(3, 200), normal(3, 90, 200), torch.tensor(61, device=DEVICE).int()
    exact = (q.double()[:, None] * keys.double()[:, :61]).sum(2).amax(1)
    yield "bounded, in turns", "TX64_TY2_CL1_SP1_rows+", lambda: peak(q, keys, at), exact

    rows = normal(7, 5000)
    for config in ("", "TX128_CL2_rows", "SP4_rows"):
        yield (
            "layer_norm",
            config,
            lambda: ops.layer_norm(rows),
            torch.layer_norm(rows.double(), [5000]),
        )

    a, b, odd = normal(200, 328), normal(328, 264), normal(77, 1001)
    for config in GEMMS if dtype != torch.float32 else [""]:
        yield "matmul", config, lambda: ops.matmul(a, b), a.double() @ b.double()
    yield "matmul, unaligned", "", lambda: ops.matmul(odd, odd.T), odd.double() @ odd.double().T

    if dtype != torch.float32:
        yield from chains(normal)
        yield from packed_and_gathered(normal)

    scan = kgen.jit(SCAN)
    yield "prefix sum", "", lambda: scan(rows), rows.double().cumsum(1)


def chains(normal: Callable[..., torch.Tensor]) -> Iterator[Case]:
    q, k, v = normal(1, 2, 150, 40), normal(1, 1, 150, 40), normal(1, 1, 150, 72)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        if q.dtype != torch.float64:
            return ops.attention(q, k, v, causal=True)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    exact = attend(q.double(), k.double(), v.double())
    for config in CHAINS:
        yield "attention", config, lambda: attend(q, k, v), exact
    seed = normal(*exact.shape)

    def gradients(wide: torch.dtype) -> Any:
        leaves = [it.to(wide).detach().requires_grad_() for it in (q, k, v)]
        found = torch.autograd.grad(attend(*leaves), leaves, seed.to(wide))
        return torch.cat([it.flatten() for it in found])

    yield "attention, backward", "", lambda: gradients(q.dtype), gradients(torch.float64)

    image, taps, conv = normal(2, 9, 11, 64), normal(72, 3, 3, 64) / 16, kgen.jit(CONV)
    wide = (it.double().permute(0, 3, 1, 2) for it in (image, taps))
    exact = torch.nn.functional.conv2d(*wide, padding=1).permute(0, 2, 3, 1)
    yield "convolution", "", lambda: conv(image, taps), exact

    x, weight = normal(100, 328), normal(300, 328) / 16
    target = torch.randint(300, (100,), device=DEVICE)
    logits = x.double() @ weight.double().T
    yield (
        "linear_cross_entropy",
        "",
        lambda: ops.linear_cross_entropy(x, weight, target, reduction="none"),
        torch.nn.functional.cross_entropy(logits, target, reduction="none"),
    )


def packed_and_gathered(normal: Callable[..., torch.Tensor]) -> Iterator[Case]:
    x, scales = normal(144, 256), normal(72, 2)
    words = torch.randint(-(2**31), 2**31, (72, 32), device=DEVICE).int()
    codes = (words[..., None] >> torch.arange(0, 32, 4, device=DEVICE) & 15).view(72, 2, 128) - 8
    weight = (codes * scales[..., None]).flatten(1)
    product = x.double() @ weight.double().T
    for config in ("", "BM256_BN16"):
        yield "linear_int4", config, lambda: ops.linear_int4(x, words, scales), product
    book, codebook = normal(16), kgen.jit(CODEBOOK)
    exact = x.double() @ book.double()[codes.flatten(1) + 8].T
    yield "codebook", "", lambda: codebook(x, words, book), exact

    centered = kgen.jit(f"{PRODUCT}\n{CENTERED}")
    yield "statistics", "ES1_SK1", lambda: centered(x, weight), product - product.mean(0)

    counts, experts = [131, 0, 13], normal(3, 256, 72)
    ends, parts = torch.tensor(counts, device=DEVICE).cumsum(0), x.double().split(counts)
    exact = torch.cat([rows @ each for rows, each in zip(parts, experts.double(), strict=True)])
    yield "grouped_matmul", "", lambda: ops.grouped_matmul(x, experts, ends), exact
    exact = torch.stack([rows.T @ rows for rows in parts])
    yield "grouped sums", "", lambda: ops.grouped_matmul(x.T, x, ends), exact
    chosen = torch.randint(3, (len(x), 2), device=DEVICE)
    exact = torch.einsum("mk,mjkn->mjn", x.double(), experts.double()[chosen])
    yield "top k", "", lambda: kgen.jit(TOP_K)(x, experts, chosen), exact


def main() -> int:
    failed = False
    for dtype, limit in LIMITS.items():
        worst, count = 0.0, 0
        for name, config, call, exact in cases(dtype):
            with kgen.options(config=config or None):
                error = float((call().double() - exact).norm() / exact.norm())
            worst, count = max(worst, error), count + 1
            if not error < limit:
                failed = True
                print(f"{name} {dtype} {config}: relative error {error:.1e}")
        print(f"{dtype}: {count} cases, worst relative error {worst:.1e}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
