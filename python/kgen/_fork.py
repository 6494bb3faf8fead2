"""Keeps a forked child from inheriting one of Python's locks from a thread that is in kgen."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

# What a call may import for the first time.
_IMPORTED_LATE = ("kgen", "ml_dtypes", "numpy")

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    def cached_property(function: Callable[..., object]) -> object:
        """Without the lock that all instances share before Python 3.12."""
        made = functools.cached_property(function)
        made.lock = contextlib.nullcontext()
        return made


def _finish_imports() -> None:
    """A module that another thread is importing would stay locked in the child."""
    # Only importlib's own table has the imports that are still looking for their file.
    machinery = vars(importlib)["_bootstrap"]
    done: set[str] = set()
    while names := {
        name
        for name in list(getattr(machinery, "_module_locks", ()))
        if name.partition(".")[0] in _IMPORTED_LATE and name not in done
    }:
        for name in names:
            machinery._lock_unlock_module(name)
        done |= names


os.register_at_fork(before=_finish_imports)
