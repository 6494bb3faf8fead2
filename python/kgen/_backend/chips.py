"""Asks kgen's compiler how it would run an op on a device, and has it compile."""

import functools
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from typing import Any, NamedTuple

import torch

from .. import _core
from .._op import Op, jit
from .._options import wanted_target
from .._spec import spec
from .._tune.progress import Bar
from .runs import Run
from .values import Kind, Value

_GEMM_KINDS = ("wgmma", "mma", "mfma", "wmma", "fma")
_LARGE_GEMM = (
    "op gemm(a: T[M, K], b: T[N, K]) -> (c: T[M, N]) { c[m, n] = sum(k: a[m, k] * b[n, k]) }"
)
# What may follow a chain: a kernel that merges the parts of split keys.
_MERGES: tuple[list[str], ...] = ([], ["map"], ["rows"], ["columns"])
_COPY = "op copy(x: f32[N]) -> (y: f32[N]) { y[n] = x[n] }"
_REFUSALS = (_core.CompileError, ValueError, TypeError)


def _target() -> str:
    """That of a `kgen.options` block, or else of the environment."""
    return wanted_target(jit(_COPY)._all_options().get("target"))


def has_kernels(device: Any) -> bool:
    """The emulator is far slower than torch, so it serves only where it is asked for."""
    return bool(device.type == "cuda" or (device.type == "cpu" and _target().startswith("emu:")))


def _chip_of(device: Any) -> _core.Device:
    if device.type == "cuda":
        return _core.gpu(device.index)
    return _core.emulator(_target().removeprefix("emu:"))


class Draft(NamedTuple):
    # The kind of each kernel's schedule.
    kinds: list[str]
    # The slots of a result and of a parameter that may be the same memory.
    in_place: list[tuple[int, int]]
    refusal: str | None = None


class Chips:
    """The devices of one graph, with the ops and the answers so far."""

    def __init__(self) -> None:
        self._tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self._ops: dict[tuple[str, Any], Op] = {}
        self._drafts: dict[tuple[Any, ...], Draft] = {}
        self._chip = functools.cache(_chip_of)
        self.has_kernels = functools.cache(has_kernels)
        self._best_kind = functools.cache(self._find_best_kind)

    def op(self, source: str, device: Any) -> Op:
        if (source, device) not in self._ops:
            on_gpu, target = device.type == "cuda", self._chip(device).target
            target = target if on_gpu else f"emu:{target.removeprefix('emu:')}"
            options = {"tf32": self._tf32 and on_gpu, "target": None if on_gpu else target}
            self._ops[source, device] = jit(source).with_options(**options)
        return self._ops[source, device]

    def _draft(self, source: str, device: Any, config: str, *call: Any) -> Draft:
        try:
            workload = self.op(source, device)._workload(*call)[0]
            workload.aim(_core.destination(self._chip(device)))
            chosen, in_place = workload.draft(config)
        except _REFUSALS as error:
            return Draft([], [], f"kgen refuses it: {str(error).splitlines()[0]}")
        kinds = [it.rpartition("_")[2].rstrip("0123456789") for it in chosen.split("+")]
        return Draft(kinds, in_place)

    def draft(self, run: Run, config: str = "") -> Draft:
        """The plan that a run would get. It compiles nothing, and takes milliseconds."""
        key = config, *run.signature()
        if key not in self._drafts:
            self._drafts[key] = self._draft(run.source, run.device, config, *run.example())
        return self._drafts[key]

    def _find_best_kind(self, device: Any, type: str) -> str:
        """That of a GEMM with nothing in its way."""
        return self._draft(_LARGE_GEMM, device, "", (spec((4096, 4096), type),) * 2, {}).kinds[0]

    def objection(self, run: Run, members: Sequence[Value]) -> str | None:
        """Why torch would be faster than the plan for a group."""
        kinds, _, refusal = self.draft(run)
        value = next((it for it in members if it.kind in (Kind.GEMM, Kind.ATTENTION)), None)
        if refusal or value is None:
            return refusal
        operand = next(it.value for it in value.reads() if it.from_memory)
        best = self._best_kind(run.device, operand and operand.type)

        def slower(kinds: list[str]) -> list[str]:
            return [it for it in kinds if it in (*_GEMM_KINDS, "plain") and it != best]

        if value.kind is Kind.ATTENTION and (
            kinds[0] not in _GEMM_KINDS or kinds[1:] not in _MERGES
        ):
            return "kgen would store its scores"
        if slower(kinds):
            # It is no objection that the cost model prefers another kind, if it had the choice.
            forced = self.draft(run, best).kinds
            if best not in forced or slower(forced) or len(forced) > len(kinds) + 1:
                return f"kgen's GEMM could not use {best}, but only {slower(kinds)[0]}"
        return None

    def compile(self, runs: Sequence[Run]) -> None:
        """Side by side. Runs that are alike are compiled once."""
        jobs: list[tuple[Any, ...]] = [
            (self.op(run.source, run.device), *run.example(), self._chip(run.device))
            for run in {run.signature(): run for run in runs}.values()
        ]
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            with Bar("kgen compiles") as bar:
                started = [
                    pool.submit(copy_context().run, op._prepare_on, *rest) for op, *rest in jobs
                ]
                for done, job in enumerate(as_completed(started), 1):
                    job.result()
                    bar.show(done, len(jobs), None)
        finally:
            pool.shutdown(cancel_futures=True)
        # Their warnings wait for the next compile. Advice on the text is of no use to the caller.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", _core.PerformanceWarning)
            jit(_COPY).with_options(target="emu:sm_90").compile(spec((0,), "f32"))
