"""Routing and sampling."""

from collections.abc import Iterator
from typing import Any

import torch
from cases import Case, compiled

from .making import TOKENS, VOCABULARY, case, f32, ops_beside

EXPERTS, CHOSEN, SEQUENCES, MASS = 128, 8, 64, 0.9


def _routing(score: Any) -> Any:
    """`topk` may put equal scores in any order."""
    best, expert = (each[:, :CHOSEN] for each in score.sort(descending=True, stable=True))
    return best.softmax(-1), expert.int()


def _topk(score: Any) -> Any:
    best, expert = score.topk(CHOSEN)
    return best.softmax(-1), expert.int()


def _top_p(p: Any, noise: Any) -> Any:
    falling, order = p.sort(descending=True)
    nucleus = torch.where(falling.cumsum(-1) - falling < MASS, falling, 0)
    return (torch.empty_like(p).scatter_(1, order, nucleus) / noise).argmax(-1).int()


def _exponential(normal: Any) -> Any:
    return -torch.special.log_ndtr(normal)


def cases() -> Iterator[Case]:
    ops = ops_beside(__file__)
    yield case(
        "moe_topk",
        lambda score: ops.moe_topk(score, K=CHOSEN),
        _routing,
        [f32(TOKENS, EXPERTS)],
        [f32(TOKENS, CHOSEN)] * 2,
        compiled(_topk),
    )
    p = f32(SEQUENCES, VOCABULARY, derive=lambda normal: (3 * normal).softmax(-1))
    noise = f32(SEQUENCES, VOCABULARY, derive=_exponential)
    yield case("top_p", ops.top_p, _top_p, [p, noise], [f32(SEQUENCES)], _top_p)
