"""A progress bar, drawn only on a terminal."""

from __future__ import annotations

import shutil
import sys

from .farm import Trial

_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


class Bar:
    def __init__(self, title: str) -> None:
        self._title, self._drawn = title, ""

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._drawn:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def show(self, done: int, total: int, best: Trial | None) -> None:
        filled = _WIDTH * done // max(total, 1)
        line = f"{self._title} [{'#' * filled:.<{_WIDTH}}] {done}/{total}"
        if best and best.seconds is not None:
            line += f" {best.seconds * 1e6:.2f} us {best.config}"
        if line != self._drawn and sys.stderr and sys.stderr.isatty():
            self._drawn = line
            room = shutil.get_terminal_size().columns - 1
            print(_ERASE_LINE + line[:room], end="", file=sys.stderr, flush=True)
