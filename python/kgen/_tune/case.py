"""One call of an op as plain data, which another process or machine can take up."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol

from .. import _core
from .._dtypes import type_name
from .._spec import Spec


class Tunable(Protocol):
    """What the tuner needs of an op."""

    _name: str
    _text: bytes
    _parameters: list[tuple[str, str, bool, bool]]
    _results: list[str]

    @property
    def _plain(self) -> Tunable | None: ...
    def _out_keyword(self, arrays: list[Any]) -> dict[str, Any]: ...
    def _workload(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], /
    ) -> tuple[_core.Workload, int | None, dict[int, bytes]]: ...
    def _reference(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], /
    ) -> tuple[list[Any], dict[str, Any]]: ...
    def with_options(self, **options: Any) -> Tunable: ...


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int

    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.strides, address=self.alignment)


class Destination(NamedTuple):
    """What compiling needs to know of a device. With only a target, there is no device."""

    target: str
    # Its multiprocessors, and the other figures in which cards of one chip differ.
    card: tuple[int, ...] = ()
    model: str = ""
    compiler: str = ""

    def serves(self, wanted: str | None) -> bool:
        """An AMD device's name may go on with features that `wanted` leaves out."""
        return not wanted or wanted in (self.target, self.target.partition(":")[0])


@dataclasses.dataclass(frozen=True)
class Case:
    # Another process gets a copy, so cases are told apart by its text.
    base: Tunable = dataclasses.field(compare=False)
    text: bytes
    # By slot: the parameters, then the results.
    tensors: list[Tensor | None]
    # Scalars, functions, sizes and types.
    keywords: dict[str, Any]
    options: dict[str, Any]
    # Subscripts and bounds decide how much work a call is, so their values are the caller's.
    integers: dict[int, bytes]
    # How the other inputs are filled.
    fill: str = "randn"
    # What the sets of tensors add up to; None is enough to get past L2.
    rotated_bytes: int | None = None
    # Whether it is a @ b, plus a bias for each row if there is a third input.
    is_gemm: bool = False

    @staticmethod
    def of(
        op: Tunable, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Case, int | None]:
        """Also gives the index of the GPU that the arguments are on."""
        workload, gpu, integers = op._workload(arguments, keywords)
        kinds = {name: kind for name, kind, _, _ in op._parameters}
        plain: dict[str, Any] = {}
        for name, value in (dict(zip(kinds, arguments, strict=False)) | keywords).items():
            if value is None or kinds.get(name, "tensor" if name == "out" else "") == "tensor":
                continue
            if kinds.get(name) == "fn":
                plain[name] = str(value)
            elif hasattr(type(value), "__index__"):
                plain[name] = int(value)
            else:
                plain[name] = float(value) if name in kinds else type_name(value)
        tensors = [it and Tensor(*it) for it in workload.tensors()]
        return Case(op._plain or op, op._text, tensors, plain, workload.options(), integers), gpu

    def with_options(self, **options: Any) -> Case:
        return dataclasses.replace(self, options=self.options | options)

    def op(self) -> Tunable:
        return self.base.with_options(**self.options)

    def workload(self, destination: Destination) -> _core.Workload:
        op = self.op()
        specs = [it and it.spec() for it in self.tensors]
        names = [name for name, *_ in op._parameters]
        given: dict[str, Any] = {name: it for name, it in zip(names, specs, strict=False) if it}
        if not op._name.endswith(".vjp"):  # A gradient takes no `out`.
            given |= op._out_keyword(specs[len(names) :])
        # The options of an enclosing block are in `self.options` already.
        token = _core.block_options.set(_core.Options())
        try:
            workload = op._workload((), given | self.keywords)[0]
        finally:
            _core.block_options.reset(token)
        workload.aim(destination)
        return workload
