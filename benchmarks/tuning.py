"""Measures the tuner, cold compiles beside Triton, and a first call on a warm cache.

    python benchmarks/tuning.py [search] [compile] [first_call] [--budget SECONDS]

Each part runs in a process of its own with an empty cache, so one's failure costs no other.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import kgen
from kgen._cli.tune import gemm
from kgen._cli.tune.gemm_files import Row
from kgen._tune.case import Case, Destination
from kgen._tune.farm import Farm
from kgen._tune.search import Search

SIZES = [(512, 512, 512), (1, 8192, 28672)]
# BM, BN, BK, warps, stages.
TILES = [(128, 256, 64, 8, 3), (128, 128, 64, 8, 4), (64, 128, 64, 4, 5), (64, 64, 128, 4, 4)]
ROPE = """op rope(x: T[B, S, H, (2, P)], cos: T[S, P], sin: T[S, P]) -> (y: T[B, S, H, (2, P)])
    dynamic(B, S) {
  y[b, s, h, 0, p] = x[b, s, h, 0, p] * cos[s, p] - x[b, s, h, 1, p] * sin[s, p]
  y[b, s, h, 1, p] = x[b, s, h, 1, p] * cos[s, p] + x[b, s, h, 0, p] * sin[s, p]
}"""
NO_VENDOR_CACHES = {"CUDA_CACHE_DISABLE": "1", "AMD_COMGR_CACHE": "0"}


def verdict(holds: bool) -> str:
    return "ok" if holds else "MISSED"


def milliseconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return (time.perf_counter() - start) * 1e3


def product(size: tuple[int, int, int]) -> Case:
    return gemm.case_of(Row(*size, "TN"), ["f16"] * 3, bias=False)


def kernel_files() -> dict[str, int]:
    """A kernel that is compiled again gets a new file."""
    files = Path(os.environ["KGEN_CACHE_DIR"]).glob("v1/*.kernel")
    return {it.name: it.stat().st_ino for it in files}


def search_one(size: tuple[int, int, int], budget: float, second_size: bool) -> None:
    case, start = product(size), time.perf_counter()
    with contextlib.closing(Farm([0])) as farm:
        opened = time.perf_counter() - start
        short = Search(farm, case)
        tuned = short.run()
        wall = time.perf_counter() - start
        print(f"{size} on {farm.devices[0]}: tuned in {wall:.1f} s: {verdict(wall <= 30)}")
        print(
            f"  {opened:.1f} s to start; {len(short.trials)} candidates, "
            f"{sum(it.compile_seconds for it in short.trials):.1f} core-seconds to compile, "
            f"{sum(it.run_seconds for it in short.trials):.1f} s to time\n  {tuned}"
        )

        if second_size:
            before, start = kernel_files(), time.perf_counter()
            other = Search(farm, product((2 * size[0], *size[1:])))
            other.run()
            after = kernel_files()
            again = sum(after.get(name) != number for name, number in before.items())
            print(
                f"  twice the rows: {time.perf_counter() - start:.1f} s, {len(other.trials)} "
                f"candidates, {len(after) - len(before)} new kernels, {again} compiled again: "
                + verdict(again == 0)
            )

        start = time.perf_counter()
        whole = Search(farm, case, exhaustive=True, budget=budget)
        best = whole.run()
        offered = len(case.workload(farm.destination).candidates(""))
        print(
            f"  exhaustive: {len(whole.trials)} trials ({offered} for the first kernel) in "
            f"{time.perf_counter() - start:.1f} s" + ("" if whole.finished else ", CUT SHORT")
        )
        timed = sorted(
            (it.seconds, it.config) for it in whole.trials if it.seconds and not it.error
        )
        configs = list(dict.fromkeys([tuned.config, best.config, *(it for _, it in timed[:5])]))
        times = farm.on_bench(case, "race", configs, None)
        for config, seconds in zip(configs, times, strict=True):
            print(
                f"    {seconds if isinstance(seconds, str) else f'{seconds * 1e6:.2f} us'} {config}"
            )
        ratio = times[0] / min(it for it in times if not isinstance(it, str))
        print(f"  tuned / exhaustive best, timed in turns: {ratio:.3f}: {verdict(ratio <= 1.03)}")
        rejected = [it for it in short.trials + whole.trials if it.error]
        print(f"  rejected: {len(rejected)}")
        for trial in rejected[:6]:
            print(f"    {trial.schedule}: {trial.error[:200]}")


def cold_compiles() -> None:
    """Medians, in processes that have compiled another kernel, so that no library is loading."""
    target = kgen._core.gpu().target

    def ours(op: Any, *specs: Any) -> tuple[float, float]:
        op = op.with_options(target=target)
        total = milliseconds(op.compile, *specs)
        workload = Case.of(op, specs, {})[0].workload(Destination(target))
        return total, milliseconds(workload.generate, "")

    def rope(pairs: int) -> tuple[float, float]:
        table = kgen.spec((1024, pairs), "f16")
        return ours(kgen.jit(ROPE), kgen.spec((4, 1024, 32, 2 * pairs), "f16"), table, table)

    def matmul(tile: tuple[int, ...]) -> tuple[float, float]:
        op = product(SIZES[0]).op().with_options(config="BM{}_BN{}_BK{}_nW{}_nS{}".format(*tile))
        return ours(op, kgen.spec((4096, 4096), "f16"), kgen.spec((4096, 4096), "f16", (1, 4096)))

    first = rope(8)[0]
    print(f"RoPE as a process's first compile, which loads the compiler: {first:.0f} ms")
    found = {"RoPE": [rope(pairs) for pairs in (16, 32, 64)]}
    found |= {f"GEMM {tile}": [matmul(tile)] for tile in TILES}
    medians = {}
    for name, runs in found.items():
        medians[name], passes = (statistics.median(column) for column in zip(*runs, strict=True))
        share = passes / medians[name]
        print(
            f"{name}: {medians[name]:.0f} ms, {share:.0%} in kgen's passes:", verdict(share < 0.25)
        )

    import triton_peers

    each = triton_peers.compile_rope(8)
    print(
        f"RoPE as the first: Triton {each:.0f} ms, {each / first:.1f}x kgen's:",
        verdict(each >= 4 * first),
    )
    theirs = {"RoPE": statistics.median(triton_peers.compile_rope(it) for it in (16, 32, 64))}
    theirs |= {f"GEMM {tile}": triton_peers.compile_gemm(*tile) for tile in TILES}
    for name, each in theirs.items():
        ratio = each / medians[name]
        wanted = 4 if name == "RoPE" else 1
        print(f"{name}: Triton {each:.0f} ms, {ratio:.1f}x kgen's:", verdict(ratio >= wanted))


def one_call(name: str) -> None:
    shapes: list[Any] = [(512, 512)] * 2
    if name == "RoPE":
        shapes = [(4, 256, 8, 128), (256, 64), (256, 64)]
    arrays = [kgen.to_device(np.ones(shape, np.float16)) for shape in shapes]
    op = kgen.jit(ROPE) if name == "RoPE" else kgen.ops.matmul
    taken = milliseconds(op, *arrays)
    if not kgen.cache.stats().compiles:
        print(f"{name}: first call on a warm disk cache {taken:.1f} ms: {verdict(taken < 10)}")


def run_part(seconds: float, folder: str, *words: str) -> bool:
    folders = {"KGEN_CACHE_DIR": f"{folder}/kgen", "TRITON_CACHE_DIR": f"{folder}/triton"}
    command = [sys.executable, "-u", __file__, *words]
    try:
        done = subprocess.run(command, env=os.environ | NO_VENDOR_CACHES | folders, timeout=seconds)
    except subprocess.TimeoutExpired:
        print(f"{' '.join(words)}: stopped after {seconds:.0f} s", flush=True)
        return False
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["first_call", "compile", "search"])
    parser.add_argument("--budget", type=float, default=18, help="for each exhaustive search")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside == "compile":
        cold_compiles()
    elif args.inside in ("0", "1"):
        search_one(SIZES[int(args.inside)], args.budget, second_size=args.inside == "0")
    elif args.inside:
        one_call(args.inside)
    else:
        steps: dict[str, list[tuple[Any, ...]]] = {
            "first_call": [(10, "RoPE", "RoPE"), (10, "GEMM", "GEMM")],
            "compile": [(30, "compile")],
            "search": [(args.budget + 25, "0"), (args.budget + 25, "1")],
        }
        passed = True
        for seconds, *names in (step for part in args.parts for step in steps[part]):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                for name in names:
                    passed &= run_part(
                        seconds, folder, f"--budget={args.budget}", f"--inside={name}"
                    )
        return int(not passed)
    return 0


if __name__ == "__main__":
    sys.exit(main())
