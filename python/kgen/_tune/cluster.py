"""Spreads trials over a Dask cluster. Each of its workers keeps a farm of its own."""

from __future__ import annotations

import contextlib
import importlib
import time
import uuid
from collections.abc import Generator, Sequence
from typing import Any

from .. import _core
from .case import Case
from .farm import Farm, Trial, require_alike

# Enough for a worker's compilers to run side by side.
_CHUNK = 16
# On a Dask worker: its farms, by the tuner and the worker that they serve.
_farms: dict[str, Farm] = {}


def _open(name: str, place: int | str, compilers: int | None, timeout: float) -> Any:
    farm = _farms[name] = Farm([place], None, compilers, timeout)
    return farm.destination, farm.devices[0], _core.build_id()


def _evaluate(name: str, case: Case, schedules: Sequence[str], best: float) -> list[Trial]:
    return [it for it in _farms[name].evaluate(case, schedules, best) if it]


def _on_bench(name: str, case: Case, method: str, arguments: tuple[Any, ...]) -> Any:
    return _farms[name].on_bench(case, method, *arguments)


def _close(name: str) -> None:
    if farm := _farms.pop(name, None):
        farm.close()


class Cluster:
    """The workers of each host take the `places` in turn."""

    def __init__(
        self, address: str, places: Sequence[int | str], compilers: int | None, timeout: float
    ) -> None:
        try:
            self._dask = importlib.import_module("distributed")
        except ImportError:
            message = "--scheduler needs Dask; `pip install 'kgen-jit[dask]'` installs it"
            raise _core.ToolchainError(message) from None
        try:
            self._client = self._dask.Client(address, timeout=20, set_as_default=False)
        except OSError as error:
            raise _core.ToolchainError(f"cannot reach the scheduler {address}: {error}") from None
        self._names = {it: uuid.uuid4().hex for it in sorted(self._client.nthreads())}
        try:
            self._open_farms(address, places, compilers, timeout)
        except BaseException:
            self.close()
            raise

    def _open_farms(
        self, address: str, places: Sequence[int | str], compilers: int | None, timeout: float
    ) -> None:
        if not self._names:
            raise _core.ToolchainError(f"the scheduler {address} has no workers")
        hosts = [worker.rpartition(":")[0] for worker in self._names]
        jobs = [
            self._submit(
                it, _open, places[hosts[:i].count(hosts[i]) % len(places)], compilers, timeout
            )
            for i, it in enumerate(self._names)
        ]
        found = dict(zip(self._names, self._client.gather(jobs), strict=True))
        self.devices = [f"{device} on {worker}" for worker, (_, device, _) in found.items()]
        for worker, (_, _, build) in found.items():
            if build != _core.build_id():
                raise _core.ToolchainError(f"the worker {worker} has another build of kgen")
        destinations = [it for it, _, _ in found.values()]
        require_alike(destinations, self.devices)
        self.destination = destinations[0]

    def _submit(self, worker: str, function: Any, *arguments: Any) -> Any:
        name = self._names[worker]
        # A closure, since Dask would search the arguments for tasks of its own.
        return self._client.submit(lambda: function(name, *arguments), workers=[worker], pure=False)

    def _forget_lost_workers(self) -> None:
        alive = self._client.nthreads()
        self._names = {worker: name for worker, name in self._names.items() if worker in alive}
        if not self._names:
            raise _core.ToolchainError("every worker has left the cluster")

    def evaluate(
        self, case: Case, schedules: Sequence[str], best: float
    ) -> Generator[Trial | None, None, None]:
        waiting = list(schedules)
        size = min(_CHUNK, -(-len(waiting) // len(self._names)))
        running: dict[str, tuple[Any, list[str]]] = {}
        while waiting or running:
            self._forget_lost_workers()
            for worker in self._names:
                if waiting and worker not in running:
                    chunk, waiting = waiting[:size], waiting[size:]
                    running[worker] = self._submit(worker, _evaluate, case, chunk, best), chunk
            time.sleep(0.05)
            yield None
            for worker, (job, _) in list(running.items()):
                if worker not in self._names:
                    waiting += running.pop(worker)[1]
                elif job.done():
                    del running[worker]
                    for trial in job.result():
                        best = min(best, trial.seconds or best)
                        yield trial

    def on_bench(self, case: Case, method: str, *arguments: Any) -> Any:
        self._forget_lost_workers()
        return self._submit(next(iter(self._names)), _on_bench, case, method, arguments).result()

    def close(self) -> None:
        with contextlib.suppress(OSError, _core.ToolchainError):
            self._forget_lost_workers()
            for job in [self._submit(worker, _close) for worker in self._names]:
                job.result(timeout=60)
        self._client.close()
