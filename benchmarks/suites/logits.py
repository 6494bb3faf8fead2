"""GEMMs whose rows are reduced at once: to their max, or to a cross entropy."""

from collections.abc import Iterator
from typing import Any

import torch
from cases import TYPES, Case, Input, fixed, with_gradients
from measure import TOLERANCES
from torch.nn import functional

import kgen

from .fused import weights

ROW_MAX = """op row_max(x: T[M, K], w: T[N, K]) -> (y: T[M]) dynamic(M) {
  y[m] = max(n: sum(k: x[m, k] * w[n, k]))
}"""
# M, N and K.
ROW_MAX_SHAPES = [(4096, 4096, 4096), (8192, 3072, 1024), (8192, 8192, 512), (2048, 32000, 4096)]
TOKENS, WIDTH, CLASSES = 8192, 4096, 128256


def row_max_cases(type_name: str, backward: bool) -> Iterator[Case]:
    op, dtype = kgen.jit(ROW_MAX), TYPES[type_name]
    for m, n, k in ROW_MAX_SHAPES:
        yield Case(
            name=f"{m}x{n}x{k} {type_name}",
            group=type_name,
            inputs=[Input((m, k), dtype), weights(n, k, dtype)],
            output_bytes=m * dtype.itemsize,
            run=op,
            formula=lambda x, w: (x @ w.T).amax(1),
            baseline=lambda x, w: kgen.ops.linear(x, w),
            baseline_is_kgen=True,
            flops=2 * m * n * k,
        )


def _loss(x: Any, weight: Any, target: Any) -> Any:
    logits = functional.linear(x, weight)
    return functional.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target)


def loss_cases(type_name: str, backward: bool) -> Iterator[Case]:
    dtype, wanted = TYPES[type_name], (0, 1)
    x, weight = Input((TOKENS, WIDTH), dtype), weights(CLASSES, WIDTH, dtype)
    target = torch.randint(CLASSES, (TOKENS,), generator=torch.Generator().manual_seed(0))
    # The loss is scaled, as in training in f16, or the logits' gradient would underflow.
    seed = torch.tensor(float(TOKENS))
    yield Case(
        name=f"{TOKENS}x{CLASSES}x{WIDTH} {type_name}",
        group=type_name,
        inputs=[x, weight, fixed(target), fixed(seed)],
        output_bytes=x.bytes + weight.bytes,
        run=with_gradients(lambda *inputs: kgen.ops.linear_cross_entropy(*inputs), wanted),
        formula=_loss,
        baseline=with_gradients(torch.compile(_loss, dynamic=False), wanted),
        gradients=wanted,
        with_forward=True,
        tolerance=2 * TOLERANCES[dtype],
        flops=6 * TOKENS * CLASSES * WIDTH,
    )
