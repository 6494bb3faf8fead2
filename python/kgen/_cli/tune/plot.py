"""Draws tuned times beside the cost model's own choice and the peer's."""

import importlib
from typing import Any

from ... import _core


def load_figure() -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure
    except ImportError:
        message = "--plot needs matplotlib; `pip install 'kgen-jit[plot]'` installs it"
        raise _core.ToolchainError(message) from None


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
