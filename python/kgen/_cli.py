"""The `kgen` command."""

import argparse
import math
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from . import _cache_command, _core, _doctor, cache
from ._device import upload
from ._inputs import Inputs, assignments, relative_error, save, tolerance
from ._op import Op, choose, load
from ._tune import flags as tune_flags

# Enough that no input is still in L2 when its turn comes again.
_ROTATED_BYTES = 160 << 20
_MOST_SETS, _FEWEST_CALLS, _ROUNDS = 256, 20, 9


def _place(target: str | None) -> tuple[_core.Device | None, str]:
    """The GPU to run on, or None for the emulator, and the target."""
    wanted = target or os.environ.get("KGEN_TARGET") or ""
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
    values = (returned,) if len(op._results) == 1 else returned or ()
    return dict(zip(op._results, values, strict=True))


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


def _compile(op: Op, inputs: Inputs, args: argparse.Namespace) -> int:
    target = args.target or os.environ.get("KGEN_TARGET") or _place(None)[1].removeprefix("emu:")
    plan = op.with_options(target=target).compile(**inputs.specs(), **inputs.keywords)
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

    def new_set() -> dict[str, Any]:
        placed: dict[str, Any] = {name: upload(gpu, it) for name, it in arrays.items()}
        placed |= inputs.keywords
        return placed | {"out": tuple(_results(op, op(**placed)).values())}

    sets = [new_set()]
    moved = sum(it.nbytes for it in [*arrays.values(), *(out.numpy() for out in sets[0]["out"])])
    count = max(2, min(_MOST_SETS, math.ceil(_ROTATED_BYTES / max(moved, 1))))
    sets += [new_set() for _ in range(count - 1)]
    calls = sets * math.ceil(_FEWEST_CALLS / count)
    with _core.Recording() as graph:
        for call in calls:
            op(**call)
    graph._timed_replay()
    seconds = statistics.median(graph._timed_replay() for _ in range(_ROUNDS)) / len(calls)
    print(f"{op._name} on {gpu.model} ({gpu.target}): {op.compile(**sets[0]).config}")
    print(f"{seconds * 1e6:.2f} us a call, {moved / max(seconds, 1e-12) / 1e9:.0f} GB/s")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kgen", description="Compiles and runs .kg programs.")
    parser.add_argument("--version", action="version", version=f"kgen {_core.version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, action: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(action=action)
        sub.add_argument("file", metavar="FILE.kg")
        sub.add_argument("--op", metavar="NAME", help="default: the last op in the file")
        repeated(sub, "--size", "B=4,S=32x32", "sizes; x joins the axes of a * size")
        repeated(sub, "--type", "T=f16", "type variables; the default is f16")
        repeated(sub, "--input", "NAME=VALUE", "a tensor's .npy file, a scalar or a function")
        sub.add_argument("--target", help="such as sm_90, gfx942 or emu:sm_90")
        sub.add_argument("--config", help="a schedule, as `kgen compile` prints it")
        return sub

    def repeated(sub: argparse.ArgumentParser, flag: str, form: str, summary: str) -> None:
        sub.add_argument(flag, action="append", default=[], metavar=form, help=summary)

    run = command("run", _run, "run an op, on random values where no input is given")
    repeated(run, "--output", "NAME=FILE.npy", "where to save a result or an inout tensor")
    run.add_argument("--check", action="store_true", help="compare with the float64 reference")
    compile_ = command("compile", _compile, "compile an op; needs no GPU")
    compile_.add_argument("--emit", choices=["source", "ir"], help="print this, not the summary")
    command("bench", _bench, "time an op on the GPU")
    tune_flags.add_flags(commands.add_parser("tune", help="find and keep the fastest schedule"))
    _cache_command.add_flags(commands.add_parser("cache", help="look after the cache; bundles"))
    _doctor.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            if "standalone" in args:
                return int(args.standalone(args))
            op = choose(vars(load(args.file)), args.op)
            _core.Options(target=args.target)  # Names an unknown target before a missing GPU.
            inputs = Inputs(op, args.size, args.type, args.input)
            return int(args.action(op.with_options(config=args.config), inputs, args))
    except _core.CompileError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"kgen: {error.filename}: {error.strerror}", file=sys.stderr)
    except (RuntimeError, ValueError, TypeError, MemoryError) as error:
        print(f"kgen: {error}", file=sys.stderr)
    return 1
