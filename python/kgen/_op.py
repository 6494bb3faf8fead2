"""Ops, and the two ways to get them from `.kg` text."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._dynamo import by_key
from ._fork import cached_property
from ._options import make_options
from ._views import Views
from ._vjp import Vjp

if TYPE_CHECKING:
    from ._tune.search import Tuned

LIBRARY = os.path.join(os.path.dirname(__file__), "library")
# Enough for the parser to see that a file is too long, should it be a checkpoint or endless.
_READ_BYTES = 4 << 20

_keys = map(str, itertools.count())


class Slots:
    """What the frameworks' bridges need to know of an op's parameters and results."""

    def __init__(self, op: _core.Op) -> None:
        self.parameters = [name for name, *_ in op._parameters]
        self.results = op._results
        self.inouts = [place for place, (_, _, inout, _) in enumerate(op._parameters) if inout]
        types, count = op._types, len(self.parameters)
        self.result_types = types[count:]
        groups = ([at for at in range(count) if types[at] == name] for name in set(types) - {""})
        self.same_type = [group for group in groups if len(group) > 1]
        # The results that are kept for the gradient: statistics, which follow the main result.
        self.saved = [at for at, name in enumerate(self.result_types) if at and name == "f32"]


class Op(_core.Op):
    """An operator. Calling it compiles what the arguments need, once, and runs it.

    Parameters go by position or by name. Other keywords give the sizes and types that the
    arguments leave open, and `out` gives the array, or the tuple of arrays, to write results to.
    """

    # The views that it takes of its arguments, and the same op without them.
    _views: Views = ()
    _plain: Op | None = None
    # What a framework that will want gradients calls instead. It has further results to save.
    _training: Op | None = None
    # The op that it is the gradient of.
    _forward: Op | None = None

    def __init__(self, base: _core.Op, options: _core.Options) -> None:
        super().__init__(base, options)
        self._key = next(_keys)
        by_key[self._key] = self
        self._derivatives: dict[tuple[tuple[bool, ...], bool], Op] = {}
        if isinstance(base, Op) and base._views:
            self._views = base._views

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # Only torch.compile comes here. It reads this, where Python goes straight to the runtime.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from ._dynamo.graph import call

            return call(self._key, *arguments, **keywords)
        return super().__call__(*arguments, **keywords)

    def __deepcopy__(self, copies: object) -> Op:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from ._forms import form_of

        return rebuild, (form_of(self),)

    @cached_property
    def _slots(self) -> Slots:
        return Slots(self)

    def _derivative(self, wrt: tuple[str, ...], saved: tuple[str, ...]) -> Op:
        op = Op(self._gradient(wrt, saved), _core.Options())
        op._forward = self
        return op

    def _derivative_for(self, wanted: tuple[bool, ...], saves: bool = True) -> Op:
        """Gives the gradients of these parameters. It may take the results of `Slots.saved`."""
        if (wanted, saves) not in self._derivatives:
            wrt = tuple(itertools.compress(self._slots.parameters, wanted))
            saved = tuple(self._results[at] for at in self._slots.saved if saves)
            self._derivatives[wanted, saves] = self._derivative(wrt, saved)
        return self._derivatives[wanted, saves]

    def _out_keyword(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The keyword for arrays to write results to, unless a parameter has taken its name."""
        return {} if "out" in self._slots.parameters else {"out": arrays}

    def with_options(self, **options: Any) -> Op:
        """The same op with other options; see `kgen.options`."""
        return Op(self, make_options(options))

    def compile(self, /, *arguments: Any, **keywords: Any) -> _core.Plan:
        """Compiles for these arrays or specs, and runs nothing."""
        return self._compile(arguments, keywords)

    def tune(
        self,
        /,
        *arguments: Any,
        exhaustive: bool = False,
        budget: float | None = None,
        **keywords: Any,
    ) -> Tuned:
        """Finds the fastest schedule for such a call, for later ones. It writes no argument."""
        from ._tune.call import tune

        return tune(self, arguments, keywords, exhaustive, budget)

    def reference(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The results as float64 or int64 NumPy arrays, interpreted. It writes no argument."""
        results, _ = self._reference(arguments, keywords)
        if len(results) > 1:
            return tuple(results)
        return results[0] if results else None

    @cached_property
    def vjp(self) -> Vjp:
        """`op.vjp(*inputs, *output_grads, wrt=None, saved=None)` gives the inputs' gradients."""
        return Vjp(self)

    def __repr__(self) -> str:
        names = ", ".join(name for name, *_ in self._parameters)
        return f"<kgen op {self._name}({names}) -> ({', '.join(self._results)})>"


_core.skip_python_call(Op)


def rebuild(form: str) -> Op:
    """The op that `form_of` was given."""
    from ._forms import fields_of

    fields = fields_of(form)
    description = fields["op"]
    op = Op(_core.parse_op_text(description["text"]), make_options(fields["options"]))
    if description["wrt"]:
        return op._derivative(tuple(description["wrt"]), tuple(description["saved"]))
    return op


# Every version of kgen reads and writes this name in pickles.
rebuild.__module__ = "kgen._calls"


@functools.lru_cache(maxsize=1024)
def _with_views(op: Op, views: Views, concrete: bool = True) -> Op:
    viewed = Op(op, _core.Options())
    viewed._views, viewed._plain, viewed._slots = views, op, op._slots
    if concrete:
        named = dict(views)
        viewed._set_views([named.get(name) for name in op._slots.parameters + op._slots.results])
    return viewed


def through(op: Op, views: Views) -> Op:
    """The op, taking these views of its arguments."""
    try:
        return _with_views(op, views) if views else op
    except TypeError:  # A tracer's symbolic sizes. Its own operations will take the views.
        return _with_views.__wrapped__(op, views, False)


class Ops:
    """The ops of a file, as attributes."""

    def __init__(self, ops: dict[str, Op]) -> None:
        self.__dict__.update(ops)

    def __getattr__(self, name: str) -> Op:
        raise AttributeError(_no_such_op(name, vars(self)))

    def __repr__(self) -> str:
        return f"<kgen ops {', '.join(vars(self))}>"


def _no_such_op(name: str, ops: dict[str, Op]) -> str:
    return f"there is no op '{name}'; the program defines {', '.join(ops) or 'none'}"


def _parse(text: bytes, path: str, folders: list[str]) -> dict[str, Op]:
    ops = _core.parse(text, os.fsencode(path), [os.fsencode(each) for each in [*folders, LIBRARY]])
    return {op._name: Op(op, _core.Options()) for op in ops}


def choose(ops: dict[str, Op], name: str | None) -> Op:
    """The op called `name`, or the last."""
    if name is None and not ops:
        raise ValueError("the program defines no op")
    if name is not None and name not in ops:
        raise ValueError(_no_such_op(name, ops))
    return ops[name or list(ops)[-1]]


def jit(source: str, name: str | None = None) -> Op:
    """The last op in `source`, or the one called `name`."""
    if not isinstance(source, str):
        raise TypeError(f"'source' must be the text of a program, not {type(source).__name__}")
    return choose(_parse(source.encode(errors="replace"), "<string>", []), name)


def load(path: str | os.PathLike[str]) -> Ops:
    """The ops of a `.kg` file. Its imports are sought beside it, then in the built-in library."""
    path = os.fsdecode(path)
    with open(path, "rb") as file:
        return Ops(_parse(file.read(_READ_BYTES), path, [os.path.dirname(path) or "."]))
