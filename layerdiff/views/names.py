"""Long names in narrow columns. `layerdiff show` takes a name back in the forms that are made here."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

_TELLING = 3  # parts at the end of a name that has no layer
_PART = re.compile(r"[/.]*[^/.]+(?:\.\d+(?![^/.]))*[/.]?|[/.]+")  # with its number, and the separator after it


def parts_of(name: str) -> list[str]:
    return _PART.findall(name)


def _layer_in(parts: Sequence[str]) -> int | None:
    """The place of the part that numbers its layer: `h.3` rather than `gpt2`, or else `layer3`."""
    numbered = (at for form in (r"[._]\d+[/.]$", r"\d[/.]$") for at, x in enumerate(parts[:-1]) if re.search(form, x))
    return next(numbered, None)


class Names:
    """All of one kind in a model. What they share at the start tells none from another."""

    def __init__(self, names: Iterable[str]) -> None:
        parts = [parts_of(name) for name in set(names)]
        self._tails = Counter("".join(each[start:]).lstrip("/") for each in parts for start in range(len(each)))

    def short(self, name: str) -> str:
        """From its layer on, or as much earlier as it takes to be the only one."""
        parts = parts_of(name)
        layer = _layer_in(parts)
        for start in range(max(len(parts) - _TELLING, 0) if layer is None else layer, -1, -1):
            if self._tails[rest := "".join(parts[start:]).lstrip("/")] == 1:
                return rest
        return name


def fitted(name: str, width: int) -> str | None:
    """With whole parts left out, but never its layer or its last. None if that is not enough."""
    if cell_len(name) <= width:
        return name
    parts = parts_of(name)
    layer = _layer_in(parts)
    forms = [f"…{''.join(parts[start:])}" for start in range(1, len(parts) if layer is None else layer + 1)]
    if layer is not None:
        lead, last = "…" if layer else "", parts[-2][-1] + parts[-1]
        forms += [f"{lead}{''.join(parts[layer:stop])}…{last}" for stop in range(len(parts) - 2, layer, -1)]
    return next((each for each in forms if cell_len(each) <= width), None)


def tail(name: str, width: int) -> str:
    """For a name that has to fit, whatever is lost."""
    if short := fitted(name, width):
        return short
    start = (width - 1) // 3
    return f"{name[:start]}…{name[start + 1 - width :]}"
