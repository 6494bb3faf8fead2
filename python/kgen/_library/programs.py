"""The ops of library/, and the variants of them that no one signature can state."""

import functools
import re

from .. import _op
from .._views import Views


@functools.cache
def file(name: str) -> _op.Ops:
    return _op.load(f"{_op.LIBRARY}/{name}.kg")


@functools.lru_cache(maxsize=256)
def parsed(program: str) -> _op.Op:
    return _op.jit(program)


@functools.cache
def _with_margin(file_name: str, name: str, sm_margin: int) -> _op.Op:
    op: _op.Op = getattr(file(file_name), name).with_options(sm_margin=sm_margin or None)
    if hasattr(file(file_name), f"{name}_stats"):
        op._training = _with_margin(file_name, f"{name}_stats", sm_margin)
    return op


def find(
    file_name: str, name: str, sm_margin: int = 0, views: Views = (), program: str | None = None
) -> _op.Op:
    """`program` is the text of a variant, to take in place of the file's op."""
    op = _with_margin(file_name, name, sm_margin) if program is None else parsed(program)
    return _op.through(op, views) if views else op


def source_of(file_name: str, name: str) -> str:
    """The op's own definition, without those that it calls."""
    text: str = getattr(file(file_name), name)._text.decode()
    return text[text.rindex(f"op {name}(") :]


def _several(prefix: str, count: int) -> str:
    return ", ".join(f"{prefix}{place}" for place in range(count))


@functools.cache
def with_long_rows(name: str, count: int) -> str:
    """An op of rows.kg, for rows that span the last `count` axes."""
    source = re.sub(r"\b[Nn]\b", lambda it: _several(it[0], count), source_of("rows", name))
    return f"import rows\n{source}"


@functools.cache
def with_inner_axes(name: str, count: int) -> str:
    """An op of rows.kg, for tensors that all have `count` more axes after the row's."""
    head, body = source_of("rows", name).split("{", 1)
    sizes, variables = _several("I", count), _several("i", count)
    head = head.replace("]", f", {sizes}]").replace("dynamic(", f"dynamic({sizes}, ")
    return f"import rows\n{head}{{{body.replace(']', f', {variables}]')}"
