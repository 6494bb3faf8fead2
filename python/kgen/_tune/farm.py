"""Spreads compiles over this machine's cores, and trials over its GPUs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Protocol

from .. import _core
from .case import Case, Destination
from .worker import Failure, Worker

_START_SECONDS, _COMPILE_SECONDS, _SETUP_SECONDS = 120, 300, 3600
_MOST_COMPILERS = 32


@dataclasses.dataclass
class Trial:
    """What became of a candidate."""

    schedule: str
    # The schedule with the cost model's choices for the later kernels.
    config: str = ""
    seconds: float | None = None
    checked: bool = False
    error: str = ""
    compiles: int = 0
    # What its worker processes spent on it.
    compile_seconds: float = 0.0
    run_seconds: float = 0.0


class AnyFarm(Protocol):
    destination: Destination
    # A line for each device.
    devices: list[str]

    def evaluate(
        self, case: Case, schedules: Sequence[str], best: float
    ) -> Generator[Trial | None, None, None]:
        """Yields trials as they end, and None now and then. Closing it drops the rest."""

    def on_bench(self, case: Case, method: str, *arguments: Any) -> Any:
        """Calls a method of the first device's `Bench`."""

    def close(self) -> None: ...


class _Station:
    """One device, and the process that has it open."""

    def __init__(self, place: int | str, timeout: float) -> None:
        self.place, self.worker, self.lock = place, Worker(), threading.Lock()
        self._timeout, self._estimate = timeout, 0.0
        # The case for which the plain schedule has failed.
        self._without_plain: Case | None = None

    def open(self) -> tuple[Destination, str]:
        found: tuple[Destination, str] = self.worker.call(_START_SECONDS, "open", self.place)
        return found

    def prepare(self, case: Case) -> None:
        while self.worker.state != case:
            plain = self._without_plain != case
            self.open()
            try:
                self._estimate = self.worker.call(_SETUP_SECONDS, "prepare", case, plain)
                self.worker.state = case
            except Failure:
                self.worker.stop()
                if not plain:
                    raise
                self._without_plain = case

    def call(self, case: Case, method: str, *arguments: Any) -> Any:
        self.prepare(case)
        timeout = self._timeout + 200 * self._estimate if method == "measure" else _SETUP_SECONDS
        try:
            return self.worker.call(timeout, "bench", method, *arguments)
        except Failure:
            # After a fault the context is unusable, and a wrong kernel may have hit the inputs.
            self.worker.stop()
            raise


class Farm:
    """`places` are GPU indices or emulated targets. With none, it only compiles for `target`."""

    def __init__(
        self,
        places: Sequence[int | str],
        target: str | None = None,
        compilers: int | None = None,
        timeout: float = 10.0,
    ) -> None:
        count = min(compilers or _MOST_COMPILERS, len(os.sched_getaffinity(0)))
        self._stations = [_Station(place, timeout) for place in places]
        self._compilers = [Worker() for _ in range(count)]
        self._workers = [it.worker for it in self._stations] + self._compilers
        self._jobs: list[Future[Any]] = []
        # A dropped batch may still be winding down when the next begins.
        self._locks = {worker: threading.Lock() for worker in self._compilers}
        try:
            for worker in self._workers:
                worker.start()
            found = [job.result() for job in [self._start(it.open) for it in self._stations]]
            self.destination = found[0][0] if found else Destination(target or "")
            self.devices = [
                f"{it.model} ({it.target})" + (f", GPU {place} at {address}" if address else "")
                for place, (it, address) in zip(places, found, strict=True)
            ]
            require_alike([it for it, _ in found], self.devices)
        except BaseException as error:
            self.close()
            if isinstance(error, Failure):
                raise _core.ToolchainError(str(error)) from None
            raise

    def _start(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """On a daemon thread: an executor's threads would keep the process from exiting."""
        job: Future[Any] = Future()

        def run() -> None:
            try:
                job.set_result(work(*arguments))
            except BaseException as error:
                job.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self._jobs = [*(it for it in self._jobs if not it.done()), job]
        return job

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        wait(self._jobs)
        for worker in self._workers:
            worker.stop()

    def on_bench(self, case: Case, method: str, *arguments: Any) -> Any:
        with self._stations[0].lock:
            return self._stations[0].call(case, method, *arguments)

    def evaluate(
        self, case: Case, schedules: Sequence[str], best: float
    ) -> Generator[Trial | None, None, None]:
        batch = _Batch(case, self.destination, schedules, best, bool(self._stations))
        try:
            jobs = [self._start(batch.time, it) for it in self._stations]
            jobs += [self._start(batch.compile, *it) for it in self._locks.items()]
            remaining = len(schedules)
            while remaining or len(batch.ready) < len(self._stations):
                for job in jobs:
                    if job.done():
                        job.result()
                try:
                    trial = batch.finished.get(timeout=0.1)
                except queue.Empty:
                    trial = None
                remaining -= trial is not None
                yield trial
        finally:
            batch.dropped = True
            for _ in self._stations:
                batch.compiled.put(None)


class _Batch:
    """Candidates on their way from the compilers to the devices."""

    def __init__(
        self,
        case: Case,
        destination: Destination,
        schedules: Sequence[str],
        best: float,
        runs: bool,
    ) -> None:
        self._case, self._destination, self._best, self._runs = case, destination, best, runs
        self._waiting: queue.SimpleQueue[Trial] = queue.SimpleQueue()
        self.compiled: queue.SimpleQueue[Trial | None] = queue.SimpleQueue()
        self.finished: queue.SimpleQueue[Trial] = queue.SimpleQueue()
        self.dropped = False
        self.ready: list[_Station] = []
        for schedule in schedules:
            self._waiting.put(Trial(schedule))

    def compile(self, worker: Worker, lock: threading.Lock) -> None:
        with lock, contextlib.suppress(queue.Empty):
            while not self.dropped:
                trial, start = self._waiting.get_nowait(), time.perf_counter()
                try:
                    if worker.state != self._case:
                        worker.call(_START_SECONDS, "aim", self._case, self._destination)
                        worker.state = self._case
                    trial.config, trial.compiles = worker.call(
                        _COMPILE_SECONDS, "compile", trial.schedule
                    )
                except Failure as error:
                    trial.error = str(error)
                trial.compile_seconds = time.perf_counter() - start
                (self.compiled if self._runs and not trial.error else self.finished).put(trial)

    def time(self, station: _Station) -> None:
        with station.lock:
            # While the first candidates compile. A failure here is no candidate's, and ends all.
            station.prepare(self._case)
            self.ready.append(station)
            while (trial := self.compiled.get()) and not self.dropped:
                station.prepare(self._case)
                start = time.perf_counter()
                try:
                    trial.seconds, trial.checked = station.call(
                        self._case, "measure", trial.config, self._best
                    )
                    self._best = min(self._best, trial.seconds or math.inf)
                except Failure as error:
                    trial.error = str(error)
                trial.run_seconds = time.perf_counter() - start
                self.finished.put(trial)


def require_alike(destinations: list[Destination], names: list[str]) -> None:
    for destination, name in zip(destinations, names, strict=True):
        if destination[:3] != destinations[0][:3]:
            raise ValueError(f"times on {names[0]} and on {name} cannot be compared")
