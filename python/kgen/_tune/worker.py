"""A process that serves requests, so that a hang or a fault costs one request and no more."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from .. import _core
from .case import Case, Destination

if TYPE_CHECKING:
    from .bench import Bench

# The current folder comes off the path, where a file of the user's could hide a module.
_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import serve; serve()"


class Failure(RuntimeError):
    """A request raised an error, hung or killed its process."""


class Worker:
    """Serves one thread at a time, but any may close it. It starts again after being stopped."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        # What the process was last set up for.
        self.state: object = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._closed:
            raise Failure("the tuner has stopped")
        if not self._process:
            paths = os.pathsep.join(os.path.abspath(it) for it in sys.path)
            # Its own session keeps Ctrl-C from it.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": paths},
                start_new_session=True,
            )
        return self._process

    def call(self, timeout: float, method: str, *arguments: Any) -> Any:
        process = self.start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((timeout, method, arguments), process.stdin)
            process.stdin.flush()
            waiting = select.poll()
            waiting.register(process.stdout, select.POLLIN)
            answer = pickle.load(process.stdout) if waiting.poll(timeout * 1e3) else None
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.stop()
            raise Failure(f"its process ended with status {process.returncode}") from None
        if answer is None:
            self.stop()
            raise Failure(f"it did not finish in {timeout:.0f} s")
        succeeded, value = answer
        if not succeeded:
            raise Failure(value)
        return value

    def stop(self) -> None:
        process, self._process, self.state = self._process, None, None
        if not process:
            return
        process.kill()
        # A driver may hold on to a process whose kernel is stuck.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        for pipe in filter(None, [process.stdin, process.stdout]):
            with contextlib.suppress(OSError):
                pipe.close()

    def close(self) -> None:
        """Only kills. `stop` then waits, so that many can end side by side."""
        self._closed = True
        if process := self._process:
            process.kill()


class _Service:
    _bench: Bench | None = None

    def aim(self, case: Case, destination: Destination) -> None:
        # Compilers give way to the processes that time.
        os.nice(max(5 - os.nice(0), 0))
        self._workload = case.workload(destination)
        # A split sum reads all before it writes, but no caller can count on the model to split.
        config, pairs = self._workload.draft("")
        self._in_place, kind = set(pairs), config.partition("+")[0].rpartition("_")[2]
        for unsplit in (f"SK1_{kind}", f"SP1_{kind}"):
            with contextlib.suppress(ValueError):
                self._in_place &= set(self._workload.draft(unsplit)[1])

    def compile(self, schedule: str) -> tuple[str, int]:
        """The whole config, and how many kernels were not in the cache. It opens no GPU."""
        if self._in_place and not self._in_place <= set(self._workload.draft(schedule)[1]):
            raise ValueError("it cannot work in place, as the untuned plan can")
        before = _core.cache_stats().compiles
        return self._workload.compile(schedule).config, _core.cache_stats().compiles - before

    def open(self, place: int | str) -> tuple[Destination, str]:
        """`place` is a GPU's index, or an emulated target."""
        self._emulated = isinstance(place, str)
        self._device = _core.emulator(place) if isinstance(place, str) else _core.gpu(place)
        return Destination(*_core.destination(self._device)), _core.bus_address(self._device)

    def prepare(self, case: Case, plain: bool) -> float:
        from .bench import Bench

        self._bench = None  # Frees the last case's memory first.
        self._bench = Bench(case, self._device, self._emulated, plain)
        return self._bench.estimate

    def bench(self, method: str, *arguments: Any) -> Any:
        return getattr(self._bench, method)(*arguments)

    def peer(self, case: Case, place: int) -> float:
        from .peer import time_torch

        return time_torch(case, place)


def serve() -> None:
    # Whatever a library prints must not get among the answers.
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    service = _Service()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            timeout, method, arguments = pickle.load(requests)
            # Ends a stuck process even if the tuner has been killed.
            signal.alarm(int(timeout) + 5)
            try:
                answer = True, getattr(service, method)(*arguments)
            except Exception as error:
                answer = False, str(error) or type(error).__name__
            signal.alarm(0)
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)
