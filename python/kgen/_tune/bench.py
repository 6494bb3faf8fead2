"""Runs, checks and times the candidates for one case on one device."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._accuracy import relative_error, tolerance
from .buffers import Buffer
from .case import Case, Destination

_MOST_SETS, _MOST_CALLS = 512, 400
# A graph lasts about this long, so that starting it counts for little.
_GRAPH_SECONDS = 1e-3
# A candidate this much slower than the best is timed no further.
_HOPELESS = 1.25
_SAMPLED_LINES = 256


class WrongResult(Exception):
    pass


class Bench:
    """`plain` says whether the plain schedule may supply the trusted result."""

    def __init__(self, case: Case, device: _core.Device, emulated: bool, plain: bool) -> None:
        self._case, self._device, self._emulated = case, device, emulated
        self._destination = Destination(*_core.destination(device))
        self._workload, self._op = case.workload(self._destination), case.op()
        self._buffers = {slot: Buffer(it) for slot, it in enumerate(case.tensors) if it}
        parameters = self._op._parameters
        self._names = [name for name, *_ in parameters] + self._op._results
        self._written = [
            slot for slot in self._buffers if slot >= len(parameters) or parameters[slot][2]
        ]
        sets = self._count_sets()
        for buffer in self._buffers.values():
            buffer.allocate(device, sets)
        self._sets = [
            [self._buffers[s].address(turn) if it else 0 for s, it in enumerate(case.tensors)]
            for turn in range(sets)
        ]

        self._expected: dict[int, Any] = {}
        self._fill(case.fill, plain)
        # NaN agrees with NaN, so an op that takes roots or logarithms gets other inputs.
        if any(np.isnan(it.astype(np.float32)).any() for it in self._expected.values()):
            self._fill("positive", plain)
        first = self._trial("")
        # The plain schedule sums in one long chain, so when the two disagree it may be at fault.
        # Not in a GEMM, whose chains are short, and which would take the interpreter hours.
        if plain and not case.is_gemm and self._mismatch(self._outputs(first)):
            self._expected = self._reference()
        self._calls = self._sets
        timer = self._timer(first)
        self.estimate = min(timer(), timer())
        if not emulated:
            wanted = min(max(_GRAPH_SECONDS / max(self.estimate, 1e-9), 2), _MOST_CALLS)
            self._calls = self._sets * math.ceil(wanted / sets)

    def _count_sets(self) -> int:
        each = max(sum(it.bytes for it in self._buffers.values()), 1)
        if self._case.rotated_bytes is not None:
            return min(max(self._case.rotated_bytes // each, 1), _MOST_SETS)
        if self._emulated or each > 1 << 31:
            return 1
        return min(max(math.ceil(3 * self._device.cache_bytes / each), 2), _MOST_SETS)

    def _fill(self, fill: str, plain: bool) -> None:
        sizes = [n for it in self._buffers.values() for n in it.tensor.shape if n > 1]
        self._inputs: dict[int, Any] = {}
        for slot, buffer in self._buffers.items():
            if slot >= len(self._op._parameters):
                continue
            given = self._case.integers.get(slot)
            self._inputs[slot] = (
                buffer.made_up(fill, slot + 1, min([*sizes, 100]))
                if given is None
                else buffer.holding(given)
            )
            buffer.write(self._inputs[slot], len(self._sets))
        self._accepted: list[dict[int, Any]] = []
        if not plain:
            self._expected = self._reference()
            return
        simple = self._case.with_options(config="plain").workload(self._destination)
        images = self._outputs(_core.Trial(simple, "", self._device))
        self._expected = {slot: self._buffers[slot].view(it) for slot, it in images.items()}

    def _arrays(self) -> dict[str, Any]:
        return {self._names[s]: self._buffers[s].view(it) for s, it in self._inputs.items()}

    def _reference(self) -> dict[int, Any]:
        results, named = self._op._reference((), self._arrays() | self._case.keywords)
        named |= zip(self._op._results, results, strict=True)
        return {slot: named[self._names[slot]] for slot in self._written}

    def _trial(self, schedule: str) -> _core.Trial:
        return _core.Trial(self._workload, schedule, self._device)

    def _outputs(self, trial: _core.Trial) -> dict[int, Any]:
        """Starts from NaN, so that no candidate inherits what an earlier one wrote."""
        for slot in self._written:
            buffer = self._buffers[slot]
            buffer.write(self._inputs[slot] if slot in self._inputs else buffer.poison())
        trial.workspace.write(0, np.full(trial.workspace.size, 0xFF, np.uint8))
        trial.run(self._sets[0])
        return {slot: self._buffers[slot].read() for slot in self._written}

    def _bound(self, result: Any) -> float:
        inputs, options = self._arrays().values(), self._case.options
        if all(it.dtype.kind in "iub" for it in [result, *inputs]):
            return 0.0
        bounds = [tolerance(result, inputs), 1e-4]
        if options["tf32"]:
            bounds.append(2e-3)
        if any(it.dtype.name.startswith("float8") for it in inputs):
            bounds.append(2e-2 if options["fp8_fast_accumulate"] else 4e-3)
        # An integer that comes from floats may round either way.
        return max(*bounds, 2e-2 if result.dtype.kind in "iub" else 0.0)

    def _differs(self, slot: int, found: Any, expected: Any) -> str:
        error, bound = relative_error(found, expected), self._bound(found)
        if error <= bound:
            return ""
        name = self._names[slot]
        if math.isinf(error):
            return f"'{name}' has elements that are unwritten, or wrongly not finite"
        return f"'{name}' has a relative error of {error:.2g}; the bound is {bound:g}"

    def _mismatch(self, images: dict[int, Any]) -> str:
        # Many schedules give the very same bits, and comparing those is far quicker.
        for known in self._accepted:
            if all(np.array_equal(known[slot], it) for slot, it in images.items()):
                return ""
        for slot, image in images.items():
            if text := self._differs(slot, self._buffers[slot].view(image), self._expected[slot]):
                return text
        self._accepted = [images, *self._accepted[:1]]
        return ""

    def _check(self, trial: _core.Trial) -> None:
        if text := self._mismatch(self._outputs(trial)):
            raise WrongResult(text)

    def _timer(self, trial: _core.Trial) -> Callable[[], float]:
        """A function that times one round, and gives the seconds of a call."""
        calls = self._calls

        def on_the_host() -> float:
            start = time.perf_counter()
            for addresses in calls:
                trial.run(addresses)
            return (time.perf_counter() - start) / len(calls)

        if self._emulated:
            return on_the_host
        trial.capture(calls)
        return lambda: trial.replay() / len(calls)

    def measure(self, schedule: str, best: float) -> tuple[float, bool]:
        """The seconds of a call, and whether it was checked, as it is if it beats `best`."""
        trial = self._trial(schedule)
        trial.run(self._sets[0])
        timer = self._timer(trial)
        # The least, since busy compilers can delay a graph's start. Its first run also loads it.
        seconds = min(timer() for _ in range(2 if self.estimate > _GRAPH_SECONDS else 3))
        if seconds < _HOPELESS * best and not self._emulated:
            seconds = min(seconds, timer(), timer(), timer())
        if seconds < best:
            self._check(trial)
        return seconds, seconds < best

    def race(self, schedules: list[str], launches: int | None) -> list[float | str]:
        """Checks them, then times them in turns, which spreads the card's throttling evenly.

        Each gets its median, or what is wrong with it.
        """
        results: dict[str, float | str] = {}
        timers = {}
        for schedule in schedules:
            trial = self._trial(schedule)
            try:
                self._check(trial)
                timers[schedule] = self._timer(trial)
            except WrongResult as error:
                results[schedule] = str(error)
        rounds = math.ceil(launches / len(self._calls)) if launches else 11
        times: dict[str, list[float]] = {schedule: [] for schedule in timers}
        order = list(timers)
        for _ in range(1 + (1 if self._emulated else rounds)):
            order = order[1:] + order[:1]
            for schedule in order:
                times[schedule].append(timers[schedule]())
        results |= {schedule: statistics.median(each[1:]) for schedule, each in times.items()}
        return [results[schedule] for schedule in schedules]

    def compare(self, schedule: str) -> str:
        """How its result differs from one in float64, or nothing."""
        images = self._outputs(self._trial(schedule))
        found = {slot: self._buffers[slot].view(it) for slot, it in images.items()}
        if not self._case.is_gemm:
            expected = self._reference()
            return "".join(self._differs(slot, it, expected[slot]) for slot, it in found.items())
        # The interpreter would take hours over a large GEMM, so NumPy computes a sample of it.
        a, b, *bias = self._arrays().values()
        ((slot, c),) = found.items()
        rows, columns = (np.linspace(0, n - 1, min(n, _SAMPLED_LINES), dtype=int) for n in c.shape)
        sample = a[rows].astype(np.float64) @ b[:, columns].astype(np.float64)
        sample += bias[0][rows, None].astype(np.float64) if bias else 0
        if c.dtype.itemsize == 1:
            # Such a result saturates.
            values = np.arange(256, dtype=np.uint8).view(c.dtype).astype(np.float64)
            values = values[np.isfinite(values)]
            sample = sample.clip(values.min(), values.max())
        return self._mismatch(images) or self._differs(slot, c[np.ix_(rows, columns)], sample)
