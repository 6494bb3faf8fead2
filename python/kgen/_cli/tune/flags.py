"""The flags of `kgen tune`, which include all of tune_gemm.py's."""

import argparse
import math

from ..inputs import add_call_flags

# These are taken, and reported as having no effect.
IDLE = {
    "jobs": "each GPU takes the next candidate when it is free",
    "keep": "kernels always stay in the cache",
    "no_warmup": "compiling always runs beside the timing",
    "icache_flush": "the instruction cache is not flushed",
    "hack_triton_compiler": "compiling never touches a GPU",
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, not '{text}'")
    return int(text)


def _count(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return min(float(text), 1e6)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not '{text}'")


def _indices(text: str) -> list[int]:
    return list(dict.fromkeys(_count(it.strip()) for it in text.split(",")))


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("any op").add_argument
    add("file", metavar="FILE.kg", nargs="?")
    add_call_flags(add)

    add = parser.add_argument_group("a GEMM, as for tune_gemm.py").add_argument
    for size in "mnk":
        add(f"-{size}", type=_count, default=0)
    for operand in "ab":
        add(f"-col_{operand}", action="store_true", help=f"{operand.upper()} is column-major")
    for operand in "abc":
        add(f"-dtype_{operand}", metavar="TYPE", help="default: fp16")
    add("--gemm_size_file", metavar="FILE.yaml")
    add("--config_str", metavar="M.._N.._K.._CONFIG", help="time this one config")
    add("--bias_vector", action="store_true", help="add a bias to each row")
    add("--o", metavar="FILE", help="the file to add results to")

    add = parser.add_argument_group("the search").add_argument
    add("--config", help="fields that every candidate must have")
    add("--exhaustive", action="store_true", help="try every candidate")
    add("--budget", type=_seconds, metavar="SECONDS", help="the most to spend on a size")
    add("--dry-run", "--dry_run", action="store_true", help="only list the candidates")
    add("--benchmark", action="store_true", help="only time each size's own config")
    add("--iters", type=_positive, help="launches for --benchmark; default: 1000")
    add("--compare", action="store_true", help="check the winner against float64")
    add("--compare_wo_tuning", action="store_true", help="only check each size's own config")
    add("--init_type", choices=["randn", "hpl", "trig_float", "zeros"], default="randn")
    add("--rotating_tensor", type=_count, metavar="MB", help="default: three times L2")
    add("--timeout", type=_seconds, default=10.0, metavar="SECONDS", help="for a hung candidate")

    add = parser.add_argument_group("where").add_argument
    add("--target", help="a chip that is not here is only compiled for")
    add("--ngpus", type=_count, help="use the first so many GPUs")
    add("--gpu_ids", type=_indices, metavar="0,1", help="use these GPUs")
    add("--scheduler", metavar="ADDRESS", help="use the workers of a Dask cluster")
    add("--num_threads", type=_positive, help="compilers; default: one a core, up to 32")

    add = parser.add_argument_group("reports").add_argument
    add("--plot", nargs="?", const="tuning.png", metavar="FILE", help="default: tuning.png")
    add("--time_breakdown", action="store_true", help="say where the time went")
    add("--verbose", action="store_true", help="that, and every trial")

    add = parser.add_argument_group("taken for tune_gemm.py's sake, with no effect").add_argument
    for name, reason in IDLE.items():
        if name == "jobs":
            add("--jobs", type=_positive, help=reason)
        else:
            add(f"--{name}", action="store_true", help=reason)
