"""The options of a call."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from . import _core

_KINDS = {
    "target": str,
    "config": str,
    "tf32": bool,
    "batch_invariant": bool,
    "fp8_fast_accumulate": bool,
    "sm_margin": int,
}


def make_options(given: dict[str, Any]) -> _core.Options:
    """Checks the keywords of `options` or `with_options`. None leaves an option as it was."""
    for name, value in given.items():
        if name not in _KINDS:
            raise TypeError(f"unknown option '{name}'; the options are {', '.join(_KINDS)}")
        if value is not None and not isinstance(value, _KINDS[name]):
            wanted, found = _KINDS[name].__name__, type(value).__name__
            raise TypeError(f"the option '{name}' must be of type {wanted}, not {found}")
        if isinstance(value, int) and abs(value) >= 2**31:
            raise ValueError(f"the option '{name}' is out of range: {value}")
    return _core.Options(**given)


def wanted_target(given: str | None) -> str:
    """The target that an option or else the environment asks for, or nothing."""
    return given or os.environ.get("KGEN_TARGET", "")


@contextlib.contextmanager
def options(**given: Any) -> Iterator[None]:
    """Sets options for every call that this thread or task makes inside the block.

    They are target, config, tf32, batch_invariant, fp8_fast_accumulate and sm_margin. An inner
    block overrides an outer one, and an op's `with_options` overrides both.
    """
    outer = _core.block_options.get(_core.Options())
    token = _core.block_options.set(make_options(given).over(outer))
    try:
        yield
    finally:
        _core.block_options.reset(token)
