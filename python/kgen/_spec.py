"""Stand-ins for arrays, to compile with."""

import operator
from collections.abc import Iterable

from ._dtypes import type_name


class Spec:
    """An array's shape, element type and strides, with no data."""

    def __init__(
        self, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...], address: int = 0
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.strides = strides
        # Only its alignment counts.
        self._address = address

    def __repr__(self) -> str:
        return f"kgen.spec({self.shape}, {self.dtype!r}, strides={self.strides})"


def _integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"'{name}' must be a sequence of integers, not {values!r}") from None
    if any(abs(number) >= 2**63 for number in numbers):
        raise ValueError(f"'{name}' does not fit in 64 bits: {numbers}")
    return numbers


def spec(shape: Iterable[int], dtype: object, strides: Iterable[int] | None = None) -> Spec:
    """Describes an aligned array to `compile`. Strides count elements; the default is row-major."""
    shape = _integers("shape", shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"'shape' has a negative size: {shape}")
    if strides is None:
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    strides = _integers("strides", strides)
    if len(strides) != len(shape):
        raise ValueError(f"'shape' has {len(shape)} axes, but 'strides' has {len(strides)}")
    return Spec(shape, type_name(dtype), strides)
