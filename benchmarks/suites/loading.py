"""Ops from `.kg` files, loaded once and only by the suites that need them."""

import functools
from pathlib import Path
from typing import Any

import kgen


@functools.cache
def load(path: Path) -> Any:
    return kgen.load(path)


def library(name: str) -> Any:
    """The ops of one file of kgen's own library."""
    return load(Path(kgen.__file__).parent / "library" / f"{name}.kg")
