"""Prints results as a table, and saves them as CSV."""

import csv
import statistics
from pathlib import Path

from cases import Suite
from measure import BASELINE, DEFAULT, Method, Result


class Report:
    """The table of one suite, printed a row at a time so that a run cut short keeps its rows."""

    def __init__(self, name: str, suite: Suite, method: Method, card: str, width: int) -> None:
        self._name, self._suite, self._card, self._width = name, suite, card, max(width, 4)
        # A config is too long for a heading.
        self._columns = {config: f"#{i + 1}" for i, config in enumerate(method.sweep)}
        self._columns |= {peer: peer for peer in method.peers}
        self._method = method

    def _ratio(self, result: Result, contender: str) -> float | None:
        own, baseline = (result.microseconds.get(name, 0) for name in (contender, BASELINE))
        if own <= 0 or baseline <= 0 or contender in result.failures:
            return None
        return baseline / own if self._suite.as_speed else own / baseline

    def print_heading(self) -> None:
        measure = "speed" if self._suite.as_speed else "time"
        print(f"\n{self._name}: {measure} / {self._suite.baseline}, on {self._card}")
        others = "".join(f"{label:>8}" for label in self._columns.values())
        print(f"{'case':{self._width}} {'kgen us':>8} {'base us':>8} ratio   error{others} config")

    def print_row(self, result: Result) -> None:
        def cell(value: float | None, width: int, style: str = ".2f") -> str:
            return ("-" if value is None else format(value, style)).rjust(width)

        times = "".join(cell(result.microseconds.get(name), 9) for name in (DEFAULT, BASELINE))
        others = "".join(cell(self._ratio(result, name), 8) for name in self._columns)
        print(
            f"{result.case:{self._width}}{times}{cell(self._ratio(result, DEFAULT), 6)}"
            f"{cell(result.errors.get(DEFAULT), 8, '.1e')}{others} {result.config}"
        )
        for contender, cause in result.failures.items():
            print(f"  FAILED {contender}: {cause}")

    def _summarize(self, label: str, ratios: list[tuple[float | None, str]]) -> None:
        known = [(ratio, case) for ratio, case in ratios if ratio is not None]
        if not known:
            print(f"{label}: no result")
            return
        worst, case = min(known) if self._suite.as_speed else max(known)
        mean = statistics.geometric_mean(ratio for ratio, _ in known)
        count = f"{len(known)}/{len(ratios)} cases"
        print(f"{label}: geomean {mean:.3f}, worst {worst:.2f} ({case}), {count}")

    def print_summary(self, results: list[Result]) -> None:
        def column(contender: str, rows: list[Result]) -> list[tuple[float | None, str]]:
            return [(self._ratio(row, contender), row.case) for row in rows]

        groups = dict.fromkeys(result.group for result in results)
        for group in groups if len(groups) > 1 else ():
            self._summarize(group, column(DEFAULT, [row for row in results if row.group == group]))
        self._summarize(DEFAULT, column(DEFAULT, results))
        for name, label in self._columns.items():
            self._summarize(name if name == label else f"{label} {name}", column(name, results))
        if self._method.sweep:
            pick, best = max if self._suite.as_speed else min, []
            for row in results:
                ratios = [self._ratio(row, name) for name in [DEFAULT, *self._method.sweep]]
                best.append((pick(filter(None, ratios), default=None), row.case))
            self._summarize("best of the sweep", best)
        for peer in self._method.peers:
            both = [row for row in results if self._ratio(row, peer) and self._ratio(row, DEFAULT)]
            if both:
                gains = [row.microseconds[peer] / row.microseconds[DEFAULT] for row in both]
                memory = max(row.peak_bytes[DEFAULT] / max(row.peak_bytes[peer], 1) for row in both)
                print(
                    f"kgen over {peer}: {statistics.geometric_mean(gains):.2f}x as fast, at least "
                    f"{min(gains):.2f}x; at most {memory:.2f}x the peak memory"
                )

    def save(self, results: list[Result], folder: Path) -> None:
        """One line for each case and contender."""
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{self._name}.csv", "w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            ratio = "speed_ratio" if self._suite.as_speed else "time_ratio"
            writer.writerow(
                f"case contender us {ratio} error peak_bytes config failure card".split()
            )
            for row in results:
                for name in {**row.microseconds, **row.failures}:
                    numbers = (
                        row.microseconds.get(name),
                        self._ratio(row, name),
                        row.errors.get(name),
                    )
                    writer.writerow(
                        [
                            row.case,
                            self._suite.baseline if name == BASELINE else name,
                            *("" if each is None else f"{each:.5g}" for each in numbers),
                            row.peak_bytes.get(name, ""),
                            row.config if name == DEFAULT else "",
                            row.failures.get(name, ""),
                            self._card,
                        ]
                    )
