"""Ops as JSON, for pickles and traced programs."""

import json
from typing import Any

from . import _core

# Of the forms that end up in traced programs and pickles. python/src/Xla.cpp has it too.
FORMAT_VERSION = 1


def describe(op: _core.Op) -> dict[str, Any]:
    """All that another process needs to make the op again, but for its options."""
    names, wrt, saved = [name for name, *_ in op._parameters], [], []
    if op._name.endswith(".vjp"):
        wrt = [name.removesuffix(".grad") for name in op._results]
        saved = names[max(place for place, name in enumerate(names) if "." in name) + 1 :]
    return {"text": op._text.decode(), "wrt": wrt, "saved": saved}


def form_of(op: _core.Op, **more: Any) -> str:
    """The op and its options as JSON, with what else a traced call needs."""
    fields = {"version": FORMAT_VERSION, "op": describe(op), "options": op._own_options()}
    return json.dumps(fields | more)


def fields_of(form: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(form)
    if fields.get("version") != FORMAT_VERSION:
        raise ValueError("this op was saved by another version of kgen; trace or pickle it again")
    return fields
