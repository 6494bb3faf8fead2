"""`torch.compile(model, backend="kgen")`. torch finds `compile_graph` by the package's entry point.

masks           simplifies masks in the traced Python
decompositions  with which AOTAutograd makes the forward and backward graphs
saving          decides what the one saves for the other
lowering        makes each node statements, by its rule, or a call of torch
fusion          gathers statements into groups, asking the compiler through `chips`
schedule        joins neighbouring groups into runs
program         writes the Python that makes the calls
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from .._library.arguments import warn
from .chips import Chips, has_kernels
from .decompositions import decompositions
from .fusion import Fusion
from .lowering import Lowering
from .masks import simplify_attention
from .program import Program
from .report import describe
from .runs import Run
from .saving import partition
from .schedule import Schedule


def plan(module: Any, chips: Chips) -> tuple[Lowering, Schedule]:
    """Lowers the graph again for as long as the compiler finds nodes that torch should keep."""
    refused: dict[Any, list[str]] = {}
    while True:
        graph = Lowering(module, refused, chips.has_kernels)
        fusion = Fusion(graph, chips)
        if not fusion.refused:
            return graph, Schedule(graph, fusion.steps, chips)
        for node, reason in fusion.refused.items():
            refused.setdefault(node, []).append(reason)


def _translate(module: Any, title: str, report: bool) -> Callable[[list[Any]], Any]:
    chips = Chips()
    graph, schedule = plan(module, chips)
    if report:
        print(describe(title, schedule.calls, chips), file=sys.stderr)
    chips.compile([it for it in schedule.calls if isinstance(it, Run)])
    return Program(graph, schedule.calls, chips).function()


def _writes_in_place(module: Any) -> bool:
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    return any(getattr(it, "is_mutable", False) for it in schemas)


def _compile(title: str, report: bool, module: Any, _: Sequence[Any]) -> Any:
    if _writes_in_place(module):
        if report:
            print(f"kgen: {title} graph: it writes in place, and stays with torch", file=sys.stderr)
        return make_boxed_func(module.forward)
    try:
        function: Any = _translate(module, title, report)
    except Exception as error:  # Whatever went wrong, torch can still run the graph.
        warn(f"a {title} graph stays with torch, after {type(error).__name__}: {error}")
        return make_boxed_func(module.forward)
    function._boxed_call = True
    return function


def compile_graph(
    module: Any,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    options = dict(options or {})
    report = options.pop("report", False)
    if not isinstance(report, bool):
        raise TypeError(f"the option 'report' must be of type bool, not {type(report).__name__}")
    if ignored := [*([f"mode={mode!r}"] if mode else []), *map(repr, options)]:
        warn(f"the back end ignores {', '.join(ignored)}; its only option is 'report'")
    simplify_attention(module)
    devices = {it.device for it in inputs if isinstance(it, torch.Tensor)}
    return aot_autograd(
        fw_compiler=functools.partial(_compile, "forward", report),
        bw_compiler=functools.partial(_compile, "backward", report),
        partition_fn=partition,
        # Where torch runs it all, its own operators are faster whole.
        decompositions=decompositions() if any(map(has_kernels, devices)) else {},
    )(module, inputs)
