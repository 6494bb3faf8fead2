"""The rules, by the names of the operators that they are for."""

from collections.abc import Callable
from typing import Any

from ..builder import Builder

Rule = Callable[[Builder], Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
