"""torch's elementwise operators as formulas. The fields are the names in their schemas."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .sizes import Unsupported

FLOATS = ("f32", "f16", "bf16")
_TRUNCATED = "where({self} < 0, -floor(-{self}), floor({self}))"
_POWERS = {
    1: "{self}",
    2: "square({self})",
    3: "square({self}) * {self}",
    0.5: "sqrt({self})",
    -0.5: "rsqrt({self})",
    -1: "1 / {self}",
    -2: "1 / square({self})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = "abs relu sqrt rsqrt exp exp2 log log1p sin cos tanh erf sigmoid silu"

Arguments = dict[str, Any]


def _is(argument: Any, number: float) -> bool:
    return isinstance(argument, int | float) and argument == number


def _scaled(sign: str, first: str, second: str) -> Callable[[Arguments, str], str]:
    def formula(given: Arguments, _: str) -> str:
        factor = "" if _is(given["alpha"], 1) else "{alpha} * "
        return f"{{{first}}} {sign} {factor}{{{second}}}"

    return formula


def _divided(given: Arguments, kind: str) -> str:
    mode = given.get("rounding_mode")
    if mode is None:
        return "{self}" if _is(given["other"], 1) else "{self} / {other}"
    return _on_integers("{self} // {other}" if mode == "floor" else "")(given, kind)


def _on_integers(formula: str) -> Callable[[Arguments, str], str]:
    return lambda _, kind: "" if kind in FLOATS else formula


def _on_floats(formula: str, otherwise: str = "{self}") -> Callable[[Arguments, str], str]:
    return lambda _, kind: formula if kind in FLOATS else otherwise


def _power(given: Arguments, kind: str) -> str:
    exponent = given["exponent"]
    if isinstance(exponent, int | float) and exponent in (_POWERS if kind in FLOATS else (1, 2, 3)):
        return _POWERS[exponent]
    return "pow({self}, {exponent})" if kind in FLOATS else ""


def _clamped(given: Arguments, _: str) -> str:
    low = "{self}" if given.get("min") is None else "maximum({self}, {min})"
    return low if given.get("max") is None else f"minimum({low}, {{max}})"


def _converted(given: Arguments, kind: str) -> str:
    name = next(name for name in ("src", "a", "self") if name in given)
    source, formula = given[name].meta["val"].dtype, "{self}"
    # The language rounds to the nearest integer, and saturates. torch truncates, and wraps.
    if source.is_floating_point and kind in ("i32", "i64"):
        formula = _TRUNCATED
    elif source.itemsize == 8 and kind == "i32":
        formula = f"(({{self}} + {2**31}) & {2**32 - 1}) - {2**31}"
    return formula.replace("self", name)


# An empty formula is one that the language lacks. A function also takes the result's type.
FORMULAS: dict[str, str | Callable[[Arguments, str], str]] = {
    **{name: f"{name}({{self}})" for name in _FUNCTIONS.split()},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    **{
        form.format(name): number
        for name, number in {"zeros": "0", "ones": "1", "full": "{fill_value}"}.items()
        for form in ("{}", "{}_like", "new_{}")
    },
    **dict.fromkeys(("_to_copy", "convert_element_type", "copy", "clone"), _converted),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamped),
    "add": _scaled("+", "self", "other"),
    "sub": _scaled("-", "self", "other"),
    "rsub": _scaled("-", "other", "self"),
    "mul": lambda given, _: "{self}" if _is(given["other"], 1) else "{self} * {other}",
    "div": _divided,
    "floor_divide": _on_integers("{self} // {other}"),
    "remainder": _on_integers("{self} % {other}"),
    "pow": _power,
    "neg": "-{self}",
    "reciprocal": "1 / {self}",
    "log2": f"log({{self}}) * {1 / math.log(2)}",
    "sign": "({self} > 0) - ({self} < 0)",
    "sgn": "({self} > 0) - ({self} < 0)",
    "floor": _on_floats("floor({self})"),
    "ceil": _on_floats("-floor(-{self})"),
    "trunc": _on_floats(_TRUNCATED),
    "round": lambda given, kind: "round({self})" * (kind in FLOATS and "decimals" not in given),
    "gelu": lambda given, _: f"gelu{'_tanh' * (given['approximate'] == 'tanh')}({{self}})",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "where": "where({condition}, {self}, {other})",
    "masked_fill": "where({mask}, {value}, {self})",
    "fill": "{value}",
    "scalar_tensor": "{s}",
    "isnan": "{self} != {self}",
    "isinf": "abs(f32({self})) == inf",
    "logical_not": "not {self}",
    "logical_and": "{self} and {other}",
    "logical_or": "{self} or {other}",
    "logical_xor": "({self} != 0) != ({other} != 0)",
    "bitwise_not": lambda _, kind: "not {self}" if kind == "bool" else "-1 - {self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
}
COMPARISONS = frozenset(_COMPARISONS)
CONVERSIONS = frozenset(name for name, it in FORMULAS.items() if it is _converted)
# The operands of these keep their own types.
UNPROMOTED = CONVERSIONS | {name for name in FORMULAS if name.startswith(("logical_", "is"))}

_JUMPS = re.compile(r"[<>=!]=?|floor|round|argm|\b(not|and|or)\b")
_COSTLY = re.compile(r"/|\b(r?sqrt|exp2?|log|log1p|pow|sin|cos|tanh|erf|sigmoid|silu|gelu\w*)\(")


def jumps(formula: str) -> bool:
    """Whether a rounding error in an operand can change the result by a whole step."""
    return bool(_JUMPS.search(formula))


def is_costly(formula: str) -> bool:
    return bool(_COSTLY.search(formula))


def literal(number: Any, kind: str) -> str:
    """A Python number, as an operand of arithmetic in this type."""
    if not isinstance(number, int | float):
        raise Unsupported(f"it has an argument of type {type(number).__name__}")
    if kind == "bool":
        return str(int(bool(number)))
    if kind not in FLOATS:
        if not math.isfinite(number):
            raise Unsupported(f"{number} is no integer")
        return f"({int(number)})" if number < 0 else str(int(number))
    if math.isnan(number):
        return "(inf - inf)"
    with np.errstate(over="ignore"):
        text = str(np.float32(number))
    return f"({text})" if text.startswith("-") else text
