"""The arguments that a command line describes."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dtypes import FRAMEWORK_NAMES, INTEGER_TYPES, numpy_type, type_name
from .._op import Op, choose, load
from .._spec import spec


def add_call_flags(add: Callable[..., Any]) -> None:
    """The flags that say which op of a file to call, and with what."""
    add("--op", metavar="NAME", help="default: the last op in the file")
    for flag, form, summary in [
        ("--size", "B=4,S=32x32", "sizes; x joins the axes of a * size"),
        ("--type", "T=f16", "type variables; the default is f16"),
        ("--input", "NAME=VALUE", "a tensor's .npy file, a scalar or a function"),
    ]:
        add(flag, action="append", default=[], metavar=form, help=summary)


def read_call(args: argparse.Namespace) -> tuple[Op, "Inputs"]:
    """What `args.file` and those flags describe."""
    op = choose(vars(load(args.file)), args.op)
    return op, Inputs(op, args.size, args.type, args.input)


def assignments(flag: str, words: list[str], split: bool = True) -> dict[str, str]:
    """The NAME=VALUE pairs of a repeated flag. `split` lets commas join several in one word."""
    pairs: dict[str, str] = {}
    for word in words:
        for item in word.split(",") if split else [word]:
            name, _, value = (part.strip() for part in item.partition("="))
            if not name or not value:
                raise ValueError(f"{flag} takes NAME=VALUE, not '{item}'")
            if pairs.get(name, value) != value:
                clash = f"{flag} gives {name} as {pairs[name]} and {value}"
                print(f"kgen: {clash}; only the last counts", file=sys.stderr)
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


def _converted(name: str, array: Any, wanted: str | None) -> Any:
    """A file's values in this machine's byte order, and in the type `wanted` if there is one."""
    native = (
        np.dtype(np.float32) if array.dtype.name == "float64" else array.dtype.newbyteorder("=")
    )
    dtype = numpy_type(wanted) if wanted else native
    if array.dtype.kind == "V" and not array.dtype.names and array.itemsize == dtype.itemsize:
        if not wanted:
            raise ValueError(f"--input: the file of {name} does not say its type; give --type")
        return array.view(dtype)  # how NumPy saves ml_dtypes' arrays
    if array.dtype.kind not in "biuf":
        raise ValueError(f"--input: the file of {name} holds {array.dtype}, not real numbers")
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "iub" and (lost := array[converted != array]).size:
        raise ValueError(f"--input: {name} is {wanted}, which cannot hold {lost[0]}")
    return converted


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
        declared = dict(zip(kinds, op._types, strict=False))
        for name, array in self._files.items():
            stated = variables.get(declared[name]) or declared[name]
            made = self._made.pop(name, None)
            wanted = made[1] if made else stated if stated in FRAMEWORK_NAMES else None
            self._files[name] = _converted(name, array, wanted)

    def specs(self) -> dict[str, Any]:
        return {name: spec(*it) for name, it in self._made.items()} | self._files

    def arrays(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        # Integers may be subscripts, so they stay below every size.
        sizes = [size for shape, _ in self._made.values() for size in shape if size > 1]

        def random(shape: tuple[int, ...], name: str) -> Any:
            if name in INTEGER_TYPES:
                values: Any = rng.integers(0, 2 if name == "bool" else min([*sizes, 100]), shape)
            else:
                values = rng.standard_normal(shape, np.float32)
            return np.asarray(values).astype(numpy_type(name))

        return {name: random(*it) for name, it in self._made.items()} | self._files
