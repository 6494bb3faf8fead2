"""Losses, an optimizer, dropout and an embedding's gradient."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from cases import Case, fixed
from torch.nn import functional

from .making import (
    HIDDEN,
    TOKENS,
    VOCABULARY,
    WIDTH,
    bf16,
    case,
    f32,
    indices,
    ops_beside,
    weight,
    widen,
)

LOSS_ROWS, TABLE_ROWS, LOOKUPS = 2048, 32000, 4096
# The defaults of the ops' scalars.
IGNORED, PENALTY, DROPPED = -100, 1e-4, 0.1
RATE, BETA1, BETA2, EPS, DECAY = 1e-2, 0.9, 0.95, 1e-8, 0.1


def _ce(logits: Any, target: Any) -> Any:
    logits = widen(logits)
    log_total, chosen = logits.logsumexp(1), logits.gather(1, target.clamp(min=0)[:, None])
    loss = log_total - chosen.squeeze(1) + PENALTY * log_total.square()
    return loss.masked_fill(target == IGNORED, 0), log_total


def _ce_gradient(logits: Any, target: Any, dloss: Any) -> Any:
    log_total = widen(logits).logsumexp(1, keepdim=True)
    pull = (widen(logits) - log_total).exp() * (1 + 2 * PENALTY * log_total)
    is_target = torch.arange(logits.shape[1], device=logits.device) == target[:, None]
    counted = dloss.masked_fill(target == IGNORED, 0)[:, None]
    return (torch.where(is_target, pull - 1, pull) * counted).to(logits.dtype)


def _loss_cases(ops: Any) -> Iterator[Case]:
    classes = torch.randint(VOCABULARY, (LOSS_ROWS,), generator=torch.Generator().manual_seed(0))
    classes[1::4] = IGNORED
    logits, target, loss = bf16(LOSS_ROWS, VOCABULARY), fixed(classes), f32(LOSS_ROWS)
    yield case("ce_fwd", ops.ce, _ce, [logits, target], [loss, loss])
    yield case(
        "ce_vjp",
        lambda *inputs: ops.ce.vjp(*inputs, None),
        _ce_gradient,
        [logits, target, loss],
        [logits],
    )
    yield case(
        "linear_ce",
        ops.linear_ce,
        lambda x, w, target: _ce(x @ w.T, target),
        [bf16(LOSS_ROWS, WIDTH), weight(VOCABULARY, WIDTH), target],
        [loss, loss],
        flops=2 * LOSS_ROWS * VOCABULARY * WIDTH,
    )


def _adamw(w: Any, grad: Any, first: Any, second: Any, step: Any) -> Any:
    first, second = grad.lerp(first, BETA1), grad.square().lerp(second, BETA2)
    change = first / (1 - BETA1**step) / ((second / (1 - BETA2**step)).sqrt() + EPS)
    return w - RATE * (DECAY * w + change), first, second


def _fused_adamw(w: Any, grad: Any, first: Any, second: Any, step: Any) -> None:
    torch._fused_adamw_(
        [w],
        [grad],
        [first],
        [second],
        [],
        [step],
        lr=RATE,
        beta1=BETA1,
        beta2=BETA2,
        weight_decay=DECAY,
        eps=EPS,
        amsgrad=False,
        maximize=False,
    )


def _adamw_case(ops: Any) -> Case:
    state, step = f32(WIDTH * HIDDEN), fixed(torch.tensor(3.0))
    positive, writable = (replace(state, derive=each) for each in (torch.abs, torch.clone))
    return case(
        "adamw",
        ops.adamw,
        _adamw,
        [state, state, state, positive, step],
        [state] * 3,
        _fused_adamw,
        baseline_inputs=[writable, state, writable, positive, step],
    )


def _dropout(x: Any, seed: Any) -> Any:
    bits = torch.arange(x.numel(), device=x.device).view(x.shape) ^ seed
    for _ in range(3):
        bits = (bits ^ (bits >> 16)) * 73244475 % 2**32
    return (x / (1 - DROPPED)).masked_fill((bits >> 8) < DROPPED * 2**24, 0)


def _embedding_cases(ops: Any) -> Iterator[Case]:
    def by_torch(dy: Any, ids: Any) -> Any:
        return torch.ops.aten.embedding_dense_backward(dy, ids, TABLE_ROWS, -1, False)

    table, dy, ids = bf16(TABLE_ROWS, WIDTH), bf16(LOOKUPS, WIDTH), indices(TABLE_ROWS, LOOKUPS)
    yield case(
        "embedding_bwd",
        lambda dy, ids: ops.embedding_bwd(dy, ids, V=TABLE_ROWS),
        by_torch,
        [dy, ids],
        [table],
        by_torch,
    )
    yield case(
        "embedding_vjp",
        ops.embedding.vjp,
        lambda table, ids: table[ids],
        [table, ids, dy],
        [table],
        lambda table, ids, dy: by_torch(dy, ids),
        gradients=(0,),
    )


def cases() -> Iterator[Case]:
    ops, x, seed = ops_beside(__file__), bf16(TOKENS, WIDTH), fixed(torch.tensor(20240229).int())
    yield from _loss_cases(ops)
    yield _adamw_case(ops)
    yield case(
        "dropout",
        ops.dropout,
        _dropout,
        [x, seed],
        [x],
        lambda x, _: functional.dropout(x, DROPPED),
    )
    yield from _embedding_cases(ops)
