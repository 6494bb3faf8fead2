"""Times torch, which the plot shows beside kgen."""

import importlib
import statistics
from typing import Any

from .. import _core
from .._dtypes import FRAMEWORK_NAMES
from .case import Case


def time_torch(case: Case, gpu: int) -> float:
    """The seconds of the vendor's library for a GEMM, timed as a candidate is."""
    torch = importlib.import_module("torch")
    torch.cuda.set_device(gpu)

    def new_set() -> list[Any]:
        return [
            torch.empty_strided(
                it.shape, it.strides, dtype=getattr(torch, FRAMEWORK_NAMES[it.dtype]), device="cuda"
            ).normal_()
            for it in case.tensors
            if it
        ]

    sets = [new_set()]
    rotated = 3 * _core.gpu(gpu).cache_bytes if case.rotated_bytes is None else case.rotated_bytes
    sets += [new_set() for _ in range(min(rotated // sum(it.nbytes for it in sets[0]), 511))]
    calls = sets * -(-20 // len(sets))

    def run_all() -> None:
        for a, b, *bias, c in calls:
            torch.addmm(bias[0][:, None], a, b, out=c) if bias else torch.mm(a, b, out=c)

    run_all()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        run_all()
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) * 1e-3 / len(calls))
    return statistics.median(times[1:])
