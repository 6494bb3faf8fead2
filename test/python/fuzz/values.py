"""Expressions that know how large they can be, and how far a right kernel can be from them.

Inputs are small whole numbers, so most values are exact in f32 in any order of summation, and must
match the reference bit for bit. Only those may decide a condition, an argmax or a subscript. The
others carry a worst-case bound on their error. No value is infinite, but any float may be NaN.
"""

from dataclasses import dataclass, replace

# For each type: up to where it holds every whole number, and the relative error of a rounding.
TYPES = {
    "f32": (2**24, 2**-24),
    "f16": (2**11, 2**-11),
    "bf16": (2**8, 2**-8),
    "f8e4m3": (16, 2**-4),
    "f8e4m3fnuz": (16, 2**-4),
    "i8": (127, 0),
    "u8": (255, 0),
    "bool": (1, 0),
    "i32": (2**24, 0),
    "i64": (2**24, 0),
}
INTEGERS = ("i8", "u8", "bool", "i32", "i64")
ULP = 2**-23
# Functions with a slope under 1.2, and whether they stay within 1.
SMOOTH = {"tanh": True, "sigmoid": True, "erf": True, "silu": False, "gelu": False}


@dataclass(frozen=True)
class Value:
    text: str
    size: float
    integer: bool = False
    error: float = 0
    # The variables that it uses as subscripts, and so gives an extent.
    bound: frozenset = frozenset()

    @property
    def exact(self):
        return self.error == 0


def clamp(x, most):
    if x.size <= most:
        return x
    return replace(x, text=f"maximum(minimum({x.text}, {most}), -{most})", size=most)


def join(text, size, error, *parts):
    inexact = any(not part.exact for part in parts)
    return Value(
        text,
        size,
        all(part.integer for part in parts),
        error + inexact * ULP * (size + error),
        frozenset().union(*(part.bound for part in parts)),
    )


def binary(name, a, b):
    if name == "*":
        a, b = clamp(a, 200), clamp(b, 200)
        error = a.size * b.error + b.size * a.error + a.error * b.error
        return join(f"({a.text} * {b.text})", a.size * b.size, error, a, b)
    a, b = clamp(a, 30000), clamp(b, 30000)
    if name in "+-":
        return join(f"({a.text} {name} {b.text})", a.size + b.size, a.error + b.error, a, b)
    return join(f"{name}({a.text}, {b.text})", max(a.size, b.size), max(a.error, b.error), a, b)


def on_integers(name, a, b):
    """Both are exact."""
    a, b = (cast("i32", clamp(it, 1000)) for it in (a, b))
    if name == "<<":
        return join(f"({a.text} << {b.text} % 5 - 1)", 8 * a.size, 0, a, b)
    return join(f"({a.text} {name} {b.text})", 2 * max(a.size, b.size), 0, a, b)


def step(name, x):
    """`x` is exact, and so is a quarter of it."""
    x = clamp(x, 30000)
    if name == "e2m1":
        return Value(f"(2 * e2m1(i32({x.text})))", 12, False, 0, x.bound)
    return Value(f"{name}({x.text} * 0.25)", x.size + 1, name == "isnan", 0, x.bound)


def where(test, left, right, a, b):
    """`test` is a format for two exact values."""
    text = f"where({test.format(left.text, right.text)}, {a.text}, {b.text})"
    chosen = join(text, max(a.size, b.size), max(a.error, b.error), a, b)
    return replace(chosen, bound=chosen.bound | left.bound | right.bound)


def smooth(name, x):
    """The allowance is for the fast forms too."""
    x = clamp(x, 100)
    if name in SMOOTH:
        text, size, slope = f"{name}({x.text})", 1 if SMOOTH[name] else max(x.size, 1), 1.2
    elif name in ("sin", "cos"):
        text, size, slope = f"{name}({x.text})", 1, 1
    else:
        forms = {"exp": "exp(-abs({}))", "rsqrt": "rsqrt(1 + abs({}))", "/": "(1 / (1 + abs({})))"}
        forms |= {"exp2": "exp2(-abs({}))", "log1p": "log1p(1 / (1 + abs({})))"}
        text, size, slope = forms[name].format(x.text), 1, 1
    return Value(text, size, False, slope * x.error + 4 * ULP * (8 + x.size), x.bound)


def cast(kind, x):
    """An inexact value may round the other way, so it suits only the wider floats."""
    x = clamp(x, 30000)
    rounding = TYPES[kind][1]
    error = 0 if x.exact else x.error + 2 * rounding * (x.size + x.error) + 2**-24
    size = x.size if x.exact and x.size <= TYPES[kind][0] else x.size * (1 + rounding)
    size = max(size, kind == "bool")
    return Value(f"{kind}({x.text})", size, kind in INTEGERS, error, x.bound)


def stored(kind, x):
    """`x`, such that a tensor of that type reads it back as the reference does."""
    if (
        x.exact
        and x.size <= TYPES[kind][0]
        and x.integer == (kind[0] == "i")
        and kind not in ("u8", "bool")
    ):
        return x
    if x.exact:
        return cast(kind, x)
    return replace(cast(kind, x), text=clamp(x, 30000).text)


def reduce(name, header, variables, count, may_be_empty, x):
    x = clamp(x, 2**22 // max(count, 1) if name == "sum" else 300)
    size, error, integer = x.size, x.error, x.integer
    if name == "sum":
        size, error = count * size, count * (error + (not x.exact) * count * ULP * size)
    elif name == "mean":
        error, integer = error + (count + 32) * ULP * 2 * (size + 1), False
    elif name == "var":
        error = 4 * (size + error) * error + (count + 32) * ULP * 8 * (size + 1) ** 2
        size, integer = size**2, False
    elif name == "logsumexp":
        size, integer = size + 12, False
        error += (count + 32) * ULP * 2 * (size + 1)
    elif name in ("argmax", "argmin"):
        size, integer = count, True
    result = Value(f"{name}({header}: {x.text})", size, integer, error, x.bound - set(variables))
    if name in ("max", "min", "logsumexp") and may_be_empty:
        return clamp(replace(result, size=float("inf")), int(size) + 1)
    return result
