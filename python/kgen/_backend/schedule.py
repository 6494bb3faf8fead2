"""Cuts a graph's groups into runs, and finds when each value can be freed.

A run holds all its tensors from its start to its end. So it ends early where it would otherwise
raise the graph's peak memory. A group that is long beside a call is a run of its own.
The groups that set that peak overwrite their inputs where they can.
"""

import bisect
from collections.abc import Sequence

import torch

from .chips import Chips
from .fusion import Group
from .lowering import Lowering
from .runs import Run
from .text import write
from .values import TorchCall, Value, View

# Within the language's limits for one op.
_MOST_STATEMENTS, _MOST_TENSORS = 600, 200
_NEGLIGIBLE_BYTES = 16 << 20
# A group that moves this much takes longer than a call. Alone, it is compiled once for all layers.
_LONG_BYTES = 32 << 20

Step = Group | TorchCall


def _made_by(step: Step) -> list[Value]:
    return [it.value for it in step.text.results] if isinstance(step, Group) else [step.result]


def _is_kept_by_caller(value: Value) -> bool:
    """AOTAutograd gives up only what it saved for the backward pass, and the gradients."""
    is_input = value.node.op == "placeholder" and value.name.startswith(("arg", "primals"))
    return bool(is_input or value.node.op == "get_attr")


def _is_long(group: Group) -> bool:
    return sum(it.bytes for it in (*group.inputs, *_made_by(group))) >= _LONG_BYTES


def _is_convolution(step: Step) -> bool:
    return isinstance(step, TorchCall) and step.node.target is torch.ops.aten.convolution.default


class Schedule:
    def __init__(self, graph: Lowering, steps: Sequence[Step], chips: Chips) -> None:
        self._steps, self._chips = steps, chips
        self._last = {value: at for at, step in enumerate(steps) for value in _made_by(step)}
        self._last |= {value: at for at, step in enumerate(steps) for value in step.inputs}
        self._last |= dict.fromkeys(graph.needed, len(steps))
        # The values of which nothing else can be a view. Other calls of torch may make one.
        safe = {step for step in steps if isinstance(step, Group) or _is_convolution(step)}
        self._owned = {it for step in safe for it in _made_by(step)}
        self._owned -= {it for step in steps if step not in safe for it in step.inputs}
        self._count_bytes(graph)
        in_place = self._lower_peak()
        self.calls: list[Run | TorchCall] = []
        start = 0
        while start < len(steps):
            step, end = steps[start], self._end_of_run(start)
            if isinstance(step, TorchCall) or start in in_place:
                self.calls.append(step if isinstance(step, TorchCall) else in_place[start])
            else:
                end = self._end_of_same_plans(start, end)
                self.calls.append(self._run(start, end))
            start = end

    def _groups(self, start: int, end: int) -> list[Group]:
        return [it for it in self._steps[start:end] if isinstance(it, Group)]

    def _run(self, start: int, end: int) -> Run:
        groups = self._groups(start, end)
        wanted = {it for group in groups for it in _made_by(group) if self._last[it] >= end}
        return Run([it.text for it in groups], wanted)

    def _end_of_same_plans(self, start: int, end: int) -> int:
        """Ends a run before any group that would take more kernels in it than alone."""

        def is_worse(end: int) -> bool:
            draft = self._chips.draft(self._run(start, end))
            alone = sum(it.kernels for it in self._groups(start, end))
            return bool(draft.refusal) or len(draft.kinds) > alone

        if end == start + 1 or not is_worse(end):
            return end
        return start + 1 + bisect.bisect(range(start + 2, end), False, key=is_worse)

    def _count_bytes(self, graph: Lowering) -> None:
        """Those in use before each step, and those that it adds."""
        freed = [0] * (len(self._steps) + 1)
        counted = {it for it in self._last if not _is_kept_by_caller(it)}
        for value in counted:
            freed[self._last[value]] += value.bytes
        live = sum(it.bytes for it in graph.arguments if it in counted)
        self._before: list[int] = []
        self._added = [sum(it.bytes for it in _made_by(step)) for step in self._steps]
        for at, added in enumerate(self._added):
            self._before.append(live)
            live += added - freed[at]

    def _lower_peak(self) -> dict[int, Run]:
        """Has the steps that need the most memory overwrite their inputs, while that helps."""
        needs = [a + b for a, b in zip(self._before, self._added, strict=True)]
        runs: dict[int, Run] = {}
        self.peak = _NEGLIGIBLE_BYTES
        for at in sorted(range(len(needs)), key=lambda at: -needs[at]):
            if needs[at] <= self.peak:
                break
            if run := self._in_place(at):
                runs[at] = run
            saved = sum(it.bytes for it in run.overwritten) if run else 0
            self.peak = max(self.peak, needs[at] - saved)
        return {at: run for at, run in runs.items() if needs[at] > self.peak}

    def _in_place(self, at: int) -> Run | None:
        step = self._steps[at]
        # What the compiler allows at these sizes, it might refuse at others.
        if not isinstance(step, Group) or step.text.names:
            return None
        run = Run([write(step.body, _made_by(step), fenced=False)], _made_by(step))
        tensors, first = list(run.tensors), len(run.tensors) + len(run.scalars)
        for result_slot, slot in self._chips.draft(run).in_place:
            if not tensors:
                break
            result, view = run.results[result_slot - first], tensors[slot]
            old = view.value
            is_free = old in self._owned and self._last[old] == at
            is_whole = old and old.type == result.type and view == View(old, (result.count,), (1,))
            is_read_once = sum(it.value is old for it in tensors) == 1
            if is_free and is_whole and is_read_once and view not in run.overwritten.values():
                run.overwritten.setdefault(result, view)
        return run if run.overwritten else None

    def _end_of_run(self, start: int) -> int:
        first, made = self._steps[start], set[Value]()
        held, statements, tensors = self._before[start], 0, 0
        for at in range(start, len(self._steps)):
            step = self._steps[at]
            if not isinstance(step, Group) or not isinstance(first, Group):
                return max(at, start + 1)
            text = step.text
            held += self._added[at]
            statements += text.statements + 1
            tensors += len(text.tensors) + len(text.scalars) + len(text.results)
            fits = (
                held <= self.peak
                and not (_is_long(first) or _is_long(step))
                and statements <= _MOST_STATEMENTS
                and tensors <= _MOST_TENSORS
                and step.members[0].device == first.members[0].device
                # Inside an op, a tensor can be split into other digits but not given strides.
                and all(it.strides is None or it.value not in made for it in text.tensors)
            )
            if at > start and not fits:
                return at
            made.update(_made_by(step))
        return len(self._steps)
