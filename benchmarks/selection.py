"""The flags that pick cases out of suites."""

import argparse
from collections.abc import Callable, Collection

from cases import TYPES, Case, Suite


def list_of(known: Collection[str] | None) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        items = list(dict.fromkeys(filter(None, text.split(","))))
        for item in items:
            if known is not None and item not in known:
                raise argparse.ArgumentTypeError(f"'{item}' is none of {', '.join(known)}")
        return items

    return parse


def add_case_flags(parser: argparse.ArgumentParser, direction: str) -> None:
    add = parser.add_argument
    add("--types", type=list_of(TYPES), default=["f16"], help="any of f16,bf16,f32")
    add("--direction", choices=["forward", "backward", "both"], default=direction)
    add(
        "--match",
        type=list_of(None),
        default=[""],
        help="only cases with one of these in their name",
    )


def select(suite: Suite, arguments: argparse.Namespace) -> list[Case]:
    """The cases that fit these flags and `--quick`."""
    directions = {"forward": [False], "backward": [True], "both": [False, True]}
    cases: dict[str, Case] = {}
    for backward in directions[arguments.direction]:
        for type_name in arguments.types if suite.has_backward or not backward else ():
            made = suite.cases(type_name, backward)
            found = [case for case in made if any(part in case.name for part in arguments.match)]
            cases |= {case.name: case for case in found[:: 3 if arguments.quick else 1]}
    return list(cases.values())
