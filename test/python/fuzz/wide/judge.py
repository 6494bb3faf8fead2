"""Decides which elements f32 gets right, and holds kgen to those."""

import numpy as np

from .formats import F32

# How many times the worst variation's error kgen may have.
MULTIPLE = 8


class Verdict:
    def __init__(self, name, kind, exact, variations, size=None, allowance=0):
        """`size` is what errors are relative to. Without it they are to the exact result."""
        self.name, self.kind, self.exact = name, kind, exact
        self.worst = np.max([abs(each - exact) for each in variations], axis=0)
        rounding = (16 if kind is F32 else 2) * kind.unit * abs(exact) + 2 * kind.tiny
        self.tolerance = MULTIPLE * self.worst + rounding + allowance
        accurate = self.worst <= kind.accuracy * (abs(exact) if size is None else size) + kind.tiny
        self.finite = accurate & (abs(exact) + self.tolerance < kind.top)
        beyond = [each * np.sign(exact) > 1.1 * kind.top for each in (exact, *variations)]
        # An overflow before the store is f32's failure, and binds kgen to nothing.
        agreed = np.isinf(exact) | np.isfinite(self.worst)
        self.infinite = np.all(beyond, axis=0) & agreed & (size is None)
        self.judged = self.finite | self.infinite

    def demand_one_rounding(self, wanted):
        self.exact, self.tolerance = wanted, np.zeros(wanted.shape)
        self.finite, self.infinite = np.isfinite(wanted), np.isinf(wanted)
        self.judged = self.finite | self.infinite

    def check(self, found):
        wrong = self.finite & ~(abs(found - self.exact) <= self.tolerance)
        wrong |= self.infinite & (found != np.copysign(np.inf, self.exact))
        lines = [
            f"  at {place}: kgen {found[at]:.9g}, float64 {self.exact[at]:.9g},"
            f" f32 within {self.worst[at]:.2g}, allowed {self.tolerance[at]:.2g}"
            for place in np.argwhere(wrong)[:3].tolist()
            for at in [tuple(place)]
        ]
        heading = f"{self.name} is wrong in {wrong.sum()} of {self.judged.sum()} judged elements"
        assert not lines, "\n".join([f"{heading}; places are [m, n, k]", *lines])
