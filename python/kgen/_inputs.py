"""The arguments that a command line describes, and the comparison of results."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._adapters import numpy_type
from ._dtypes import find_type, type_name
from ._op import Op
from ._spec import spec

_TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}
_FP8_TOLERANCE = 0.125


def assignments(flag: str, words: list[str], split: bool = True) -> dict[str, str]:
    """The NAME=VALUE pairs of a repeated flag. `split` lets commas join several in one word."""
    pairs = {}
    for word in words:
        for item in word.split(",") if split else [word]:
            name, _, value = (part.strip() for part in item.partition("="))
            if not name or not value:
                raise ValueError(f"{flag} takes NAME=VALUE, not '{item}'")
            pairs[name] = value
    return pairs


def _extents(name: str, text: str) -> list[int]:
    parts = text.lower().split("x")
    if not all(part.isdecimal() and len(part) < 19 for part in parts):
        raise ValueError(f"--size: {name} must be a whole number, or several joined by x: '{text}'")
    return [int(part) for part in parts]


def _number(name: str, text: str) -> float:
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise ValueError(f"--input: {name} must be a number, not '{text}'") from None


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is not a .npy file of numbers: {error}") from None


def save(path: str, array: Any) -> None:
    """The .npy format has no bf16 or fp8, so those are widened to float32, which is exact."""
    with open(path, "wb") as file:
        np.save(file, array if hasattr(np, array.dtype.name) else array.astype(np.float32))


class Inputs:
    """Tensors come from files, or are made up to fit the sizes and types."""

    def __init__(self, op: Op, sizes: list[str], types: list[str], values: list[str]) -> None:
        extents = {name: _extents(name, it) for name, it in assignments("--size", sizes).items()}
        variables = {name: type_name(it) for name, it in assignments("--type", types).items()}
        kinds = {name: kind for name, kind, _, _ in op._parameters}
        self.keywords: dict[str, Any] = {}
        self._files: dict[str, Any] = {}
        for name, text in assignments("--input", values, split=False).items():
            if name not in kinds:
                raise ValueError(f"--input: {op._name} has no '{name}'; it has {', '.join(kinds)}")
            if kinds[name] == "tensor":
                self._files[name] = _read(text)
            else:
                self.keywords[name] = _number(name, text) if kinds[name] == "scalar" else text

        needed = {name for name, kind, _, spare in op._parameters if kind == "tensor" and not spare}
        self._made: dict[str, tuple[tuple[int, ...], str]] = {}
        if self._files and needed <= self._files.keys():
            self.keywords |= {name: it[0] for name, it in extents.items() if len(it) == 1}
            self.keywords |= variables
        else:
            self._made, keywords = op._example(extents, variables)
            self.keywords |= keywords
        for name, array in self._files.items():
            self._files[name] = self._converted(array, self._made.pop(name, ((), None))[1])

    @staticmethod
    def _converted(array: Any, wanted: str | None) -> Any:
        """A file's values, in the type that the made-up tensors beside it need, if any."""
        if wanted and array.dtype.kind == "V" and array.itemsize == numpy_type(wanted).itemsize:
            return array.view(numpy_type(wanted))  # how NumPy saves ml_dtypes' arrays
        if wanted and array.dtype.kind in "iuf":
            return array.astype(numpy_type(wanted))
        if array.dtype.name == "float64":
            return array.astype(np.float32)
        return array.astype(array.dtype.newbyteorder("="))

    def specs(self) -> dict[str, Any]:
        return {name: spec(*it) for name, it in self._made.items()} | self._files

    def arrays(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        # Integers may be subscripts, so they stay below every size.
        sizes = [size for shape, _ in self._made.values() for size in shape if size > 1]

        def random(shape: tuple[int, ...], name: str) -> Any:
            if name.startswith("i"):
                values: Any = rng.integers(0, min([*sizes, 100]), shape)
            else:
                values = rng.standard_normal(shape, np.float32)
            return np.asarray(values).astype(numpy_type(name))

        return {name: random(*it) for name, it in self._made.items()} | self._files


def relative_error(actual: Any, expected: Any) -> float:
    """In the 2-norm. It is infinite unless the two have the same NaNs and infinities."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = float(np.linalg.norm(actual[finite] - expected[finite]))
    return error and error / max(float(np.linalg.norm(expected[finite])), 1e-300)


def tolerance(result: Any, inputs: Iterable[Any]) -> float:
    """That of the coarsest float type in the call, since an op may round to it on the way."""
    name = type_name(result.dtype)
    if name.startswith("i"):
        return 0.0
    bounds = [_TOLERANCES.get(find_type(array.dtype) or "", 0.0) for array in inputs]
    return max([_TOLERANCES.get(name, _FP8_TOLERANCE), *bounds])
