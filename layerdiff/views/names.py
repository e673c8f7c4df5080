"""Long names in narrow columns. `layerdiff show` takes a name back in the forms that are made here."""

import re
from collections import Counter
from collections.abc import Iterable

from rich.cells import cell_len

_PART = re.compile(r"[/.]*[^/.]+(?:\.\d+(?![^/.]))*[/.]?|[/.]+")  # with its number, and the separator after it


def parts_of(name: str) -> list[str]:
    return _PART.findall(name)


class Names:
    """All of one kind in a model. What they share at the start tells none from another."""

    def __init__(self, names: Iterable[str]) -> None:
        parts = [parts_of(name) for name in set(names)]
        self._tails = Counter("".join(each[start:]).lstrip("/") for each in parts for start in range(len(each)))

    def short(self, name: str) -> str:
        """From its first numbered part on, or as much earlier as it takes to be the only one."""
        parts = parts_of(name)
        numbered = next((at for at, part in enumerate(parts[:-1]) if re.search(r"\d[/.]$", part)), None)
        latest = max(len(parts) - 3, 0) if numbered is None else numbered
        for start in range(latest, -1, -1):
            if self._tails[rest := "".join(parts[start:]).lstrip("/")] == 1:
                return rest
        return name


def fitted(name: str, width: int) -> str | None:
    """With whole parts left out before the last, which keeps the layer and the node. None if that is not enough."""
    if cell_len(name) <= width:
        return name
    parts = parts_of(name)
    numbered = next((at for at, part in enumerate(parts[:-1]) if re.search(r"\d[/.]$", part)), 0)
    for start in range(1, numbered + 1):
        if cell_len(short := "…" + "".join(parts[start:])) <= width:
            return short
    lead = "…" * bool(numbered)
    for stop in range(len(parts) - 2, numbered, -1):
        if cell_len(short := f"{lead}{''.join(parts[numbered:stop])}…{parts[-2][-1]}{parts[-1]}") <= width:
            return short
    return None


def tail(name: str, width: int) -> str:
    """For a name that has to fit, whatever is lost."""
    if short := fitted(name, width):
        return short
    start = (width - 1) // 3
    return f"{name[:start]}…{name[start + 1 - width :]}"
