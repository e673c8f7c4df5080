"""How much of a report goes on one screen."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

LINES = 40  # a terminal of half a laptop's display


@dataclass(frozen=True)
class Room:
    """The most of each thing to show. The screen counts the rows, notes and findings that it leaves out."""

    blocks: int = 9
    nodes: int = 5
    quantizers: int = 8
    outputs: int = 8
    checks: int = 3  # lines of NumPy
    steps: int = 12  # of a search
    setup: int = 8
    notes: int = 8
    findings: int = 5
    extras: int = 2  # 2 for all, 1 without the figures that only round the picture off, 0 without the terms too

    @property
    def everything(self) -> bool:
        return self is EVERYTHING


USUAL = Room()
EVERYTHING = Room(**{each.name: sys.maxsize for each in fields(Room)})
# What gives way, in this order. Tables go before sentences, since a note may limit what the verdict means.
_CUTS = [
    *[("nodes", 4), ("quantizers", 5), ("blocks", 7), ("nodes", 3), ("outputs", 4), ("extras", 1), ("findings", 3)],
    *[("blocks", 5), ("quantizers", 4), ("checks", 2), ("steps", 6), ("nodes", 2), ("blocks", 4), ("quantizers", 3)],
    *[("outputs", 3), ("checks", 1), ("nodes", 1), ("notes", 4), ("findings", 2), ("blocks", 3), ("steps", 4)],
    *[("notes", 3), ("setup", 2), ("notes", 2), ("nodes", 0), ("blocks", 0), ("setup", 1), ("notes", 1)],
    *[("findings", 1), ("outputs", 2), ("checks", 0), ("steps", 2), ("quantizers", 2), ("extras", 0), ("notes", 0)],
]


def most_that_fits(fits: Callable[[Room], bool]) -> Room:
    """Things give way until it fits. The last cut may free more than was needed, so earlier ones are tried again."""
    room, undone = USUAL, []
    for name, most in _CUTS:
        if fits(room):
            break
        undone.append((name, getattr(room, name), most))
        room = replace(room, **{name: most})
    for name, before, after in reversed(undone):
        if getattr(room, name) == after and fits(larger := replace(room, **{name: before})):
            room = larger
    return room
