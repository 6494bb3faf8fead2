"""Prints the cost model's regret on timed schedules, and fits its constants. Needs no GPU."""

import argparse
import csv
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cases import TYPES
from plans import workload_of
from selection import list_of, select
from suites import SUITES

from kgen._core import CostConstants

# The search's steps, each a factor on one constant, with the softness of the pick at that step.
STEPS = [(2.0, 0.04), (1.4, 0.02), (1.15, 0.01), (1.05, 0.005)]
# A constant must gain this much regret to move by a factor of e, and four times as much for e**2.
PENALTY = 0.002


class Row(NamedTuple):
    card: str
    suite: str
    case: str
    config: str
    microseconds: float


COLUMNS = Row._fields


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        lines = csv.reader(file)
        if tuple(next(lines, COLUMNS)) != COLUMNS:
            raise ValueError(f"{path}: the columns must be {', '.join(COLUMNS)}")
        rows = []
        for line in filter(None, lines):
            try:
                card, suite, case, config, microseconds = line
                if not 0 < float(microseconds) < math.inf:
                    raise ValueError("the time must be positive")
            except ValueError as error:
                raise ValueError(f"{path}:{lines.line_num}: {error}") from None
            rows.append(Row(card, suite, case, config, float(microseconds)))
    return rows


@dataclass(frozen=True)
class Choice:
    """The measured schedules of one kind, for one case on one card."""

    group: str
    price: Callable[[CostConstants], list[float]]
    # The logarithm of each one's time over the best.
    losses: list[float]

    def loss(self, constants: CostConstants, softness: float = 0) -> float:
        """That of the model's pick. A soft pick also weighs the schedules whose costs are within
        about that fraction of the least, which gives the search a slope to follow."""
        costs = self.price(constants)
        if not all(0 <= cost < math.inf for cost in costs):
            return math.inf
        least = min(costs)
        if not softness or not least:
            return self.losses[costs.index(least)]
        weights = [(least / cost) ** (1 / softness) for cost in costs]
        mean = sum(w * it for w, it in zip(weights, self.losses, strict=True)) / sum(weights)
        # Keeps the slope where the fastest schedule is too far behind to have any weight.
        return mean * (1 + math.log(costs[self.losses.index(0)] / least))


def choices_of(rows: Iterable[Row], target: str) -> list[Choice]:
    # Rules choose the kind, and the model only among the schedules of one kind.
    timed: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        first = row.config.partition("+")[0]
        kind = re.sub(r"\d", "", first.rpartition("_")[2])
        timed[row.card, row.suite, row.case, kind][first].append(row.microseconds)
    every = argparse.Namespace(types=TYPES, direction="both", match=[""], quick=False)
    suites = SUITES.keys() & {suite for _, suite, *_ in timed}
    cases = {(suite, it.name): it for suite in suites for it in select(SUITES[suite], every)}

    choices, constants = [], CostConstants(target)
    for (_, suite, name, kind), configs in timed.items():
        if (suite, name) not in cases:
            raise ValueError(f"there is no case '{name}' in a suite '{suite}'")
        workload, times = workload_of(cases[suite, name], target), {}
        for config, cost in zip(configs, workload.pricer(list(configs))(constants), strict=True):
            if cost < math.inf:
                times[config] = statistics.median(configs[config])
            else:
                print(f"{suite} {name}: left out {config}, which this build refuses")
        if len(times) > 1:
            losses = [math.log(each / min(times.values())) for each in times.values()]
            choices.append(Choice(f"{suite} {kind}", workload.pricer(list(times)), losses))
    if not choices:
        raise ValueError("no case has two timed schedules of one kind")
    return choices


def fit(choices: list[Choice], target: str, names: list[str], seconds: float) -> CostConstants:
    """Coordinate descent from the table's values. Gives the best point that it passes."""
    table, constants, deadline = CostConstants(target), CostConstants(target), time.monotonic()
    deadline += seconds
    names = [name for name in names if getattr(table, name)]

    def objective(softness: float) -> float:
        moves = (math.log(getattr(constants, it) / getattr(table, it)) ** 2 for it in names)
        losses = (each.loss(constants, softness) for each in choices)
        return statistics.fmean(losses) + PENALTY * sum(moves)

    def values() -> dict[str, float]:
        return {name: getattr(constants, name) for name in names}

    best = objective(0), values()
    for step, softness in STEPS:
        current, before = objective(softness), math.inf
        while current < before and time.monotonic() < deadline:
            before = current
            for name in names:
                old = getattr(constants, name)
                for factor in (step, 1 / step):
                    new = float(f"{old * factor:.3g}")
                    setattr(constants, name, min(new, 1) if name.endswith("Share") else new)
                    if (trial := objective(softness)) < current - 1e-5:
                        current = trial
                        if (hard := objective(0)) < best[0]:
                            best = hard, values()
                        break
                    setattr(constants, name, old)
    for name, value in best[1].items():
        setattr(constants, name, value)
    return constants


def print_regret(choices: list[Choice], columns: dict[str, CostConstants]) -> None:
    groups = {
        it: [each for each in choices if each.group == it] for it in (c.group for c in choices)
    }
    print(f"{'regret':28} cases" + "".join(f" {name:>7}   worst" for name in columns))
    for group, members in [*sorted(groups.items()), ("all", choices)]:
        line = f"{group:28} {len(members):5}"
        for constants in columns.values():
            losses = [each.loss(constants) for each in members]
            line += f" {math.exp(statistics.fmean(losses)):7.3f} {math.exp(max(losses)):7.3f}"
        print(line, flush=True)


def main(flags: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="CSV", help="from time_schedules.py")
    add("--fit", type=list_of(None), default=[], metavar="PREFIX,...", help="constants to fit")
    add("--target", default="sm_90", help="the cards' chip; the default is sm_90")
    add("--seconds", type=float, default=120, help="for the fit; the default is 120")
    arguments = parser.parse_args(flags)
    for prefix in arguments.fit:
        if not any(name.startswith(prefix) for name in CostConstants.names):
            parser.error(f"no constant's name starts with '{prefix}'")
    names = [name for name in CostConstants.names if name.startswith(tuple(arguments.fit))]
    try:
        rows = [row for path in arguments.files for row in read_rows(path)]
        choices = choices_of(rows, arguments.target)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    columns = {"table": CostConstants(arguments.target)}
    if names:
        columns["fitted"] = fit(choices, arguments.target, names, arguments.seconds)
    print_regret(choices, columns)
    for name in names:
        old, new = (getattr(constants, name) for constants in columns.values())
        print(f"{name:28} {old:g}" + f" -> {new:g}" * (new != old))


if __name__ == "__main__":
    main()
