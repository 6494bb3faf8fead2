"""Draws tuned times beside the cost model's own choice and the peer's."""

import importlib
import statistics
from typing import Any

from .. import _core
from .._dtypes import FRAMEWORK_NAMES
from .case import Case


def load_figure() -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure
    except ImportError:
        message = "--plot needs matplotlib; `pip install 'kgen-jit[plot]'` installs it"
        raise _core.ToolchainError(message) from None


def time_torch(case: Case, gpu: int) -> float:
    """The seconds of the vendor's library for a product, timed as a candidate is."""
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
    rotated = 3 * _core.gpu(gpu).l2_bytes if case.rotated_bytes is None else case.rotated_bytes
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


def draw(path: str, title: str, unit: str, rows: list[tuple[str, dict[str, float]]]) -> None:
    """`rows` pairs each size's name with a figure for each contender."""
    names = list(dict.fromkeys(name for _, figures in rows for name in figures))
    figure = load_figure()(figsize=(9, 1.8 + 0.22 * len(rows) * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    for turn, name in enumerate(names):
        bars = {i + turn * height: it[name] for i, (_, it) in enumerate(rows) if name in it}
        drawn = axes.barh(list(bars), list(bars.values()), height, label=name)
        axes.bar_label(drawn, fmt="%.4g", padding=2)
    axes.set_yticks([i + 0.4 - height / 2 for i in range(len(rows))], [name for name, _ in rows])
    axes.invert_yaxis()
    axes.set(title=title, xlabel=unit)
    axes.margins(x=0.1)
    axes.legend()
    figure.savefig(path)
