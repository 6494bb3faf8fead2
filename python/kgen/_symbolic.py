"""Questions about numbers that may be torch's symbols, with no import of torch."""

import sys
from collections.abc import Sequence
from typing import Any


def is_symbolic(number: object) -> bool:
    return type(number).__name__ in ("SymInt", "SymFloat")


def surely(condition: Any) -> bool:
    """False also where only the data can tell, since a tracer cannot branch on that."""
    node = getattr(condition, "node", None)
    if node is None or node.has_hint():
        return bool(condition)
    return bool(
        sys.modules["torch"].fx.experimental.symbolic_shapes.statically_known_true(condition)
    )


def same_shape(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(surely(a == b) for a, b in zip(one, other, strict=True))
