"""Draws the headline figures as an SVG, from the files of `run.py --out`. It needs no GPU."""

import argparse
import csv
import math
import statistics
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

# The title, the suite, how the names of its cases end, and the suite's baseline.
HEADLINES = [
    ("RoPE, between torch kernels", "rope_between", " f16", "stream"),
    ("GroupNorm+SiLU, between torch kernels", "group_norm_between", "+silu f16", "stream"),
    ("RMSNorm, LayerNorm, softmax", "rows", " f16", "stream"),
    ("GEMM", "gemm", " f16", "cuBLAS"),
    ("GEMM with bias and GELU", "gemm_gelu", " f16", "cuBLASLt"),
    ("SwiGLU", "swiglu", " f16", "cuBLAS's bare GEMM"),
]

# In pixels. The bars lie between LEFT and LEFT + SPAN.
WIDTH, LEFT, SPAN, TOP, ROW = 880, 285, 320, 66, 30


@dataclass(frozen=True)
class Bar:
    title: str
    baseline: str
    # Over the baseline's, for each case.
    speeds: list[float]
    cards: set[str]


def _read(folder: Path, title: str, suite: str, ending: str, baseline: str) -> Bar:
    path = folder / f"{suite}.csv"
    with open(path, newline="") as file:
        lines = csv.DictReader(file, restval="")
        if not {"case", "contender", "failure", "card"} <= set(lines.fieldnames or ()):
            raise ValueError(f"{path} was not written by run.py")
        own = [it for it in lines if it["contender"] == "kgen" and it["case"].endswith(ending)]
    if not own:
        raise ValueError(f"{path} has no forward f16 case for {title}")
    speeds = []
    for line in own:
        ratio = line.get("speed_ratio") or line.get("time_ratio")
        # A mean over only the cases that worked would flatter.
        if not ratio:
            raise ValueError(f"{path}: {line['case']} failed: {line['failure'] or 'no time'}")
        speeds.append(float(ratio) if "speed_ratio" in line else 1 / float(ratio))
    return Bar(title, baseline, speeds, {line["card"] for line in own})


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, color: str) -> str:
    return f'<path d="M{x1:.1f} {y1:.0f}L{x2:.1f} {y2:.0f}" stroke="{color}"/>'


def draw(folder: Path) -> str:
    bars = [_read(folder, *headline) for headline in HEADLINES]
    cards = sorted(set().union(*(bar.cards for bar in bars)))
    if len(cards) > 1:
        raise ValueError(f"the results come from several machines: {'; '.join(cards)}")
    halves = max(2, math.ceil(2 * max(max(bar.speeds) for bar in bars)))
    unit, bottom = 2 * SPAN / halves, TOP + ROW * len(bars)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(10, 24, f"Speed over the baseline's, in f16, on {cards[0]}", 'font-weight="bold"'),
        _text(10, 44, "Bars are geometric means. Lines run from the worst case to the best."),
    ]
    for half in range(halves + 1):
        x = LEFT + unit * half / 2
        parts.append(_line(x, TOP - 4, x, bottom, "#666" if half == 2 else "#ddd"))
        parts.append(_text(x, bottom + 18, f"{half / 2:g}", 'text-anchor="middle"'))
    for place, bar in enumerate(bars):
        y, mean = TOP + ROW * (place + 0.5), statistics.geometric_mean(bar.speeds)
        parts += [
            _text(LEFT - 8, y + 4, bar.title, 'text-anchor="end"'),
            f'<rect x="{LEFT}" y="{y - 9:.0f}" width="{unit * mean:.1f}" height="18" fill="#7ab"/>',
            _line(LEFT + unit * min(bar.speeds), y, LEFT + unit * max(bar.speeds), y, "#222"),
            _text(LEFT + SPAN + 10, y + 4, f"{mean:.2f}x {bar.baseline}, {len(bar.speeds)} cases"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="DIR", help="what run.py's --out named")
    parser.add_argument("chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args(argv)
    try:
        arguments.chart.write_text(draw(arguments.results))
    except (OSError, ValueError) as error:
        print(f"chart.py: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
