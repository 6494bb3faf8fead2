"""Checks and times kgen's operators on a GPU. README.md describes the suites and the method."""

import argparse
import io
import os
import pickle
import sys
import tempfile
from pathlib import Path

import timing
from cases import Arena
from measure import DEFAULT, Method, Result, compile_ahead, describe, measure
from report import Report
from selection import add_case_flags, list_of, select
from suites import SUITES

MOST_RESTARTS = 2


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES))
    add("--quick", action="store_true", help="every third case, and 3 rounds in place of 9")
    add("--out", type=Path, metavar="DIR", help="write SUITE.csv there")
    add_case_flags(parser, "forward")
    add(
        "--sweep",
        type=list_of(None),
        default=[],
        metavar="CONFIG,...",
        help="also time these configs",
    )
    add(
        "--peers",
        type=list_of(["eager", "compile", "jax"]),
        default=[],
        help="any of eager,compile,jax",
    )
    add("--resume", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def _restart(done: dict[str, list[Result]], restarts: int) -> None:
    """Goes on in a new process, since a context that has seen a fault runs nothing more."""
    if restarts == MOST_RESTARTS:
        raise SystemExit(f"giving up: kernels have faulted {restarts + 1} times")
    print("a kernel faulted; going on in a new process")
    with tempfile.NamedTemporaryFile(delete=False) as file:
        pickle.dump((done, restarts + 1), file)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume", file.name])


def main() -> int:
    arguments = _parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    method, card = (
        Method(3 if arguments.quick else 9, arguments.sweep, arguments.peers),
        timing.card(),
    )
    done: dict[str, list[Result]] = {}
    restarts, resumed = 0, None
    if arguments.resume:
        done, restarts = pickle.loads(arguments.resume.read_bytes())
        arguments.resume.unlink()
        resumed = list(done)[-1]

    for name in dict.fromkeys(arguments.suites):
        if name in done and name != resumed:
            continue
        cases, results = select(SUITES[name], arguments), done.setdefault(name, [])
        if not cases:
            print(f"\n{name}: no case fits these flags")
            continue
        report = Report(name, SUITES[name], method, card, max(len(case.name) for case in cases))
        report.print_heading()
        arena, cases = Arena(cases, timing.DEVICE), cases[len(results) :]
        for case, config in zip(cases, compile_ahead(cases, arena, method.sweep), strict=True):
            results.append(result := Result(case.name, case.group, config))
            try:
                measure(case, arena, method, result)
            except Exception as error:
                result.failures.setdefault(DEFAULT, describe(error))
            report.print_row(result)
            if arguments.out:
                report.save(results, arguments.out)
            if not timing.release_memory():
                _restart(done, restarts)
        report.print_summary(results)
        del arena
    return int(any(result.failures for results in done.values() for result in results))


if __name__ == "__main__":
    sys.exit(main())
