"""Decides which values have a place of their own, and gathers those into groups.

An *anchored* value is computed once, in one group, and is stored if anything outside reads it. Any
other is elementwise work that each of its readers repeats. Two groups become one if kgen's compiler
says that this takes fewer kernels.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .chips import Chips
from .digits import Clash
from .elementwise import is_costly, jumps
from .lowering import Lowering
from .runs import Run
from .sizes import hint, product
from .text import Text, write
from .values import Kind, TorchCall, Value

# These bound the time that one kernel takes to compile.
_MOST_STATEMENTS, _MOST_GEMMS, _DEEPEST_REPEAT = 160, 4, 40
# Joining a group that only reads the same tensor makes results live longer. So they must be this
# small, or else come from this near and be no larger than their operands.
_NEAR_STEPS, _SMALL_BYTES = 64, 4 << 20
# Work is worth storing if readers would otherwise do it this many times.
_SPREAD = 16
# These take in the elementwise work before them, and join no other group.
_ALONE = (Kind.ATTENTION, Kind.SCAN, Kind.SCATTER)


@dataclass(eq=False)
class Group:
    members: list[Value]
    # Its place in the order of all steps.
    time: int
    text: Text
    kernels: int = 0
    inputs: set[Value] = field(default_factory=set)
    # The members, and all that they compute on the way.
    body: list[Value] = field(default_factory=list)

    def count(self, kind: Kind) -> int:
        return sum(value.kind is kind for value in self.members)


def _sources(value: Value) -> list[Value]:
    return list(dict.fromkeys(it.value for it in value.reads() if it.value))


def _points(value: Value) -> int:
    if value.kind is Kind.SCAN:
        return hint(value.count)
    return sum(hint(product(it.sizes)) for it in value.statements)


class Fusion:
    """Either `refused` says which nodes must stay with torch, or `steps` is the graph's work."""

    def __init__(self, graph: Lowering, chips: Chips) -> None:
        self._chips = chips
        calls = [it for it in graph.steps if isinstance(it, TorchCall)]
        self._needed = {*graph.needed, *(it for call in calls for it in call.inputs)}
        self._values = self._alive(it for it in graph.steps if isinstance(it, Value))
        self._order = {it: at for at, it in enumerate(graph.steps)}
        self._anchored: set[Value] = set()
        self._round_before_jumps()
        self._anchor()
        self.refused: dict[Any, str] = {}
        alone = self._separate_groups()
        for value, group in alone.items():
            if reason := self._judge(group):
                self.refused[value.node] = reason
        self.steps: list[Group | TorchCall] = []
        if not self.refused:
            self._gather(graph, alone)

    def _alive(self, values: Iterable[Value]) -> list[Value]:
        wanted, alive = set(self._needed), []
        for value in reversed(list(values)):
            if value in wanted:
                alive.append(value)
                wanted.update(_sources(value))
        return alive[::-1]

    def _round_before_jumps(self) -> None:
        """Work in f32 is only more accurate than torch's, until it meets `x == x.max()`."""
        for value in reversed(self._values):
            if value.kind is not Kind.SCORES and any(jumps(it.formula) for it in value.statements):
                for source in _sources(value):
                    source.rounds |= source.type in ("f16", "bf16")

    def _anchor(self) -> None:
        anchored = self._anchored
        for value in self._values:
            if value in self._needed or value.kind not in (Kind.MAP, Kind.SCORES):
                anchored.add(value)
            anchored.update(it.value for it in value.reads() if it.from_memory and it.value)
        # The anchored values that would compute each one, and the most points at which they would.
        sinks: dict[Value, set[Value]] = defaultdict(set)
        points: dict[Value, int] = defaultdict(int)
        for value in reversed(self._values):
            reached = {value} if value in anchored else sinks[value]
            own = _points(value)
            for source in _sources(value):
                sinks[source] |= reached
                points[source] = max(points[source], own, 0 if value in anchored else points[value])
        # What a reader that repeats each one must load, and how many statements it must run.
        loads: dict[Value, set[Value]] = {}
        depths: dict[Value, int] = {}
        for value in self._values:
            if value in anchored or value.kind is Kind.SCORES:
                continue
            sources = _sources(value)
            loaded = set().union(*(loads.get(it, {it}) for it in sources))
            depth = 1 + max((depths.get(it, 0) for it in sources), default=0)
            traffic = sum(min(it.bytes, value.bytes * 2) for it in loaded)
            is_shared = len(sinks[value]) > 1 and traffic > 1.4 * value.bytes
            is_spread = points[value] >= _SPREAD * _points(value) and any(
                is_costly(it.formula) for it in value.statements
            )
            # A reduction cannot run along pieces.
            is_split = len(value.statements) > 1 and any(
                it.kind is not Kind.MAP for it in sinks[value]
            )
            if is_shared or is_spread or is_split or depth > _DEEPEST_REPEAT:
                anchored.add(value)
            else:
                loads[value], depths[value] = loaded, depth

    def _body(self, members: list[Value]) -> list[Value]:
        body, pending = set(members), list(members)
        while pending:
            for source in _sources(pending.pop()):
                if source.statements and source not in self._anchored and source not in body:
                    body.add(source)
                    pending.append(source)
        return sorted(body, key=self._order.__getitem__)

    def _group(self, members: list[Value], time: int, stored: list[Value]) -> Group:
        body = self._body(members)
        text = write(body, stored)
        inputs = {it.value for it in text.tensors} | {it for it, _ in text.scalars}
        return Group(members, time, text, inputs=inputs, body=body)

    def _separate_groups(self) -> dict[Value, Group]:
        """One for each anchored value. What cannot share digits with its reader is anchored too."""
        while True:
            groups, before = {}, len(self._anchored)
            for value in reversed(self._values):
                if value in self._anchored and (group := self._separate_group(value)):
                    groups[value] = group
            if len(self._anchored) == before:
                return dict(reversed(groups.items()))

    def _separate_group(self, value: Value) -> Group | None:
        while True:
            try:
                return self._group([value], self._order[value], [value])
            except Clash as clash:
                repeated = [it for it in self._body([value])[:-1] if it.kind is Kind.MAP]
                if not repeated:
                    self.refused[value.node] = "its axes cannot be split as kgen needs"
                    return None
                self._anchored.add(next((it for it in repeated if it is clash.value), repeated[-1]))

    def _judge(self, group: Group) -> str | None:
        run = Run([group.text], group.members)
        group.kernels = len(self._chips.draft(run).kinds)
        return self._chips.objection(run, group.members)

    def _gather(self, graph: Lowering, alone: dict[Value, Group]) -> None:
        # What makes each value, and the anchored values and calls that read it.
        self._homes: dict[Value | TorchCall, Group | TorchCall] = {}
        self._readers: dict[Value, list[Value | TorchCall]] = defaultdict(list)
        for step in graph.steps:
            if isinstance(step, TorchCall) or step in alone:
                for value in step.inputs if isinstance(step, TorchCall) else alone[step].inputs:
                    self._readers[value].append(step)
        for step in graph.steps:
            if isinstance(step, TorchCall):
                self._homes[step] = self._homes[step.result] = step
            elif step in alone:
                group = self._homes[step] = alone[step]
                for other in self._candidates(group):
                    home = self._homes[other]
                    if isinstance(home, Group) and home is not group:
                        group = self._merged(home, group) or group
        self.steps = sorted(set(self._homes.values()), key=self._time)

    def _time(self, step: Group | TorchCall) -> int:
        return step.time if isinstance(step, Group) else self._order[step]

    def _candidates(self, group: Group) -> list[Value]:
        """A member of each group that it reads from, and of the last that read what it does."""
        (value,) = group.members
        inputs = sorted(group.inputs, key=lambda it: (-it.bytes, -self._order.get(it, 0), it.name))
        producers = sorted((it for it in inputs if it.statements), key=lambda it: -self._order[it])
        siblings = []
        for shared in inputs[:2]:
            before = self._readers[shared][: self._readers[shared].index(value)]
            siblings += [it for it in before[:-4:-1] if isinstance(it, Value)]
        chosen = {self._homes[it]: it for it in producers + siblings}
        return list(chosen.values())

    def _may_merge(self, early: Group, late: Group) -> bool:
        both = Group(early.members + late.members, 0, early.text)
        feeds = not late.inputs.isdisjoint(early.members)
        if any(map(both.count, _ALONE)) or both.count(Kind.GEMM) > _MOST_GEMMS:
            return False
        if both.count(Kind.GEMM):
            # Elementwise work may follow a GEMM, and another GEMM may stand beside it.
            if both.count(Kind.REDUCTION) or not early.count(Kind.GEMM):
                return False
            if not feeds and not late.count(Kind.GEMM):
                return False
        # kgen would compute small elementwise work again at each point that it is broadcast to.
        if feeds and early.count(Kind.MAP) == len(early.members):
            largest = max(map(_points, early.members))
            if max(map(_points, late.members)) >= _SPREAD * largest:
                return False
        if early.members[0].device != late.members[0].device:
            return False
        if early.text.statements + late.text.statements > _MOST_STATEMENTS:
            return False
        made, read = (sum(it.bytes for it in each) for each in (late.members, late.inputs))
        is_near = late.time - early.time <= _NEAR_STEPS
        return feeds or made <= _SMALL_BYTES or (is_near and made <= read)

    def _joint_time(self, early: Group, late: Group) -> int | None:
        """The time of one, if the other can move there."""
        makers = (self._homes.get(it) for it in late.inputs)
        if all(it is None or it is early or self._time(it) < early.time for it in makers):
            return early.time
        readers = (self._homes.get(it) for value in early.members for it in self._readers[value])
        if all(it in (None, early, late) or (it and self._time(it) > late.time) for it in readers):
            return late.time
        return None

    def _merged(self, *pair: Group) -> Group | None:
        early, late = sorted(pair, key=self._time)
        if not self._may_merge(early, late) or (time := self._joint_time(early, late)) is None:
            return None
        members = early.members + late.members
        stored = [
            value
            for value in members
            if value in self._needed or any(it not in members for it in self._readers[value])
        ]
        try:
            group = self._group(members, time, stored)
        except Clash:
            return None
        if self._judge(group) or group.kernels >= early.kernels + late.kernels:
            return None
        self._homes.update(dict.fromkeys(members, group))
        return group
