"""Attention against the back ends of torch's scaled_dot_product_attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from cases import TYPES, Case, Function, Input, with_gradients
from measure import TOLERANCES
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import kgen


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    size: int


TOKENS, WIDTH = 16384, 2048
SHAPES = [
    Shape(TOKENS // length, WIDTH // size, WIDTH // size, length, size)
    for size in (64, 128)
    for length in (1024, 4096, 16384)
]
OTHER_SHAPES = [
    Shape(21, 32, 32, 777, 64),
    Shape(5, 16, 16, 3000, 128),
    Shape(4, 24, 24, 4096, 96),
    Shape(4, 8, 8, 4096, 256),
    Shape(2, 32, 8, 4096, 128),
    Shape(3, 28, 4, 3000, 128),
]


def by_head(weights: Function, q: Any, k: Any, v: Any) -> Any:
    """`weights(scores, b, h, i, j) @ v`. All the heads' scores would not fit in float64."""
    i, j = (torch.arange(each.shape[2], device=q.device) for each in (q, k))
    batch, heads, _, size = q.shape

    def head(b: int, h: int, q: Any, k: Any, v: Any) -> Any:
        return weights(q @ k.T * size**-0.5, b, h, i[:, None], j) @ v

    results = []
    for b in range(batch):
        for h in range(heads):
            g = h * k.shape[1] // heads
            results.append(
                checkpoint(
                    head,
                    b,
                    h,
                    q[b, h],
                    k[b, g],
                    v[b, g],
                    use_reentrant=False,
                    preserve_rng_state=False,
                )
            )
    return torch.stack(results).unflatten(0, (batch, heads))


def _sdpa(backend: SDPBackend, causal: bool) -> Function:
    def run(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(backend):
            grouped = q.shape[1] != k.shape[1]
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=grouped
            )

    return run


def _case(shape: Shape, causal: bool, type_name: str, backend: SDPBackend) -> Case:
    def weights(z: Any, b: int, h: int, i: Any, j: Any) -> Any:
        return (z.masked_fill(j > i, -torch.inf) if causal else z).softmax(-1)

    batch, heads, kv_heads, length, size = shape
    q, k = (Input((batch, count, length, size), TYPES[type_name]) for count in (heads, kv_heads))
    both = f"{heads}/{kv_heads}" if heads != kv_heads else heads
    return Case(
        name=f"{batch}x{both}x{length}x{size} {'causal' if causal else 'full'} {type_name}",
        group=type_name,
        inputs=[q, k, k],
        output_bytes=q.bytes,
        run=lambda q, k, v: kgen.ops.attention(q, k, v, causal=causal),
        formula=lambda q, k, v: by_head(weights, q, k, v),
        baseline=_sdpa(backend, causal),
        flops=(2 if causal else 4) * batch * heads * length * length * size,
    )


def _cases(
    shapes: list[Shape], type_name: str, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION
) -> Iterator[Case]:
    return (_case(it, causal, type_name, backend) for it in shapes for causal in (False, True))


def listed_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return _cases(SHAPES, type_name)


def other_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return _cases(OTHER_SHAPES, type_name)


def training_cases(type_name: str, backward: bool) -> Iterator[Case]:
    wanted = 0, 1, 2
    for case in _cases([shape for shape in SHAPES if shape.length == 4096], type_name):
        assert case.baseline is not None
        yield replace(
            case,
            inputs=[*case.inputs, case.inputs[0]],
            output_bytes=4 * case.output_bytes,
            run=with_gradients(case.run, wanted),
            baseline=with_gradients(case.baseline, wanted),
            gradients=wanted,
            with_forward=True,
            tolerance=2 * TOLERANCES[TYPES[type_name]],
            flops=case.flops * 7 // 2,
        )


def mma_cases(type_name: str, backward: bool) -> Iterator[Case]:
    def on_mma(run: Function) -> Function:
        def configured(*inputs: Any) -> Any:
            with kgen.options(config="mma"):
                return run(*inputs)

        return configured

    cases = _cases(SHAPES, type_name, SDPBackend.FLASH_ATTENTION)
    return (replace(case, run=on_mma(case.run)) for case in cases)
