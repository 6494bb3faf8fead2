"""What one build of kgen compiles for the benchmark cases, as plain data."""

import argparse
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cases import Case, Input
from plans import compiling
from selection import select
from suites import SUITES


@dataclass(frozen=True)
class Kernel:
    source: str
    binary: bytes
    registers: int
    spill_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Compiled:
    config: str = ""
    kernels: tuple[Kernel, ...] = ()
    error: str = ""


def _compile_cases(arguments: argparse.Namespace) -> dict[str, Compiled]:
    def compile_case(case: Case) -> Compiled:
        options = case.options | {"target": arguments.target, "config": arguments.config}
        try:
            plan = plan_of(case.run, tuple(map(Input.untouched, case.inputs)), options)
        except Exception as error:
            return Compiled(error=f"{type(error).__name__}: {' '.join(str(error).split())}")
        kernels = (
            Kernel(it.source, it.binary, it.registers, it.spill_bytes, it.shared_bytes)
            for it in plan.kernels
        )
        return Compiled(plan.config, tuple(kernels))

    cases = {
        f"{suite} {case.name}": case
        for suite in arguments.suites
        for case in select(SUITES[suite], arguments)
    }
    with compiling() as plan_of, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(cases, pool.map(compile_case, cases.values()), strict=True))


def serve() -> None:
    pickle.dump(_compile_cases(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


def take(package_folder: Path, arguments: argparse.Namespace) -> dict[str, Compiled]:
    """Compiles in a new process, which imports the kgen in `package_folder`."""
    paths = [str(package_folder), str(Path(__file__).parent)]
    script = f"import sys; sys.path[:0] = {paths!r}; import snapshot; snapshot.serve()"
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(arguments),
        stdout=subprocess.PIPE,
        env=os.environ | {"KGEN_CACHE_DIR": str(arguments.cache / "kernels")},
    )
    if done.returncode:
        raise RuntimeError(f"the kgen in {package_folder} ended with status {done.returncode}")
    compiled: dict[str, Compiled] = pickle.loads(done.stdout)
    return compiled
