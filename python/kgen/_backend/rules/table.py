"""The rules, by the names of the operators that they are for."""

from collections.abc import Callable
from typing import Any

from ..builder import Builder

Rule = Callable[[Builder], Any]
RULES: dict[str, Rule] = {}
# For a node that its rule or the compiler refuses. It takes the reason, and leaves torch a part.
Fallback = Callable[[Builder, str], Any]
FALLBACKS: dict[str, Fallback] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def fallback(name: str) -> Callable[[Fallback], Fallback]:
    return lambda function: FALLBACKS.setdefault(name, function)
