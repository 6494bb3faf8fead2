"""Tuned results, and the journals from which an unfinished search resumes."""

import contextlib
import dataclasses
import json
import warnings
from typing import Any

from .. import _core
from .._cache.files import TUNED, parse_tuned, publish, shelf
from .farm import Trial


def read_result(key: str) -> dict[str, Any] | None:
    try:
        return parse_tuned((shelf(TUNED) / f"{key}.json").read_bytes())
    except (OSError, ValueError):
        return None


def write_result(key: str, **fields: Any) -> None:
    text = json.dumps({"format": 1, "key": key, **fields}, indent=2) + "\n"
    try:
        publish(shelf(TUNED) / f"{key}.json", text.encode())
    except (OSError, ValueError) as error:
        warnings.warn(f"kgen: the tuned result is not kept: {error}", RuntimeWarning, stacklevel=1)
    _core.forget_plans()


class Journal:
    """A header, then a line for each trial. Without one, a search only starts over."""

    def __init__(self, key: str, conditions: str) -> None:
        header = json.dumps({"format": 1, "build": _core.build_id(), "conditions": conditions})
        self._name = f"{key}.trials"
        self.trials: list[Trial] = []
        lines = [header]
        # A killed run may have left half a line.
        with contextlib.suppress(OSError, ValueError, TypeError):
            first, *rest = (shelf(TUNED) / self._name).read_text().splitlines()
            for line in rest if first == header else []:
                self.trials.append(Trial(**json.loads(line)))
                lines.append(line)
        with contextlib.suppress(OSError, ValueError):
            publish(shelf(TUNED) / self._name, "".join(f"{it}\n" for it in lines).encode())

    def add(self, trial: Trial) -> None:
        with contextlib.suppress(OSError, ValueError), open(shelf(TUNED) / self._name, "a") as file:
            file.write(json.dumps(dataclasses.asdict(trial)) + "\n")

    def remove(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            (shelf(TUNED) / self._name).unlink()
