"""`kgen tune`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import math
import os
import sys
import time

from ... import _core
from ..._options import wanted_target
from ..._tune.case import Case, Destination
from ..._tune.cluster import Cluster
from ..._tune.farm import AnyFarm, Farm
from ..._tune.progress import Bar
from ..._tune.search import Search, Tuned, listing
from ..._tune.worker import Failure, Worker
from ..inputs import read_call
from . import gemm, plot
from .flags import IDLE
from .gemm_files import (
    Appender,
    Row,
    figure,
    parse_config_str,
    read_rows,
    result_line,
    speed,
    tflops_of,
)

_USAGE_STATUS, _INTERRUPTED_STATUS = 64, 130
_GEMM_FLAGS = "-m -n -k -col_a -col_b -dtype_a -dtype_b -dtype_c --gemm_size_file --config_str"


def main(args: argparse.Namespace) -> int:
    if args.ngpus and args.gpu_ids:
        print("kgen: give --ngpus or --gpu_ids, not both", file=sys.stderr)
        return _USAGE_STATUS
    try:
        return _Command(args).run()
    except KeyboardInterrupt:
        print("kgen: interrupted; the same command resumes", file=sys.stderr)
        return _INTERRUPTED_STATUS


@dataclasses.dataclass
class _Job:
    title: str
    case: Case
    row: Row | None = None

    def speed(self, seconds: float) -> str:
        return speed(self.row, seconds) if self.row else f"time(us): {figure(seconds * 1e6)}"


class _Command:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._noted, self._failed = args, set[str](), False
        self._benchmarks = args.benchmark or bool(args.config_str and not args.compare_wo_tuning)
        # Whether each size runs its own config, with no search.
        self._fixed = self._benchmarks or args.compare_wo_tuning
        self._bars: list[tuple[str, dict[str, float]]] = []
        self._output: Appender | None = None
        self._target = wanted_target(args.target)
        self._places: list[int | str] = args.gpu_ids or list(range(args.ngpus or 1))
        if self._target.startswith("emu:"):
            self._places = [self._target] * len(self._places)

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            print(f"kgen: note: {text}", file=sys.stderr)

    def _idle(self, flags: str, reason: str) -> None:
        for flag in flags.split():
            if getattr(self._args, flag.lstrip("-")):
                self._note(f"{flag} has no effect: {reason}")

    def _rows(self) -> list[Row]:
        args = self._args
        for name, reason in IDLE.items():
            self._idle(f"--{name}", reason)
        if self._fixed:
            self._idle("--exhaustive --budget", "nothing is searched")
        if not self._benchmarks:
            self._idle("--iters", "it is for --benchmark")
        if args.file:
            self._idle(f"{_GEMM_FLAGS} --bias_vector --o", "it is for a GEMM's sizes")
            return []
        self._idle("--op --size --type --input", "it is for a .kg file")
        layout = "TN"[args.col_a] + "TN"[args.col_b]
        if args.config_str:
            self._idle("-m -n -k --gemm_size_file", "--config_str gives the size")
            return [parse_config_str(args.config_str, layout, self._note)]
        if args.gemm_size_file:
            self._idle("-m -n -k -col_a -col_b", "the file gives the sizes and layouts")
            return read_rows(args.gemm_size_file, self._note)
        if not (args.m and args.n and args.k):
            raise ValueError("tune needs a .kg file, --gemm_size_file, or all of -m, -n and -k")
        return [Row(args.m, args.n, args.k, layout)]

    def _jobs(self, rows: list[Row], target: str) -> list[_Job]:
        args, jobs = self._args, []
        if args.file:
            op, inputs = read_call(args)
            case, _ = Case.of(op, (), inputs.specs() | inputs.keywords)
            title = " ".join(["OP:", op._name, *args.size])
            jobs.append(_Job(title, case.with_options(config=args.config)))
        for row in rows:
            names = [args.dtype_a, args.dtype_b, args.dtype_c]
            types = [gemm.element_type(it or "fp16", target, self._note) for it in names]
            config = row.config(target, self._note) if self._fixed else None
            if config:
                self._idle("--config", "a size's own config comes first")
            elif row.fields or row.own_config:
                self._note("the file's configs are only for --benchmark and --compare_wo_tuning")
            case = gemm.case_of(row, types, args.bias_vector)
            jobs.append(_Job(f"SIZE: {row}", case.with_options(config=config or args.config), row))
        rotated = None if args.rotating_tensor is None else args.rotating_tensor << 20
        for job in jobs:
            job.case = dataclasses.replace(job.case, fill=args.init_type, rotated_bytes=rotated)
        return jobs

    def _open(self) -> AnyFarm:
        args, target = self._args, self._target
        if args.scheduler:
            return Cluster(args.scheduler, self._places, args.num_threads, args.timeout)
        try:
            farm = Farm(self._places, None, args.num_threads, args.timeout)
            if farm.destination.serves(target):
                return farm
            farm.close()
            reason = f"the GPU is {farm.destination.target}"
        except _core.ToolchainError as error:
            if not target:
                raise _core.ToolchainError(f"{error}\n--target compiles with no GPU") from None
            if target.startswith("emu:") or args.ngpus or args.gpu_ids:
                raise
            reason = str(error).splitlines()[0]
        if args.compare or args.compare_wo_tuning:
            raise _core.ToolchainError(f"{reason}, so nothing can be compared; try emu:{target}")
        self._note(f"{reason}, so the kernels for {target} are compiled and not run")
        return Farm([], target, args.num_threads)

    def run(self) -> int:
        args, start = self._args, time.monotonic()
        rows = self._rows()
        if args.dry_run and self._target:
            return self._list(rows, Destination(self._target))
        if args.plot:
            plot.load_figure()
        with contextlib.closing(self._open()) as self._farm:
            destination = self._farm.destination
            if args.dry_run:
                return self._list(rows, destination)
            jobs = self._jobs(rows, destination.target)
            if not destination.model:
                self._idle("--o --plot", "nothing is timed")
            elif rows and (self._benchmarks or not self._fixed):
                self._output = self._open_output()
            for device in self._farm.devices:
                print(f"Using {device}", flush=True)
            with contextlib.closing(Worker()) as self._peer:
                for job in jobs:
                    self._do(job)
            self._peer.stop()
        if self._output and os.path.exists(self._output.path):
            print(f"Results are in {self._output.path}")
        if self._bars:
            unit = "TFLOPS" if rows else "microseconds"
            plot.draw(args.plot, destination.model, unit, self._bars)
            print(f"The plot is in {args.plot}")
        print(f"Total time: {_span(time.monotonic() - start)}")
        return int(self._failed)

    def _open_output(self) -> Appender:
        if self._benchmarks:
            return Appender(self._args.o or "benchmarking_results.csv", "trans,M,N,K,TFLOPS,us")
        now = time.strftime("%m-%d-%Y-%H:%M:%S")
        return Appender(self._args.o or f"tuning_results_kgen@{_core.version}_{now}.yaml")

    def _schedules(self, job: _Job, destination: Destination) -> list[str]:
        workload = job.case.workload(destination)
        if self._fixed:
            return [workload.draft("")[0]]
        return list(listing(workload, self._args.exhaustive))

    def _fail(self, job: _Job, error: object) -> None:
        print(f"kgen: {job.title}: {error}", file=sys.stderr)
        self._failed = True

    def _list(self, rows: list[Row], destination: Destination) -> int:
        for job in self._jobs(rows, destination.target):
            try:
                schedules = self._schedules(job, destination)
                print(f"{job.title} nConfigs: {len(schedules)}", *schedules, sep="\n  ")
            except ValueError as error:
                self._fail(job, error)
        return int(self._failed)

    def _do(self, job: _Job) -> None:
        """One size's failure does not stop the next."""
        try:
            if not self._farm.destination.model:
                self._compile(job)
            elif self._fixed:
                self._run_fixed(job)
            else:
                self._tune(job)
        except (ValueError, Failure, _core.ToolchainError) as error:
            self._fail(job, error)
        sys.stdout.flush()

    def _compile(self, job: _Job) -> None:
        schedules, trials = self._schedules(job, self._farm.destination), []
        deadline = time.monotonic() + (self._args.budget or math.inf)
        with Bar(job.title) as bar:
            for trial in self._farm.evaluate(job.case, schedules, math.inf):
                trials += [trial] if trial else []
                bar.show(len(trials), len(schedules), None)
                if time.monotonic() > deadline:
                    break
        print(f"{job.title} nConfigs: {len(trials)} compiled: {sum(it.compiles for it in trials)}")
        if failed := [it for it in trials if it.error]:
            self._fail(
                job, f"{len(failed)} did not compile; {failed[0].schedule}: {failed[0].error}"
            )
        elif trials:
            job.case.workload(self._farm.destination).store_plan()

    def _run_fixed(self, job: _Job) -> None:
        (config,) = self._schedules(job, self._farm.destination)
        if self._benchmarks:
            (seconds,) = self._farm.on_bench(job.case, "race", [config], self._args.iters or 1000)
            if isinstance(seconds, str):
                raise Failure(f"{config} is Incorrect: {seconds}")
            print(f"{job.title} {job.speed(seconds)} config: {config}")
            if self._output and (row := job.row):
                figures = [figure(tflops_of(row, seconds)), figure(seconds * 1e6)]
                self._output.add(",".join(map(str, [row.layout, row.m, row.n, row.k, *figures])))
            self._add_bars(job, {"kgen": seconds})
        if self._args.compare or self._args.compare_wo_tuning:
            self._compare(job, config)

    def _compare(self, job: _Job, config: str) -> None:
        difference = self._farm.on_bench(job.case, "compare", config)
        print(f"{job.title} {config} " + (f"Incorrect: {difference}" if difference else "Correct"))
        self._failed |= bool(difference)

    def _tune(self, job: _Job) -> None:
        args, start, bar = self._args, time.monotonic(), Bar(job.title)
        search = Search(self._farm, job.case, args.exhaustive, args.budget, bar.show)
        try:
            with bar:
                result = search.run()
        finally:
            if search.result:
                self._report(job, search, search.result, time.monotonic() - start)
        times = {"kgen, tuned": result.seconds, "kgen, untuned": result.untuned_seconds}
        self._add_bars(job, {name: it for name, it in times.items() if it})
        if args.compare:
            self._compare(job, result.config)

    def _report(self, job: _Job, search: Search, result: Tuned, elapsed: float) -> None:
        args, trials = self._args, search.trials[search.resumed :]
        if search.resumed:
            self._note(f"{job.title}: resumed after {search.resumed} trials")
        if not search.finished:
            self._note(f"{job.title}: the search stopped early, and a rerun goes on with it")
        for trial in trials:
            if trial.error:
                self._note(f"{trial.schedule} is rejected: {trial.error.splitlines()[0]}")
            elif args.verbose:
                print(f"  {trial.config} {job.speed(trial.seconds or 0.0)}")
        count = len(search.trials)
        print(f"{job.title} nConfigs: {count} {job.speed(result.seconds)}", end=" ")
        print(f"best_config: {result.config}")
        if self._output and job.row:
            self._output.add(result_line(job.row, result.config, result.seconds))

        # The stages overlap, so compiling is charged the time for which the devices waited.
        profile = min(sum(it.run_seconds for it in trials) / len(self._farm.devices), elapsed)
        post = min(search.race_seconds, elapsed - profile)
        print(
            f">>> Elapsed time: {_span(elapsed)} = {_span(elapsed - profile - post)} (compile) + "
            f"{_span(profile)} (profile) + {_span(post)} (post processing)"
        )
        if args.time_breakdown or args.verbose:
            work = sum(it.compile_seconds for it in trials)
            print(
                f"compiled {sum(it.compiles for it in trials)} kernels in {work:.2f} core-seconds"
            )

    def _add_bars(self, job: _Job, times: dict[str, float]) -> None:
        if not self._args.plot:
            return
        if not job.row:
            self._bars.append((job.title[4:], {name: it * 1e6 for name, it in times.items()}))
            return
        try:
            if self._args.scheduler or isinstance(self._places[0], str):
                raise Failure("it needs a local GPU")
            times["torch"] = self._peer.call(600, "peer", job.case, self._places[0])
        except Failure as error:
            self._note(f"torch is left out of the plot: {error}")
        figures = {name: tflops_of(job.row, it) for name, it in times.items()}
        if job.row.tflops:
            figures["the size file"] = job.row.tflops
        self._bars.append((str(job.row), figures))


def _span(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=max(seconds, 0.0))
