"""Compiles cases ahead, then checks and times them one by one."""

import contextlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import timing
import torch
from cases import Arena, Case, Function, Tensors, leaves, with_gradients
from plans import compiling

import kgen

DEFAULT, BASELINE = "kgen", "baseline"
_OVERHEAD = "overhead"
TOLERANCES = {
    torch.float8_e4m3fn: 4e-2,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
    torch.float32: 1e-5,
    torch.int32: 1e-12,
}


@dataclass(frozen=True)
class Method:
    rounds: int
    sweep: list[str]
    peers: list[str]


@dataclass
class Result:
    """The dictionaries are keyed by contender: DEFAULT, BASELINE, a config or a peer."""

    case: str
    group: str
    config: str = ""
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def sets_of(case: Case, arena: Arena, wanted: int | None = None) -> list[Tensors]:
    sets = arena.sets(case.inputs, case.set_count, wanted)
    if case.prepare is not None:
        for inputs in sets:
            case.prepare(*inputs)
    return sets


def compile_ahead(cases: list[Case], arena: Arena, sweep: list[str]) -> list[str]:
    """Fills kgen's cache on all cores, and returns each case's config where it shows."""

    def compile_one(case: Case, function: Function, options: dict[str, Any]) -> str:
        # Anything else that goes wrong will do so again, and be reported, when the case is timed.
        with contextlib.suppress(Exception):
            return str(plan_of(function, first[id(case)], options).config)
        return ""

    first = {id(case): sets_of(case, arena, 1)[0] for case in cases}
    with compiling() as plan_of, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        defaults = [pool.submit(compile_one, case, case.run, case.options) for case in cases]
        for case in cases:
            for config in sweep:
                pool.submit(compile_one, case, case.run, {**case.options, "config": config})
            if case.baseline_is_kgen and case.baseline is not None:
                pool.submit(compile_one, case, case.baseline, case.options)
    return [each.result() for each in defaults]


def as_tuple(results: Any) -> Tensors:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _whole(case: Case, forward: Function) -> Function:
    """`forward`, followed for a backward case by autograd."""
    return with_gradients(forward, case.gradients) if case.gradients else forward


def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact.double()).norm() / exact.double().norm())


def _check(case: Case, graph: timing.Graph, reference: Tensors) -> tuple[float, bool]:
    """The worst relative error of the very graph that is timed, and whether all are in bounds."""
    outputs = as_tuple(graph.results[0])
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else -1)
    graph.microseconds()
    worst, right = 0.0, True
    for output, exact in zip(outputs, reference, strict=True):
        if output.shape != exact.shape:
            raise RuntimeError(f"a result has shape {list(output.shape)}, not {list(exact.shape)}")
        error = distance(output, exact)
        error = math.inf if math.isnan(error) else error
        worst = max(worst, error)
        if error >= (case.tolerance or TOLERANCES[output.dtype]):
            # Subnormal results, such as a long softmax's in f16, cannot be held more closely.
            right &= error < 1.1 * distance(exact.to(output.dtype), exact)
    return worst, right


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _peer(case: Case, name: str, sets: list[Tensors], calls: int) -> tuple[dict[str, Any], int]:
    """A peer's contenders and peak memory."""
    if name == "jax":
        assert case.jax_formula is not None
        jitted = timing.JaxCalls(case.jax_formula, sets[0], calls)
        return {name: jitted}, jitted.peak_bytes
    forward = case.formula
    if name == "compile":
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    graphs = {name: timing.Graph(_whole(case, forward), sets, calls)}
    if case.gradients and not case.with_forward:
        graphs[f"{name} forward"] = timing.Graph(
            lambda *inputs: forward(*leaves(inputs, case.gradients)).detach(), sets, calls
        )
    return graphs, timing.peak_bytes(_whole(case, forward), sets[0])


def measure(case: Case, arena: Arena, method: Method, result: Result) -> None:
    """Fills in `result`. A contender that fails is recorded, and the others go on."""
    sets = sets_of(case, arena)
    calls = len(sets) * math.ceil((20 if case.flops < 1e12 else 4) / len(sets))
    wide = (each.float().double() if each.is_floating_point() else each for each in sets[0])
    # cuDNN is to try all its algorithms for what is timed, but not for the reference.
    torch.backends.cudnn.benchmark = False
    reference = as_tuple(_whole(case, case.formula)(*wide))
    torch.backends.cudnn.benchmark = True

    contenders: dict[str, timing.Contender] = {}
    for name in [DEFAULT, *method.sweep]:
        try:
            with kgen.options(**case.options, config=None if name == DEFAULT else name):
                graph = timing.Graph(case.run, sets, calls)
                if method.peers:
                    result.peak_bytes[name] = timing.peak_bytes(case.run, sets[0])
            result.errors[name], right = _check(case, graph, reference)
            contenders[name] = graph
            if not right:
                result.failures[name] = f"wrong result: relative error {result.errors[name]:.1e}"
        except Exception as error:
            refused = name != DEFAULT and isinstance(error, ValueError)
            if not refused:
                result.failures[name] = describe(error)
    del reference

    if case.baseline is not None:
        own = arena.sets(case.baseline_inputs, len(sets)) if case.baseline_inputs else sets
        contenders[BASELINE] = timing.Graph(case.baseline, own, calls)
    else:
        stream = torch.add if case.gradients else torch.neg
        contenders[BASELINE] = timing.Graph(
            stream, arena.sets(case.stream_inputs, len(sets)), calls
        )
    for name in method.peers:
        try:
            if name != "jax" or case.jax_formula is not None:
                graphs, result.peak_bytes[name] = _peer(case, name, sets, calls)
                contenders.update(graphs)
        except Exception as error:
            result.failures[name] = describe(error)

    if case.overhead is not None:
        contenders[_OVERHEAD] = timing.Graph(case.overhead, sets, calls)

    times = timing.take_turns(contenders, method.rounds)
    overhead = times.pop(_OVERHEAD, 0)
    result.microseconds = {name: time - overhead for name, time in times.items()}
    # Autograd cannot run a backward pass alone in a graph, so the forward's time is taken off.
    for name in method.peers:
        if name in result.microseconds:
            result.microseconds[name] -= result.microseconds.pop(f"{name} forward", 0)
