"""Says what went to kgen, what stayed with torch and why, and gives the `.kg` text."""

from collections import Counter
from collections.abc import Sequence

from .chips import Chips
from .runs import Run
from .values import TorchCall


def describe(title: str, calls: Sequence[Run | TorchCall], chips: Chips) -> str:
    runs = [it for it in calls if isinstance(it, Run)]
    left = Counter(
        f"{getattr(it.node.target, '__name__', it.node.target)}: {it.reason}"
        for it in calls
        if isinstance(it, TorchCall) and it.reason
    )
    # Each group's kernels, the nodes that it computes, and how often it runs.
    groups: dict[str, tuple[str, str]] = {}
    counts: Counter[str] = Counter()
    kernels = 0
    for text in (text for run in runs for text in run.texts):
        kinds = chips.draft(Run([text], [it.value for it in text.results])).kinds
        groups.setdefault(text.source, (", ".join(kinds), " ".join(text.nodes)))
        counts[text.source] += 1
        kernels += len(kinds)
    lines = [
        f"kgen: {title} graph: {kernels} kernels in {len(runs)} calls of kgen, "
        f"and {left.total()} calls of torch"
    ]
    lines += [f"torch, {count} x {what}" for what, count in left.most_common()]
    for at, (source, (kinds_text, nodes)) in enumerate(groups.items()):
        lines += [
            "",
            f"# kgen, {counts[source]} x {kinds_text}: {nodes}",
            f"op group{at}{source}"[:-1],
        ]
    return "\n".join(lines) + "\n"
