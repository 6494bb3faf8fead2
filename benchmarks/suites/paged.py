"""Decoding from a paged cache, against torch's fastest attention on the same bytes, unpaged."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import timing
import torch
from cases import TYPES, Case, Function, Input, Tensors, fixed
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import kgen

HEADS, KV_HEADS, HEAD_SIZE, SLOTS = 32, 8, 128, 16
BATCHES, LENGTHS = [1, 4, 16, 64], [1024, 16384, 65536]
# Two sets of this many keys and values, and one in float64, take 26 GB.
MOST_KEYS = 1 << 20
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def _formula(q: Any, k_pages: Any, v_pages: Any, table: Any, lengths: Any) -> Any:
    """Every length fills its row of the table."""
    results = []
    for query, pages in zip(q.unflatten(1, (KV_HEADS, -1)), table, strict=True):
        k, v = (each[pages].flatten(0, 1).transpose(0, 1) for each in (k_pages, v_pages))
        results.append((query @ k.mT * HEAD_SIZE**-0.5).softmax(-1) @ v)
    return torch.stack(results).flatten(1, 2)


def _unpaged(backend: SDPBackend, packed: bool) -> Function:
    """`packed` passes a group's heads as the queries of one head."""

    def run(q: Any, k_pages: Any, v_pages: Any, *_: Any) -> Any:
        k, v = (each.view(len(q), KV_HEADS, -1, HEAD_SIZE) for each in (k_pages, v_pages))
        q = q.view(len(q), KV_HEADS if packed else HEADS, -1, HEAD_SIZE)
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, enable_gqa=not packed)

    return run


def _fastest(inputs: Tensors) -> Function:
    ways, graphs = {}, {}
    for backend, packed in itertools.product(BACKENDS, (False, True)):
        name = f"{backend} {packed}"
        ways[name] = _unpaged(backend, packed)
        # A back end that cannot serve a call warns of why, and then raises.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graphs[name] = timing.Graph(ways[name], [inputs], 10)
    if not graphs:
        raise RuntimeError("none of torch's fused back ends takes this case")
    times = timing.take_turns(graphs, 3)
    return ways[min(times, key=times.__getitem__)]


def _baseline() -> Function:
    chosen: list[Function] = []

    def run(*inputs: Any) -> Any:
        if not chosen:
            chosen.append(_fastest(inputs))
        return chosen[0](*inputs)

    return run


def case(batch: int, length: int, type_name: str) -> Case:
    dtype = TYPES[type_name]
    count = batch * length // SLOTS
    q = Input((batch, HEADS, HEAD_SIZE), dtype)
    pages = Input((count, SLOTS, KV_HEADS, HEAD_SIZE), dtype)
    table = torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(batch, -1)
    return Case(
        name=f"{batch}x{length} {type_name}",
        group=type_name,
        inputs=[q, pages, pages, fixed(table.int()), fixed(torch.full((batch,), length).int())],
        output_bytes=q.bytes,
        run=lambda *inputs: kgen.ops.paged_attention(*inputs),
        formula=_formula,
        baseline=_baseline(),
    )


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    for batch, length in itertools.product(BATCHES, LENGTHS):
        if batch * length <= MOST_KEYS:
            yield case(batch, length, type_name)
