"""Random chains of GEMMs: attention's relatives, with masks, ranges, layouts and schedules."""

import ml_dtypes
import numpy as np
from checking import as_tuple

import kgen

from .mirror import Mirror

TARGETS = ["sm_90"] * 5 + ["sm_80", "sm_80", "sm_75", "gfx942", "gfx950", "gfx1201", "gfx1100"]
SCORES = [
    "{} * rsqrt(D)",
    "{} / sqrt(D)",
    "5 * tanh({} * 0.05)",
    "{} * 0.1 + bias[r, i, j]",
    "{} * 0.1 - 0.05 * abs(i - j) * (r + 1)",
]
CONDITIONS = [
    "j <= i",
    "j <= i + L - S",
    "i - j < n",
    "j > i - n",
    "abs(j - i) < n",
    "j < n",
    "j >= edge[b, i]",
    "j < edge[b, i] + 40",
    "i < n",
    "j == i",
    "j // 16 <= i // 24",
    "3 * j > 2 * i - n",
    "where(i < n, j < n, j // 8 >= edge[b, i] // 8)",
    "j % 3 != 1",
    "bias[r, i, j] > -1",
]
RANGES = ["j"] * 4 + ["j <= i", "j < count[b]", "n <= j < count[b]", "edge[b, i] <= j <= i + n"]
EPILOGUES = ["{}", "{}", "{} * sigmoid(gate[b, r, i, e])", "gate[b, r, i, e] + 2 * {}"]
PARAMETERS = """q: T[B, R, S, D], k: T[B, L, D], v: T[B, L, E], bias: T[R, S, L],
    gate: T[B, R, S, E], edge: i32[B, S], count: i64[B], n: i32"""


class ChainTrial:
    """Every element must be within the rounding of the weights and the result of its reference."""

    def __init__(self, seed, device=None):
        """With a device, the arrays are copied to it, and it decides the target."""
        self.rng = rng = np.random.default_rng(seed)
        self.device, drawn = device, self.pick(TARGETS)
        self.target = device.target if device else drawn
        self.dtype = self.pick([np.float16, ml_dtypes.bfloat16])
        self.sizes = {"B": self.pick([1, 2, 3]), "R": self.pick([1, 1, 2, 3])}
        self.sizes |= {name: int(rng.integers(9, 150)) for name in "SL"}
        self.sizes |= {name: self.pick([16, 24, 32, 40, 64, 19]) for name in "DE"}
        self.sizes["S"] = self.pick([1, 64, 260, *[self.sizes["S"]] * 4])
        self.sizes["L"] = self.pick([128, *[self.sizes["L"]] * 3])
        self.config = self.pick([None, None, "BK32", "BM64_BK32_SK1", "SK2", "BM128_BK64_SK1"])
        self.has_gradient = rng.random() < 0.3
        self.text = self.program()

    def __str__(self):
        call = "vjp" if self.has_gradient else self.config
        return f"{self.text}\n{self.target} {self.dtype.__name__} {self.sizes} {call}"

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def condition(self, depth=2):
        if depth == 0 or self.rng.random() < 0.5:
            return self.pick(CONDITIONS)
        form = self.pick(["({} and {})", "({} or {})", "(not ({}) or {})"])
        return form.format(self.condition(depth - 1), self.condition(depth - 1))

    def program(self):
        key = self.pick(["k[b, j, d]"] * 4 + ["T(k[b, j, d] * 0.5 + 0.25)"])
        product = self.pick(["q[b, r, i, d] * {}", "{} * q[b, r, i, d]"]).format(key)
        score = self.pick(SCORES).format(f"sum(d: {product})")
        mask = self.pick(["{0}", "where({1}, {0}, -inf)", "{0} + where({1}, 0, -inf)"])
        keys = self.pick(RANGES)
        z, p, top, total = "z[b, r, i, j]", "p[b, r, i, j]", "top[b, r, i]", "total[b, r, i]"
        lines = [f"{z} = {mask.format(score, self.condition())}"]
        if self.rng.random() < 0.2:
            lines += [f"{p} = sigmoid({z})", f"{top} = 0.5 * q[b, r, i, 0]"]
        else:
            lines += [f"{top} = maximum(max({keys}: {z}), -1e4)", f"{p} = exp({z} - {top})"]
        lines.append(f"{total} = sum({keys}: {p}) + 1e-3")
        mean = self.pick(
            [
                f"sum({keys}: T({p}) * v[b, j, e]) / {total}",
                f"sum({keys}: v[b, j, e] * T({p} / {total}))",
            ]
        )
        lines.append(f"o[b, r, i, e] = {self.pick(EPILOGUES).format(mean)}")
        results = "o: T[B, R, S, E]"
        if not self.has_gradient and self.rng.random() < 0.3:
            results += ", lse: f32[B, R, S]"
            lines.append(f"lse[b, r, i] = log({total}) + {top}")
        dynamic = self.pick(["", "dynamic(B, S, L)"])
        body = "\n  ".join(lines)
        return f"op chain({PARAMETERS}) -> ({results}) {dynamic} {{\n  {body}\n}}"

    def floats(self, axes):
        """In any order of axes, but mostly with the last one contiguous."""
        order = [*self.rng.permutation(len(axes) - 1), len(axes) - 1]
        order = self.pick([order] * 9 + [order[::-1]])
        stored = self.rng.standard_normal([self.sizes[axes[at]] for at in order])
        return stored.astype(self.dtype).transpose(np.argsort(order))

    def run(self):
        batch, queries, keys = (self.sizes[name] for name in "BSL")
        arguments = [self.floats(axes) for axes in ("BRSD", "BLD", "BLE", "RSL", "BRSE")]
        arguments.append(np.sort(self.rng.integers(-3, keys + 3, (batch, queries)), 1).astype("i4"))
        arguments += [self.rng.integers(-1, keys + 9, batch), int(self.rng.integers(0, 70))]
        op = kgen.jit(self.text).with_options(target=None if self.device else f"emu:{self.target}")
        if self.has_gradient:
            op, keywords = op.vjp, {"wrt": ["q", "k", "v"]}
            arguments.append(self.floats("BRSE"))
        else:
            op, keywords = self.configured(op, self.placed(arguments)), {}
        found, wanted = (
            op(*self.placed(arguments), **keywords),
            op.reference(*arguments, **keywords),
        )
        rounding = float(ml_dtypes.finfo(self.dtype).eps)
        for one, reference in zip(*map(as_tuple, (found, wanted)), strict=True):
            values = (one.numpy() if self.device else one).astype(np.float64)
            largest = max(np.abs(reference).max(), 4 if self.has_gradient else 1)
            np.testing.assert_allclose(values, reference, rtol=0, atol=4 * rounding * largest)

    def placed(self, arguments):
        if not self.device:
            return arguments
        views = [it[...] if isinstance(it, np.ndarray) else it for it in arguments]
        mirror = Mirror(self.device, [it.base for it in views if isinstance(it, np.ndarray)])
        return [mirror.view(it) if isinstance(it, np.ndarray) else it for it in views]

    def configured(self, op, arguments):
        """A chip may refuse the config."""
        try:
            op.with_options(config=self.config).compile(*arguments)
        except ValueError:
            return op
        return op.with_options(config=self.config)
