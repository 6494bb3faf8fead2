"""How far a result is from a trusted one, and how far it may be."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._dtypes import INTEGER_TYPES, find_type, type_name

_TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}
_FP8_TOLERANCE = 0.125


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
    if name in INTEGER_TYPES:
        return 0.0
    bounds = [_TOLERANCES.get(find_type(array.dtype) or "", 0.0) for array in inputs]
    return max([_TOLERANCES.get(name, _FP8_TOLERANCE), *bounds])
