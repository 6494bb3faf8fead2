"""Reads the code blocks, links and anchors of a page of the manual."""

import re
from dataclasses import dataclass

_FENCED = re.compile(
    r"^(?:[ >]*<!-- (?P<note>[^\n]*) -->\n)?"
    r"(?P<indent>[ >]*)(?P<fence>`{3,}|~{3,})(?P<label>[^\n]*)\n"
    r"(?P<text>.*?)^(?P=indent)(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    line: int
    label: str
    # The comment on the line before.
    note: str
    text: str


def blocks(page):
    return [
        Block(
            page.count("\n", 0, found.start("fence")) + 1,
            found["label"],
            found["note"] or "",
            re.sub(f"(?m)^{found['indent']}", "", found["text"]),
        )
        for found in _FENCED.finditer(page)
    ]


def prose(page):
    return _FENCED.sub("(code)", page)


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}
