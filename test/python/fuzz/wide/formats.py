"""The float types: their ranges, and rounding to them."""

from typing import NamedTuple

import numpy as np


class Format(NamedTuple):
    bits: int
    # The least subnormal and the largest finite value.
    tiny: float
    top: float
    # The relative error of a result that counts as accurate, from docs/numerics.md.
    accuracy: float

    @property
    def unit(self):
        """The relative error of a rounding."""
        return 2.0**-self.bits

    def round(self, x):
        """To nearest even, in one step: a long double holds every i64 and every float64."""
        x = np.asarray(x, np.longdouble)
        spacing = np.maximum(np.ldexp(np.longdouble(1), np.frexp(x)[1] - self.bits), self.tiny)
        x = np.rint(x / spacing) * spacing
        return np.where(abs(x) > self.top, np.copysign(np.inf, x), x).astype(np.float64)


F32 = Format(24, 2.0**-149, (2 - 2.0**-23) * 2.0**127, 1e-5)
FORMATS = {
    "f32": F32,
    "f16": Format(11, 2.0**-24, 65504.0, 1e-3),
    "bf16": Format(8, 2.0**-133, (2 - 2.0**-7) * 2.0**127, 8e-3),
}
