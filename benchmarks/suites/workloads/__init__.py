"""35 ops as a user writes them, at a model's sizes, each against the best that torch has for it.

Each topic has its ops in a `.kg` file, and their formulas and cases in the module of that name.
"""

from collections.abc import Iterator
from dataclasses import replace

from cases import Case

from . import attention, norms, products, selections, sequences, training

TOPICS = [norms, training, attention, products, selections, sequences]


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    """bf16 or f32 whatever the type."""
    for topic in TOPICS:
        group = topic.__name__.rpartition(".")[2]
        yield from (replace(case, group=group) for case in topic.cases())
