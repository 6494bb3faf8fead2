"""The ops of attention_variants.kg, each against FlexAttention."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cases import TYPES, Case, Function, Input, compiled, fixed
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .attention import by_head
from .loading import load

SHAPES = [(4, 32, 4096, 64), (4, 16, 4096, 128), (1, 16, 16384, 128)]
# The defaults of the ops' scalars.
WINDOW, CAP, PROMPT = 1024, 50, 1000


@dataclass(frozen=True)
class Variant:
    """FlexAttention's two functions. Without normalizing, `score` gives a weight's logarithm."""

    sees: Function = lambda b, h, i, j: j <= i
    score: Function = lambda z, b, h, i, j: z
    normalized: bool = True


def _variant(name: str, q: Any, start: Any = None) -> Variant:
    heads, offset = q.shape[1], math.log(q.shape[2])
    return {
        "window": Variant(sees=lambda b, h, i, j: (j <= i) & (i - j < WINDOW)),
        "softcap": Variant(score=lambda z, b, h, i, j: CAP * torch.tanh(z / CAP)),
        "alibi": Variant(score=lambda z, b, h, i, j: z + 2 ** (-8 * (h + 1) / heads) * (j - i)),
        "prefix": Variant(sees=lambda b, h, i, j: (j <= i) | (j < PROMPT)),
        "documents": Variant(sees=lambda b, h, i, j: (j >= start[b, i]) & (j <= i)),
        "sigmoid_attention": Variant(
            score=lambda z, b, h, i, j: functional.logsigmoid(z - offset), normalized=False
        ),
    }[name]


def _formula(name: str) -> Function:
    def formula(q: Any, k: Any, v: Any, *others: Any) -> Any:
        variant = _variant(name, q, *others)

        def weights(z: Any, *where: Any) -> Any:
            z = variant.score(z, *where).masked_fill(~variant.sees(*where), -torch.inf)
            return z.softmax(-1) if variant.normalized else z.exp()

        return by_head(weights, q, k, v)

    return formula


def _compile_flex(name: str, q: Any, *others: Any) -> Function:
    variant, (batch, _, length, _) = _variant(name, q, *others), q.shape
    mask = create_block_mask(
        variant.sees, batch if others else None, None, length, length, q.device
    )

    def attend(q: Any, k: Any, v: Any) -> Any:
        if variant.normalized:
            return flex_attention(q, k, v, variant.score, mask)
        mean, log_total = flex_attention(q, k, v, variant.score, mask, return_lse=True)
        return (mean * log_total.exp()[..., None]).to(q.dtype)

    return compiled(attend)


def _flex(name: str) -> Function:
    made: list[Function] = []

    def run(q: Any, k: Any, v: Any, *others: Any) -> Any:
        if not made:
            made.append(_compile_flex(name, q, *others))
        return made[0](q, k, v)

    return run


def _document_starts(batch: int, length: int) -> torch.Tensor:
    """Eight documents of random lengths in each row."""
    starts, draw = torch.zeros(batch, length, dtype=torch.int32), random.Random(0)
    for row in starts:
        for start in sorted(draw.sample(range(1, length), 7)):
            row[start:] = start
    return starts


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    for name, op in vars(load(Path(__file__).parent.parent / "attention_variants.kg")).items():
        for shape in SHAPES:
            q, (batch, _, length, _) = Input(shape, TYPES[type_name]), shape
            others = [fixed(_document_starts(batch, length))] if name == "documents" else []
            yield Case(
                name=f"{name} {'x'.join(map(str, shape))} {type_name}",
                group=name,
                inputs=[q, q, q, *others],
                output_bytes=q.bytes,
                run=op,
                formula=_formula(name),
                baseline=_flex(name),
            )
