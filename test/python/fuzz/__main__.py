"""Runs each seed in a process of its own, so that a crash or a hang is reported like a mismatch."""

import argparse
import os
import signal
import sys
import tempfile

from .trials import Trial


def passes(seed, seconds):
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status < 0:
            print(f"seed {seed}: {signal.Signals(-status).name}\n{Trial(seed)}\n", flush=True)
        return status == 0
    signal.alarm(seconds)
    trial = Trial(seed)
    try:
        trial.run()
    except Exception as error:
        print(f"seed {seed}: {type(error).__name__}: {error}\n{trial}\n", flush=True)
        os._exit(1)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--seconds", type=int, default=120, help="the limit for one seed")
    flags = parser.parse_args()
    seeds = range(flags.first, flags.last + 1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KGEN_CACHE_DIR"] = cache
        failed = [seed for seed in seeds if not passes(seed, flags.seconds)]
    print(f"{len(failed)} of {len(seeds)} seeds failed", *failed)
    return int(bool(failed))


sys.exit(main())
