"""`op.tune`."""

import contextlib
import os
import threading
from typing import Any

from .._options import wanted_target
from .._spec import Spec
from .case import Case, Tunable
from .farm import Farm
from .progress import Bar
from .search import Search, Tuned

# Two searches on one GPU would spoil each other's times.
_turn = threading.Lock()


def _free_turn() -> None:
    """A fork leaves behind the thread that was tuning."""
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_free_turn)


def tune(
    op: Tunable,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    exhaustive: bool,
    budget: float | None,
) -> Tuned:
    if budget is not None and not budget > 0:
        raise ValueError(f"'budget' must be a positive number of seconds, not {budget}")
    case, gpu = Case.of(op, arguments, keywords)
    target = wanted_target(case.options["target"]) or "sm_90"
    only_specs = any(isinstance(it, Spec) for it in [*arguments, *keywords.values()])
    place: int | str
    if gpu is not None:
        place = gpu
    elif only_specs and not target.startswith("emu:"):
        place = 0
    else:
        place = f"emu:{target.removeprefix('emu:')}"
    with _turn, contextlib.closing(Farm([place])) as farm, Bar(op._name) as bar:
        wanted, found = case.options["target"], farm.destination
        if isinstance(place, int) and not found.serves(wanted):
            raise ValueError(f"the target is {wanted}, but the GPU is {found.target}")
        return Search(farm, case, exhaustive, budget, bar.show).run()
