"""Chooses which of the compiler's candidates to try, and which of them wins."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable, Iterator

from .. import _core
from . import store
from .case import Case
from .farm import AnyFarm, Trial
from .worker import Failure

# How many candidates a step takes; how many of the fastest it looks around; how many race at last.
_STEP, _MOST_STEPS, _LEADERS, _FINALISTS = 16, 4, 3, 8

Progress = Callable[[int, int, Trial | None], None]


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The winner's config, the seconds that a call takes with it, and those with no tuning."""

    config: str
    seconds: float
    untuned_seconds: float | None


@functools.lru_cache(maxsize=1 << 16)
def fields_of(part: str) -> dict[str, int]:
    """The words of one kernel's config. A kind counts as 1."""
    return {name: int(number or 1) for name, number in re.findall(r"([A-Za-z]+)(\d*)", part)}


def short_list(ranked: list[str]) -> list[str]:
    """The model's favourites, then its best with each value of a field that those lack."""
    chosen = ranked[:_STEP]
    seen = {word for part in chosen for word in part.split("_")}
    for part in ranked[_STEP:]:
        if len(chosen) < 2 * _STEP and not seen.issuperset(part.split("_")):
            chosen.append(part)
            seen.update(part.split("_"))
    return chosen


def _distance(a: str, b: str) -> float:
    left, right = fields_of(a), fields_of(b)
    pairs = [(left.get(name, 0), right.get(name, 0)) for name in left | right]
    return sum(0.5 + abs(math.log2((x or 0.5) / (y or 0.5))) for x, y in pairs if x != y)


def neighbours(untried: list[str], leaders: list[str]) -> list[str]:
    """Those most like the fastest so far, above all the first."""

    def remoteness(part: str) -> float:
        return min(_distance(part, it) + 0.25 * place for place, it in enumerate(leaders))

    return sorted(untried, key=remoteness)[:_STEP]


def _joined(prefix: list[str], parts: list[str]) -> list[str]:
    return ["+".join([*prefix, part]) for part in parts]


def listing(workload: _core.Workload, exhaustive: bool) -> Iterator[str]:
    """The candidates that are known before anything is timed."""
    parts = workload.draft("")[0].split("+")
    for kernel in range(len(parts)):
        ranked = workload.candidates("+".join(parts[:kernel]))
        chosen = ranked if exhaustive else short_list(ranked)
        yield from _joined(parts[:kernel], chosen[kernel > 0 :])


class Search:
    """Tunes the kernels of a plan one after another."""

    def __init__(
        self,
        farm: AnyFarm,
        case: Case,
        exhaustive: bool = False,
        budget: float | None = None,
        progress: Progress | None = None,
    ) -> None:
        if case.options["batch_invariant"]:
            raise ValueError("batch_invariant calls are not tuned: each size would sum its own way")
        self._farm, self._case, self._exhaustive, self._progress = farm, case, exhaustive, progress
        self._deadline = time.monotonic() + (math.inf if budget is None else budget)
        self._workload = case.workload(farm.destination)
        self._key = self._workload.key()
        self._untuned = self._workload.draft("")[0]
        if not self._untuned:
            raise ValueError("this call launches no kernel, so there is nothing to tune")
        self._earlier = store.read_result(self._key)
        self._journal = store.Journal(self._key, f"{case.fill} {case.rotated_bytes}")
        self.trials = list(self._journal.trials)
        self.resumed = len(self.trials)
        self.finished, self.race_seconds = False, 0.0
        self.result: Tuned | None = None

    def run(self) -> Tuned:
        """After Ctrl-C too, the best so far is stored, and is in `result`."""
        try:
            self._explore()
            if not self._out_of_time():
                start = time.monotonic()
                self._race()
                self.race_seconds = time.monotonic() - start
                self.finished = True
        finally:
            self._keep()
        if not self.result:
            reason = next((it.error for it in self.trials if it.error), "it has no candidates")
            raise _core.ToolchainError(f"no candidate ran correctly; the first: {reason}")
        with contextlib.suppress(_core.ToolchainError):
            self._workload.store_plan()
        return self.result

    def _ranking(self) -> list[Trial]:
        timed = [it for it in self.trials if it.seconds is not None and not it.error]
        return sorted(timed, key=lambda it: it.seconds or 0.0)

    def _best(self) -> Trial | None:
        return next((it for it in self._ranking() if it.checked), None)

    def _out_of_time(self) -> bool:
        """Never before there is a result."""
        return time.monotonic() > self._deadline and self._best() is not None

    def _untried(self, schedules: list[str]) -> list[str]:
        tried = {text for it in self.trials for text in (it.schedule, it.config)}
        return [it for it in dict.fromkeys(schedules) if it not in tried]

    def _try(self, schedules: list[str]) -> None:
        schedules, best = self._untried(schedules), self._best()
        if not schedules or self._out_of_time():
            return
        total = len(self.trials) + len(schedules)
        batch = self._farm.evaluate(self._case, schedules, (best and best.seconds) or math.inf)
        with contextlib.closing(batch):
            for trial in batch:
                if trial:
                    self.trials.append(trial)
                    self._journal.add(trial)
                if self._progress:
                    self._progress(len(self.trials), total, self._best())
                if self._out_of_time():
                    return

    def _explore(self) -> None:
        prefix: list[str] = []
        while ranked := self._workload.candidates("+".join(prefix)):
            first = _joined(prefix, short_list(ranked))
            if self._earlier and not prefix:
                config = self._earlier["config"]
                if config not in first and config != self._untuned:
                    first.insert(1, config)
            # The short list leads even so, which makes the most of a budget.
            self._try(first + (_joined(prefix, ranked) if self._exhaustive else []))
            fruitless = 0
            for _ in range(_MOST_STEPS):
                fruitless += not self._look_around(prefix, ranked)
                if fruitless == 2:
                    break
            best = self._best()
            if not best or self._out_of_time():
                return
            parts = best.config.split("+")
            if len(parts) <= len(prefix) + 1:
                return
            prefix = parts[: len(prefix) + 1]

    def _look_around(self, prefix: list[str], ranked: list[str]) -> bool:
        """Whether that found a faster one."""
        before, kernel = self._best(), len(prefix)
        plans = [it.config.split("+") for it in self._ranking()]
        leaders = [it[kernel] for it in plans if it[:kernel] == prefix and len(it) > kernel]
        untried = [it.rpartition("+")[2] for it in self._untried(_joined(prefix, ranked))]
        chosen = neighbours(untried, leaders[:_LEADERS]) if leaders else untried[:_STEP]
        self._try(_joined(prefix, chosen))
        return self._best() is not before

    def _race(self) -> None:
        ranking = self._ranking()
        near = [it for it in ranking if (it.seconds or 0.0) < 1.1 * (ranking[0].seconds or 0.0)]
        configs = [it.config for it in near[:_FINALISTS]]
        configs += [it.config for it in ranking if it.config == self._untuned or it is self._best()]
        configs = list(dict.fromkeys(configs))
        # If one of them brings the race down, the earlier times stand.
        with contextlib.suppress(Failure):
            answers = self._farm.on_bench(self._case, "race", configs, None) if configs else []
            times = {}
            for config, answer in zip(configs, answers, strict=True):
                if not isinstance(answer, str):
                    times[config] = answer
                    continue
                for trial in self.trials:
                    if trial.config == config:
                        trial.error = answer
            if times:
                winner = min(times, key=times.__getitem__)
                self.result = Tuned(winner, times[winner], times.get(self._untuned))

    def _keep(self) -> None:
        if not self.result and (best := self._best()):
            untuned = (it.seconds for it in self._ranking() if it.config == self._untuned)
            self.result = Tuned(best.config, best.seconds or 0.0, next(untuned, None))
        if self.finished:
            self._journal.remove()
        # A search that stopped before it tried the earlier winner does not displace it.
        if not self.result or (self._earlier and self._untried([self._earlier["config"]])):
            return
        store.write_result(
            self._key,
            op=self._case.base._name.removesuffix(".vjp"),
            call=self._workload.describe(),
            model=self._farm.destination.model,
            target=self._farm.destination.target,
            config=self.result.config,
            seconds=self.result.seconds,
        )
