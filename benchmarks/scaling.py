"""Prints how compile time grows with the number of statements. It needs no GPU.

    python benchmarks/scaling.py [KIND ...] [--statements 10,100,1000] [--target sm_90] [--own]

Times are CPU time, with an empty cache. `own` is parsing, every pass and printing the source.
`total` is parsing and a whole `op.compile`, with the vendor's compiler, which takes many minutes
over a thousand kernels; `--own` leaves it out.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import kgen
from kgen._tune.case import Destination

SIDE = 256
MOST_RESULTS = 256
SQUARE = kgen.spec((SIDE, SIDE), "f16")


def chain(count: int, link: Callable[[int, str], list[str]]) -> tuple[str, int]:
    """`link(i, before)` gives the statements that make `t{i}` from the tensor named `before`."""
    lines: list[str] = []
    last = "x"
    while len(lines) + len(link(0, last)) < count:
        index = len(lines)
        lines += link(index, last)
        last = f"t{index}"
    lines.append(f"y[m, n] = {last}[m, n]")
    body = "\n".join(lines)
    return f"op f(x: T[M, N], w: T[N, N]) -> (y: T[M, N]) dynamic(M) {{\n{body}\n}}", len(lines)


def elementwise(count: int) -> tuple[str, int]:
    return chain(count, lambda i, t: [f"t{i}[m, n] = tanh({t}[m, n]) * {i + 2} + x[m, n]"])


def reductions(count: int) -> tuple[str, int]:
    return chain(
        count,
        lambda i, t: [
            f"s{i}[m] = mean(n: square({t}[m, n]))",
            f"t{i}[m, n] = {t}[m, n] * rsqrt(s{i}[m] + {i + 1}) + x[m, n]",
        ],
    )


def products(count: int) -> tuple[str, int]:
    return chain(count, lambda i, t: [f"t{i}[m, n] = sum(k: T({t}[m, k]) * w[k, n]) + {i + 1}"])


def outputs(count: int) -> tuple[str, int]:
    count = min(count, MOST_RESULTS)
    results = ", ".join(f"y{i}: T[M, N]" for i in range(count))
    body = "\n".join(f"y{i}[m, n] = x[m, n] * {i + 2} + w[0, n]" for i in range(count))
    return f"op f(x: T[M, N], w: T[N, N]) -> ({results}) dynamic(M) {{\n{body}\n}}", count


# The text and its number of statements, and whether it is the gradient that is compiled.
KINDS = {it.__name__: (it, False) for it in (elementwise, outputs, reductions, products)}
KINDS |= {f"{it.__name__}_vjp": (it, True) for it in (elementwise, reductions, products)}


def cpu_milliseconds(work: Callable[[], Any]) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KGEN_CACHE_DIR"] = folder
        kgen._core.reset()
        start = time.process_time()
        answer = work()
        return (time.process_time() - start) * 1e3, answer


def measure(kind: str, count: int, target: str, own_only: bool) -> str:
    write, gradient = KINDS[kind]
    text, statements = write(count)
    arguments = (SQUARE,) * (2 + gradient)

    def parse() -> Any:
        op = kgen.jit(text).with_options(target=target)
        return op._derivative(("x",), ()) if gradient else op

    def generate() -> list[str]:
        workload = parse()._workload(arguments, {})[0]
        workload.aim(Destination(target))
        return list(workload.generate(""))

    own, sources = cpu_milliseconds(generate)
    line = f"{kind:16}{statements:11}{len(sources):9}{own:10.0f}{own / statements:16.2f}"
    if own_only:
        return line
    return f"{line}{cpu_milliseconds(lambda: parse().compile(*arguments))[0]:10.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--statements", default="10,100,1000")
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--own", action="store_true", help="do not run the vendor's compiler")
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"there is no kind {min(unknown)}; the kinds are {', '.join(KINDS)}")

    measure("elementwise", 2, args.target, args.own)  # Loads the libraries.
    header = f"{'kind':16}{'statements':>11}{'kernels':>9}{'own, ms':>10}{'own/statement':>16}"
    print(header + ("" if args.own else f"{'total, ms':>10}"))
    for kind in args.kinds or KINDS:
        for count in map(int, args.statements.split(",")):
            print(measure(kind, count, args.target, args.own), flush=True)


if __name__ == "__main__":
    main()
