"""Times the cost model's best candidate schedules on a GPU, as data for fit_costs.py."""

import argparse
import contextlib
import csv
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.pool import Pool
from pathlib import Path

import timing
from cases import Arena, Case
from fit_costs import COLUMNS, read_rows
from measure import as_tuple, describe, distance, sets_of
from plans import workload_of
from selection import add_case_flags, list_of, select
from suites import SUITES

import kgen

ROUNDS = 3
# Two schedules of one op differ by their rounding alone.
TOLERANCE = 3e-2
# Each with its suite. Cases cannot be pickled, so the workers inherit them and get an index.
_cases: list[tuple[str, Case]] = []


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, configs = parser.add_argument, list_of(None)
    add("suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES))
    add_case_flags(parser, "forward")
    add("--quick", action="store_true", help="every third case")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--config", type=configs, default=[None], help="rank only candidates with these fields")
    source("--sweep", type=configs, metavar="CONFIG,...", help="time these, and rank nothing")
    add("--best", type=int, default=8, metavar="N", help="the model's best N; the default is 8")
    add("--others", type=int, default=4, metavar="N", help="and N unlike those; the default is 4")
    add("--seconds", type=float, default=math.inf, help="start no case after this long")
    add("--target", default="sm_90", help="the card's chip; the default is sm_90")
    result = parser.add_mutually_exclusive_group(required=True).add_argument
    result("--out", type=Path, metavar="CSV", help="append the timings to this file")
    result("--compile-only", action="store_true", help="fill kgen's cache; needs no GPU")
    return parser.parse_args()


def short_list(ranked: list[str], best: int, others: int) -> list[str]:
    """The best, and then, of the next few dozen, those with the most field values not yet seen."""
    chosen, rest = ranked[:best], ranked[best : best + 16 * others]
    for _ in range(min(others, len(rest))):
        seen = {word for each in chosen for word in each.split("_")}
        chosen.append(max(rest, key=lambda each: len(set(each.split("_")) - seen)))
        rest.remove(chosen[-1])
    return chosen


def _candidates(index: int, arguments: argparse.Namespace) -> list[str]:
    """Whole configs, in which the model chooses for the kernels after the first."""
    suite, case = _cases[index]
    configs = []
    for config in arguments.sweep or arguments.config:
        try:
            workload = workload_of(case, arguments.target, config)
            firsts = [""]
            if not arguments.sweep:
                firsts = short_list(workload.candidates(""), arguments.best, arguments.others)
            configs += [workload.draft(first)[0] for first in firsts]
        except ValueError as error:
            print(f"{suite} {case.name}: {describe(error)}", flush=True)
    return list(dict.fromkeys(configs))


def _compile(index: int, target: str, config: str) -> str:
    """What went wrong, if anything did."""
    try:
        workload_of(_cases[index][1], target, config).compile("")
    except Exception as error:
        return describe(error)
    return ""


def _time(
    case: Case, arena: Arena, configs: list[str], failures: dict[str, str]
) -> dict[str, float]:
    sets = sets_of(case, arena)
    calls = len(sets) * math.ceil((20 if case.flops < 5e10 else 2) / len(sets))
    graphs = {}
    for config in configs:
        try:
            with kgen.options(**case.options, config=config):
                graphs[config] = timing.Graph(case.run, sets, calls)
        except Exception as error:
            failures[config] = describe(error)
    if not graphs:
        return {}
    times = timing.take_turns(graphs, ROUNDS)
    first = [each.double() for each in as_tuple(next(iter(graphs.values())).results[0])]
    for config, graph in graphs.items():
        if not all(it < TOLERANCE for it in map(distance, as_tuple(graph.results[0]), first)):
            failures[config] = "its result differs from the first candidate's"
            del times[config]
    return times


def _compiled(
    pool: Pool, arguments: argparse.Namespace, card: str, deadline: float
) -> Iterator[tuple[str, Case, dict[str, str]]]:
    """Each case, once it is compiled, with its configs and their errors. The pool runs ahead."""
    rows = read_rows(arguments.out) if arguments.out and arguments.out.exists() else []
    done = {(row.card, row.suite, row.case, row.config) for row in rows}
    lists = pool.starmap(_candidates, [(index, arguments) for index in range(len(_cases))], 1)
    jobs = [
        {
            config: pool.apply_async(_compile, (index, arguments.target, config))
            for config in lists[index]
            if (card, suite, case.name, config) not in done
        }
        for index, (suite, case) in enumerate(_cases)
    ]
    for index, ((suite, case), own) in enumerate(zip(_cases, jobs, strict=True)):
        for job in own.values():
            job.wait(min(max(deadline - time.monotonic(), 0), 1e6))
        if time.monotonic() >= deadline:
            print(f"out of time after {index} of {len(_cases)} cases")
            return
        if own:
            yield suite, case, {config: job.get() for config, job in own.items()}


def main() -> int:
    arguments, start, failed = _parse_arguments(), time.monotonic(), False
    names = dict.fromkeys(arguments.suites)
    suites = [[(it, case) for case in select(SUITES[it], arguments)] for it in names]
    _cases[:] = filter(None, itertools.chain(*itertools.zip_longest(*suites)))
    if not _cases:
        raise SystemExit("no case fits these flags")

    with contextlib.ExitStack() as stack:
        # The workers fork before CUDA starts, and leave a core to the process that times.
        workers = max(len(os.sched_getaffinity(0)) - (not arguments.compile_only), 1)
        pool = stack.enter_context(multiprocessing.get_context("fork").Pool(workers, os.nice, [5]))
        card = ""
        if arguments.out:
            card = timing.card().partition(", torch")[0]
            arena = Arena([case for _, case in _cases], timing.DEVICE)
            arguments.out.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(arguments.out.open("a", newline="", buffering=1))
            writer = csv.writer(file, lineterminator="\n")
            if file.tell() == 0:
                writer.writerow(COLUMNS)

        for suite, case, errors in _compiled(pool, arguments, card, start + arguments.seconds):
            configs = [config for config, error in errors.items() if not error]
            failures = {config: error for config, error in errors.items() if error}
            summary = " ".join(configs)
            if arguments.out:
                try:
                    times = _time(case, arena, configs, failures)
                except RuntimeError as error:
                    times, failures["timing"] = {}, describe(error)
                writer.writerows((card, suite, case.name, it, f"{times[it]:.2f}") for it in times)
                summary = " ".join(f"{each:.1f}" for each in times.values())
            print(f"{time.monotonic() - start:5.1f} s  {suite} {case.name}: {summary}", flush=True)
            for config, failure in failures.items():
                print(f"  {config}: {failure}")
            failed |= bool(failures)
            if arguments.out and not timing.release_memory():
                raise SystemExit("a kernel faulted")
    if missed := kgen._core.cache_stats().compiles:
        print(f"{missed} kernels were not compiled ahead; is --target this card's chip?")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
