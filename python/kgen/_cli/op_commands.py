"""`kgen run`, `kgen compile`, `kgen explain` and `kgen bench`."""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any

from .. import _core, cache
from .._accuracy import relative_error, tolerance
from .._device import upload
from .._frameworks.calls import as_tuple
from .._op import Op
from .._options import wanted_target
from .inputs import Inputs, add_call_flags, assignments, read_call, save

# Enough that no input is still in L2 when its turn comes again.
_ROTATED_BYTES = 160 << 20
_MOST_SETS, _FEWEST_CALLS, _ROUNDS = 256, 20, 9


def _place(target: str | None) -> tuple[_core.Device | None, str]:
    """The GPU to run on, or None for the emulator, and the target."""
    wanted = wanted_target(target)
    if wanted.startswith("emu:"):
        return None, wanted
    try:
        gpu = _core.gpu()
    except _core.ToolchainError as error:
        if not target:
            return None, f"emu:{wanted or 'sm_90'}"
        raise _core.ToolchainError(f"{error}\n--target emu:{target} needs no GPU") from None
    return gpu, target or gpu.target


def _results(op: Op, returned: Any) -> dict[str, Any]:
    return dict(zip(op._results, as_tuple(returned), strict=True))


def _cache_line() -> str:
    stats = cache.stats()
    return f"kernels: {stats.compiles} compiled, {stats.disk_hits} from the cache"


def _run(op: Op, inputs: Inputs, args: argparse.Namespace) -> int:
    files = assignments("--output", args.output, split=False)
    inouts = [name for name, _, inout, _ in op._parameters if inout]
    for name in files:
        if name not in op._results + inouts:
            known = ", ".join(op._results + inouts)
            raise ValueError(f"--output: {op._name} writes no '{name}'; it writes {known}")

    gpu, target = _place(args.target)
    arrays = inputs.arrays()
    placed = {name: upload(gpu, it) if gpu else it.copy("K") for name, it in arrays.items()}
    written = _results(op, op.with_options(target=target)(**placed, **inputs.keywords))
    written |= {name: placed[name] for name in inouts if name in placed}
    written = {name: it.numpy() if gpu else it for name, it in written.items()}
    print(f"ran {op._name} on {gpu.model if gpu else 'the emulator'} ({target})")
    print(_cache_line())

    expected: dict[str, Any] = {}
    if args.check:
        results, expected = op._reference((), arrays | inputs.keywords)
        expected |= zip(op._results, results, strict=True)
    failed = False
    for name, array in written.items():
        line = f"{name}: {array.dtype}{list(array.shape)}"
        if args.check:
            error, bound = relative_error(array, expected[name]), tolerance(array, arrays.values())
            verdict = "ok" if error <= bound else f"FAILED, the bound is {bound:g}"
            failed |= verdict != "ok"
            line += f", relative error {error:.2g}: {verdict}"
        print(line)
        if name in files:
            save(files[name], array)
    return int(failed)


def _plan(op: Op, inputs: Inputs, args: argparse.Namespace) -> tuple[_core.Plan, str]:
    target = wanted_target(args.target) or _place(None)[1].removeprefix("emu:")
    return op.with_options(target=target).compile(**inputs.specs(), **inputs.keywords), target


def _explain(op: Op, inputs: Inputs, args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", _core.PerformanceWarning)
        print(_plan(op, inputs, args)[0].explain(), end="")
    return 0


def _compile(op: Op, inputs: Inputs, args: argparse.Namespace) -> int:
    plan, target = _plan(op, inputs, args)
    if args.emit == "ir":
        print(plan.ir)
    elif args.emit == "source":
        print("\n".join(f"// {kernel.key}\n{kernel.source}" for kernel in plan.kernels))
    else:
        print(f"{op._name} for {target}: {plan.config}")
        for kernel in plan.kernels:
            print(f"{kernel.key}\n  {kernel.registers} registers, ", end="")
            print(f"{kernel.shared_bytes} shared bytes, {kernel.spill_bytes} spill bytes")
        print(_cache_line())
    return 0


def _bench(op: Op, inputs: Inputs, args: argparse.Namespace) -> int:
    if args.target and args.target.startswith("emu:"):
        raise ValueError("bench needs a GPU: the emulator's time says nothing about one")
    gpu = _core.gpu()
    op = op.with_options(target=args.target)
    arrays = inputs.arrays()

    def new_set() -> tuple[dict[str, Any], tuple[Any, ...]]:
        placed = {name: upload(gpu, it) for name, it in arrays.items()} | inputs.keywords
        results = as_tuple(op(**placed))
        return placed | op._out_keyword(results), results

    first, results = new_set()
    moved = sum(it.nbytes for it in [*arrays.values(), *(it.numpy() for it in results)])
    count = max(2, min(_MOST_SETS, math.ceil(_ROTATED_BYTES / max(moved, 1))))
    sets = [first, *(new_set()[0] for _ in range(count - 1))]
    calls = sets * math.ceil(_FEWEST_CALLS / count)
    with _core.Recording() as graph:
        for call in calls:
            op(**call)
    graph._timed_replay()
    seconds = statistics.median(graph._timed_replay() for _ in range(_ROUNDS)) / len(calls)
    print(f"{op._name} on {gpu.model} ({gpu.target}): {op.compile(**first).config}")
    print(f"{seconds * 1e6:.2f} us a call, {moved / max(seconds, 1e-12) / 1e9:.0f} GB/s")
    return 0


def add_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    def on_an_op(action: Callable[..., int], summary: str) -> Callable[..., Any]:
        def start(args: argparse.Namespace) -> int:
            op, inputs = read_call(args)
            return action(op.with_options(config=args.config), inputs, args)

        parser = command(action.__name__[1:], summary)
        parser.set_defaults(action=start)
        add = parser.add_argument
        add("file", metavar="FILE.kg")
        add_call_flags(add)
        add("--target", help="such as sm_90, gfx942 or emu:sm_90")
        add("--config", help="a schedule, as `kgen compile` prints it")
        return add

    add = on_an_op(_run, "run an op, on random values where no input is given")
    summary = "where to save a result or an inout tensor"
    add("--output", action="append", default=[], metavar="NAME=FILE.npy", help=summary)
    add("--check", action="store_true", help="compare with the float64 reference")
    add = on_an_op(_compile, "compile an op; needs no GPU")
    add("--emit", choices=["source", "ir"], help="print this, not the summary")
    on_an_op(_explain, "say what each kernel of an op does, and what would make it faster")
    on_an_op(_bench, "time an op on the GPU")
