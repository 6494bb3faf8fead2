"""Writes a group of values as one op. Equal work gives equal text, whatever its nodes' names."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .digits import Clash, Digits, Use, extents, subscripts, whole, with_cut
from .elementwise import FLOATS
from .sizes import Size, Sizes, hint, in_python, tidy
from .values import Access, Kind, Statement, Value

# A variable's name and extent, the loop that it is a digit of, and its stride in that loop.
Variable = tuple[str, Size, int, Size]


class Window(NamedTuple):
    """A parameter. With no strides, it is all of a dense value, as one axis with these digits."""

    value: Value
    sizes: Sizes
    strides: Sizes | None = None
    offset: Size = 0


class SizeNames(dict[Size, str]):
    """The names of an op's dynamic sizes."""

    def of(self, size: Size) -> str:
        return str(size) if type(size) is int else self.setdefault(size, f"N{len(self)}")

    def declare(self, name: str, type: str | None, sizes: Sequence[Size], flat: bool) -> str:
        axes = ", ".join(map(self.of, sizes))
        if flat:
            axes = f"({axes})" if len(sizes) > 1 else axes or "1"
        return f"{name}: {type}[{axes}]"

    def clause(self) -> str:
        """It declares even those that no tensor has."""
        return f" sizes(Sum = {' + '.join(self.values())})" if self else ""


@dataclass
class Text:
    # All that follows the op's name.
    source: str = ""
    tensors: list[Window] = field(default_factory=list)
    scalars: list[tuple[Value, str]] = field(default_factory=list)
    results: list[Window] = field(default_factory=list)
    names: SizeNames = field(default_factory=SizeNames)
    statements: int = 0
    # The names of the nodes that it computes.
    nodes: list[str] = field(default_factory=list)


class _Writer:
    def __init__(self, body: Sequence[Value], stored: Collection[Value], fenced: bool) -> None:
        self._fence = [1] * fenced
        self._text, self._digits = Text(), Digits()
        results = [value for value in body if value in stored]
        self._stored, self._numbers = set(results), dict[Size, Value]()
        self._names = {value: f"t{at}" for at, value in enumerate(body)}
        self._names |= {value: f"y{at}" for at, value in enumerate(results)}
        self._statements = [(value, each) for value in body for each in value.statements]
        self._text.nodes = list(dict.fromkeys(value.node.name for value in body))
        self._split()
        self._text.results = [
            Window(value, (*self._fence, *extents(self._digits.of_value(value))))
            for value in results
        ]

    def _split(self) -> None:
        inner, outer = [], dict[Value, list[Use]]()
        for place, (value, statement) in enumerate(self._statements):
            inner.append(Use(statement, place, value, statement.write))
            for read in statement.reads:
                if read.value in self._names:
                    inner.append(Use(statement, place, read.value, read))
                elif read.value and read.value.count and not (read.lookups or read.scalar):
                    use = Use(statement, place, read.value, read)
                    outer.setdefault(read.value, []).append(use)
        self._digits.require(inner)
        # kgen can share the loads of an argument only if they subscript it alike.
        for uses in outer.values():
            if len(uses) > 1:
                with suppress(Clash):
                    self._digits.require(uses)

    def finish(self) -> Text:
        text = self._text
        lines = [self._line(place) for place in range(len(self._statements))]
        declare = text.names.declare
        parameters = [
            declare(f"x{at}", it.value.type, it.sizes, it.strides is None)
            for at, it in enumerate(text.tensors)
        ]
        parameters += [f"c{at}: {kind}" for at, (_, kind) in enumerate(text.scalars)]
        results = [
            declare(self._names[it.value], it.value.type, it.sizes, True) for it in text.results
        ]
        body = "".join(f"  {line}\n" for line in lines)
        signature = f"({', '.join(parameters)})\n    -> ({', '.join(results)})"
        text.source, text.statements = (
            f"{signature}{text.names.clause()} {{\n{body}}}\n",
            len(lines),
        )
        return text

    def _variables(self, statement: Statement, place: int) -> list[Variable]:
        found: list[Variable] = []
        for loop in range(len(statement.sizes)):
            cuts = self._digits.of_loop(statement, place, loop)
            for extent, stride in zip(extents(cuts), cuts[-2::-1], strict=True):
                found.append((f"{'ik'[loop >= statement.kept]}{len(found)}", extent, loop, stride))
        return found

    def _line(self, place: int) -> str:
        value, statement = self._statements[place]
        variables = self._variables(statement, place)
        reads: list[str] = []
        # The variables that take their extents from a tensor.
        bare: set[str] = set()
        windows = {it.read for read in statement.reads for it in read.lookups if it.is_window}
        for at, read in enumerate(statement.reads):
            moving = self._moving(read, variables)
            if at in windows:
                terms = [name if by == 1 else f"{by} * {name}" for name, _, by in moving]
                reads.append(" + ".join([*terms, str(read.offset)]).replace("+ -", "- "))
                continue
            reads.append(self._read(read, moving, reads))
            if read.value:
                bare.update(name for name, _, _ in moving)
        bounded = {
            name: name if name in bare else f"{name} < {self._text.names.of(extent)}"
            for name, extent, _, _ in variables
        }
        over = ", ".join(bounded[name] for name, _, loop, _ in variables if loop >= statement.kept)
        # A prefix runs along one variable, up to one variable.
        if value.kind is Kind.SCAN and (
            "," in over or len(self._moving(statement.reads[1], variables)) > 1
        ):
            raise Clash(value)
        formula = statement.formula.format(*reads, over=over)
        write = statement.write
        places = [(reads[it.read], it.size, it.stride) for it in write.lookups]
        target = self._inner(value, write, self._moving(write, variables) + places)
        if value not in self._stored:
            target = [bounded.get(it, it) for it in target]
            if value.type == "i64" or (value.rounds and value.type != "bool"):
                formula = f"{value.type}({formula})"
            elif value.type in FLOATS and not formula.startswith(("f32(", "sum(")) and not reads:
                formula = f"f32({formula})"
        return f"{self._names[value]}[{', '.join(target)}] {'+=' if places else '='} {formula}"

    @staticmethod
    def _moving(access: Access, variables: Sequence[Variable]) -> list[tuple[str, Size, Size]]:
        """The name, extent and stride of each variable that an access moves with."""
        return [
            (name, extent, tidy(access.strides[loop] * stride))
            for name, extent, loop, stride in variables
            if access.strides[loop] != 0
        ]

    def _inner(
        self, value: Value, access: Access, moving: list[tuple[str, Size, Size]]
    ) -> list[str]:
        try:
            strides = [(name, stride) for name, _, stride in moving]
            found = subscripts(self._digits.of_value(value), strides, access.offset)
        except Clash:
            raise Clash(value) from None
        return ["0", *found] if value in self._stored and (self._fence or not found) else found

    def _read(self, read: Access, moving: list[tuple[str, Size, Size]], earlier: list[str]) -> str:
        text, value = self._text, read.value
        if value is None:
            return self._position(read, moving)
        if read.scalar:
            return f"c{_place_in(text.scalars, (value, read.scalar))}"
        if value in self._names:
            if read.from_memory:
                raise Clash(value)
            return f"{self._names[value]}[{', '.join(self._inner(value, read, moving))}]"
        axes = moving + [(earlier[it.read], it.size, it.stride) for it in read.lookups]
        if value.count and all(it.is_window for it in read.lookups):
            with suppress(Clash):
                cuts = whole(value.count)
                for _, extent, stride in axes:
                    cuts = with_cut(with_cut(cuts, stride), tidy(stride * extent))
                strides = [(name, stride) for name, _, stride in axes]
                found = subscripts(cuts, strides, read.offset)
                if all(
                    (name, extent) in zip(found, extents(cuts), strict=True)
                    for name, extent, _ in axes
                ):
                    at = _place_in(text.tensors, Window(value, tuple(extents(cuts))))
                    return f"x{at}[{', '.join(found) or 0}]"
        axes.sort(key=lambda it: -hint(it[2]))
        window = Window(
            value, tuple(it[1] for it in axes), tuple(it[2] for it in axes), read.offset
        )
        return f"x{_place_in(text.tensors, window)}[{', '.join(it[0] for it in axes)}]"

    def _position(self, read: Access, moving: list[tuple[str, Size, Size]]) -> str:
        """It is counted in 32 bits only where it surely fits."""
        is_small = type(read.offset) is int and abs(read.offset) < 2**30
        terms = [
            f"{'-' * (by == -1)}{name}"
            if is_small and by in (1, -1)
            else f"i64({name}) * {self._number(by)}"
            for name, _, by in moving
        ]
        if read.offset != 0 or not terms:
            terms.append(self._number(read.offset))
        return f"({' + '.join(terms)})"

    def _number(self, size: Size) -> str:
        """One that varies is a scalar, since a size cannot be negative."""
        if type(size) is int:
            return str(size)
        value = self._numbers.setdefault(
            size, Value(self._statements[0][0].node, f"({in_python(size)})")
        )
        return f"c{_place_in(self._text.scalars, (value, 'i64'))}"


def _place_in(items: list[Any], item: object) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


def write(body: Sequence[Value], stored: Collection[Value], fenced: bool = True) -> Text:
    """`body` is in order. Raises Clash with a value of it that must go through memory instead.

    If `fenced`, each result has a leading digit of 1, which its readers lack. So kgen does not fuse
    the op with those that a run calls after it.
    """
    return _Writer(body, stored, fenced).finish()
