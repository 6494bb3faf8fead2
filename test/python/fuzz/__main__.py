"""Runs seeds in child processes, so that a crash or a hang is reported like a mismatch."""

import argparse
import multiprocessing.connection
import os
import signal
import sys
import tempfile

import kgen

from .chains import ChainTrial
from .trials import Trial
from .wide.trials import WideTrial

# A process keeps its kernels loaded, so it is replaced now and then.
SEEDS_PER_PROCESS = 100


def work(seeds, current, shares, flags):
    """Stops at the first failure, since a GPU may be unusable after one."""
    with tempfile.TemporaryDirectory(dir=flags.scratch) as cache:
        os.environ |= {"KGEN_CACHE_DIR": cache, "KGEN_VERIFY": "1"}
        for current.value in seeds:
            signal.alarm(flags.seconds)
            kind = WideTrial if flags.wide else ChainTrial if flags.chains else Trial
            trial = kind(current.value, kgen._core.gpu() if flags.gpu else None)
            try:
                trial.run()
            except Exception as error:
                print(f"seed {current.value}: {type(error).__name__}: {error}\n{trial}\n")
                sys.exit(1)
            finally:
                if flags.wide:
                    shares[current.value - flags.first] = trial.share


def failures(flags, shares):
    context, running = multiprocessing.get_context("fork"), {}
    seeds = range(flags.first, flags.last + 1)
    share = max(min(SEEDS_PER_PROCESS, len(seeds) // flags.jobs), 1)
    waiting = [seeds[start : start + share] for start in range(0, len(seeds), share)]
    while waiting or running:
        while waiting and len(running) < flags.jobs:
            own = waiting.pop(0)
            current = context.Value("q", own[0], lock=False)
            child = context.Process(target=work, args=(own, current, shares, flags))
            child.start()
            running[child.sentinel] = child, own, current
        for sentinel in multiprocessing.connection.wait(running):
            child, own, current = running.pop(sentinel)
            child.join()
            if child.exitcode < 0:
                print(f"seed {current.value}: {signal.Signals(-child.exitcode).name}\n", flush=True)
            if child.exitcode:
                yield current.value
                waiting += filter(None, [range(current.value + 1, own.stop)])


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--wide", action="store_true", help="floats of every scale, and gradients")
    kinds.add_argument("--chains", action="store_true", help="relatives of attention")
    parser.add_argument("--gpu", action="store_true", help="run on the first GPU")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=int, default=120, help="the limit for one seed")
    flags = parser.parse_args()
    # For each seed, the share of its results that could be judged.
    shares = multiprocessing.RawArray("d", flags.last - flags.first + 1)
    with tempfile.TemporaryDirectory() as flags.scratch:
        failed = sorted(failures(flags, shares))
    if flags.wide:
        mean, idle = sum(shares) / len(shares), list(shares).count(0)
        print(f"{mean:.0%} of a seed's elements were judged on average, and none in {idle} seeds")
    print(f"{len(failed)} of {flags.last - flags.first + 1} seeds failed", *failed)
    return int(bool(failed))


sys.exit(main())
