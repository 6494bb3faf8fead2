"""Reads Hugging Face's dict of RoPE parameters, to the values that transformers gets from it."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from .._symbolic import is_symbolic
from .arguments import whole_number

DEFAULT_THETA = 1e4
_CONTEXT, _LIMIT = "original_max_position_embeddings", "max_position_embeddings"
_RENAMED = {"mrope": "default", "su": "longrope"}
# Any kind may have these. `llama_4_scaling_beta` is for attention, which scales its queries by it.
_COMMON = (
    *("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved"),
    *(_CONTEXT, _LIMIT, "llama_4_scaling_beta"),
)
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", "alpha"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor",),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}
_OF_SOME_KIND = {key for keys in _KEYS.values() for key in keys}


class Frequencies(NamedTuple):
    # The arguments of that name of the ops that take theta.
    theta: float
    scaling: str = "scaling_default"
    factor: float = 1.0
    low: float = 0.0
    high: float = 1.0
    gain: float = 1.0
    # What those cannot state, in the language: the final frequency of pair `i`, from the one that
    # they give, `w`, and from `length`, which is the call's largest position plus 1.
    stretch: str = "w"


def _number(name: str, value: Any) -> float:
    if not isinstance(value, float | Real) and not is_symbolic(value):
        raise TypeError(f"'{name}' must be a number, not {type(value).__name__}")
    if not math.isfinite(float(value)):
        raise ValueError(f"'{name}' must be finite, not {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, float | Real) and not 0 < float(value) < math.inf:
        raise ValueError(f"'{name}' must be positive and finite, not {value}")
    return _number(name, value)


def lookup(values: Sequence[object], index: str, start: int = 0) -> str:
    """`values[index]` in the language, as a binary search that a constant index folds away."""
    if all(it == values[0] for it in values):
        return str(values[0])
    half = len(values) // 2
    below, above = lookup(values[:half], index, start), lookup(values[half:], index, start + half)
    return f"where({index} < {start + half}, {below}, {above})"


def _kind_of(given: dict[str, Any]) -> str:
    """Takes the keys that name it out of `given`."""
    for key, value in given.items():
        if isinstance(value, Mapping):
            raise ValueError(
                f"'scaling' has a dict for each kind of layer; pass one, such as scaling[{key!r}]"
            )
    older = given.pop("type", None if given.keys() & _OF_SOME_KIND else "default")
    kind = given.pop("rope_type", older)
    if kind == "axial":
        raise ValueError("axial RoPE differs from model to model; pass its 'cos' and 'sin'")
    if not isinstance(kind, str) or _RENAMED.get(kind, kind) not in _KEYS:
        kinds = ", ".join(_KEYS)
        raise ValueError(f"the 'rope_type' of 'scaling' must be one of {kinds}, not {kind!r}")
    return _RENAMED.get(kind, kind)


class Scaling:
    """The dict, for a head of `head` elements. `theta` and `width` are the call's own."""

    def __init__(
        self, scaling: Mapping[str, Any], theta: Any, head: int, width: int | None
    ) -> None:
        self._given = given = {key: value for key, value in scaling.items() if value is not None}
        self._kind = kind = _kind_of(given)
        # transformers passes over the keys of other kinds, and published models have some.
        for key in given.keys() - _OF_SOME_KIND - set(_COMMON):
            keys = ", ".join(("rope_type", *_KEYS[kind], *_COMMON))
            raise ValueError(f"{kind} scaling has no key {key!r}; its keys are {keys}")

        theta = positive("theta", theta)
        self._theta = self._positive("rope_theta", theta)
        if theta not in (DEFAULT_THETA, self._theta):
            raise ValueError(
                f"'theta' is {theta}, but 'scaling' has a 'rope_theta' of {self._theta}"
            )

        self._share = _number("partial_rotary_factor", given.get("partial_rotary_factor", 1))
        if not 0 <= self._share <= 1:
            raise ValueError(f"'partial_rotary_factor' must be from 0 to 1, not {self._share}")
        # The number of elements that rotate, and the one that divides the exponents. An odd count
        # still gets whole pairs.
        self.width = self._span = head if width is None else width
        if "partial_rotary_factor" in given and kind != "proportional":
            self._span = int(head * self._share)
            self.width = min(self._span + self._span % 2, head)
            if width not in (None, self.width):
                raise ValueError(
                    f"'rotary_dim' is {width}, but 'partial_rotary_factor' makes it {self.width}"
                )

    def _needed(self, key: str, hint: str = "") -> Any:
        if key not in self._given:
            raise ValueError(f"{self._kind} scaling needs the key '{key}'{hint}")
        return self._given[key]

    def _positive(self, key: str, default: float | None = None) -> float:
        return positive(
            key, self._needed(key) if default is None else self._given.get(key, default)
        )

    def _context(self) -> float:
        """The length that the model was trained at."""
        alone = _CONTEXT not in self._given and _LIMIT in self._given
        return self._positive(_LIMIT if alone else _CONTEXT)

    def _extension(self) -> float:
        if "factor" not in self._given and _LIMIT in self._given:
            return self._positive(_LIMIT) / self._context()
        return positive("factor", self._needed("factor", f", or the config's '{_LIMIT}'"))

    def _gain(self) -> float | None:
        gain = self._given.get("attention_factor")
        return None if gain is None else _number("attention_factor", gain)

    def frequencies(self) -> Frequencies:
        theta = self._theta ** (self.width / self._span) if self._span else self._theta
        found: Frequencies = getattr(self, f"_{self._kind}")(Frequencies(theta))
        return found

    def _default(self, plain: Frequencies) -> Frequencies:
        return plain

    def _linear(self, plain: Frequencies) -> Frequencies:
        return plain._replace(scaling="scaling_linear", factor=self._positive("factor"))

    def _proportional(self, plain: Frequencies) -> Frequencies:
        return plain._replace(
            scaling="scaling_linear",
            factor=self._positive("factor", 1.0),
            stretch=f"where(i < {int(self._share * self.width // 2)}, w, 0)",
        )

    def _dynamic(self, plain: Frequencies) -> Frequencies:
        steps = max(self._span - 2, 1)
        if self._given.get("alpha"):
            return Frequencies(plain.theta * self._positive("alpha") ** (self.width / steps))
        factor = self._positive("factor")
        if _CONTEXT not in self._given:
            self._needed(_LIMIT, "; transformers keeps it in the config, beside the dict")
        limit = self._positive(_LIMIT if _LIMIT in self._given else _CONTEXT)
        growth = f"1 + {factor / limit} * maximum(length - {limit}, 0)"
        return plain._replace(stretch=f"w * pow({growth}, i * {-2 / steps})")

    def _llama3(self, plain: Frequencies) -> Frequencies:
        low, high = (
            2 * math.pi * self._positive(key) / self._context()
            for key in ("low_freq_factor", "high_freq_factor")
        )
        # With no band between the two, the frequencies step at the first.
        high = high if high > low else low * (1 + 2**-22)
        return Frequencies(plain.theta, "scaling_llama3", self._positive("factor"), low, high)

    def _factors(self, key: str) -> str:
        factors, pairs = self._needed(key), self.width // 2
        if not isinstance(factors, Sequence) or isinstance(factors, str):
            raise TypeError(f"'{key}' must be a list, not {type(factors).__name__}")
        if len(factors) not in (1, pairs):
            raise ValueError(f"'{key}' has {len(factors)} entries, but there are {pairs} pairs")
        return lookup([positive(key, it) for it in factors] or [1], "i")

    def _longrope(self, plain: Frequencies) -> Frequencies:
        context, gain = self._context(), self._gain()
        short, long = self._factors("short_factor"), self._factors("long_factor")
        if gain is None:
            gain = math.sqrt(1 + math.log(max(self._extension(), 1), max(context, 2)))
        return plain._replace(gain=gain, stretch=f"w / where(length > {context}, {long}, {short})")

    def _yarn(self, plain: Frequencies) -> Frequencies:
        given, factor, gain = self._given, self._extension(), self._gain()
        if self._theta == 1:
            raise ValueError("yarn scaling needs a 'theta' other than 1")

        # transformers reads a 0 as absent, in these and in the two `mscale`s.
        def pair_that_turns(key: str, default: float) -> float:
            times = positive(key, given.get(key) or default)
            return self._span / 2 * math.log(self._context() / (2 * math.pi * times), self._theta)

        def gain_for(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
        if given.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self._span - 1)
        if gain is None:
            above, below = (_number(it, given.get(it, 0)) for it in ("mscale", "mscale_all_dim"))
            gain = gain_for(above) / gain_for(below) if above and below else gain_for(1)
        high += 0.001 * (low == high)
        return Frequencies(plain.theta, "scaling_yarn", factor, low, high, gain)

    @property
    def has_sections(self) -> bool:
        return "mrope_section" in self._given

    def rows(self) -> list[int]:
        """For each pair, which of three rows of positions it takes."""
        sections, pairs = self._given["mrope_section"], self.width // 2
        if not isinstance(sections, Sequence) or len(sections) != 3:
            raise ValueError(f"'mrope_section' must list 3 numbers of pairs, not {sections!r}")
        counts = [whole_number("mrope_section", it, 0) for it in sections]
        if self._given.get("mrope_interleaved", self._given.get("interleaved")):
            return [i % 3 if i < 3 * counts[i % 3] else 0 for i in range(pairs)]
        if sum(counts) != pairs:
            raise ValueError(
                f"'mrope_section' adds up to {sum(counts)}, but there are {pairs} pairs"
            )
        return [row for row, count in enumerate(counts) for _ in range(count)]
