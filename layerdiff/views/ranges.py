"""Each tensor's peak against its format's limit."""

from collections.abc import Sequence

from layerdiff.core.report import Layer
from layerdiff.core.text import percent
from layerdiff.numerics.formats import FP16

_TINY = 0.001  # of the limit; how much less says nothing
_HUGE = 1000  # times the limit; likewise


def value(size: float | None) -> str:
    return "-" if size is None else f"{size:.3g}"


def limit_of(row: Layer) -> str:
    return f"{FP16.largest:,.0f}" if row.format_limit == FP16.largest else value(row.format_limit)


def share_of(row: Layer) -> float:
    return (row.peak or 0) / row.format_limit if row.format_limit else 0.0


def _in_words(share: float) -> str:
    if share > 1:
        return "far past it" if share > _HUGE else f"{share:.3g} times it"
    return f"under {percent(_TINY)}" if share < _TINY else percent(share)


def use_of(row: Layer) -> str:
    """How much of its format's range it takes."""
    return _in_words(share_of(row)) if row.format_limit else "-"


def use_in_fp16(row: Layer) -> str:
    return _in_words((row.peak or 0) / FP16.largest)


def sentence(row: Layer) -> str | None:
    if row.peak is None or row.format_limit is None:
        return None
    return f"{value(row.peak)}, {'past' if share_of(row) > 1 else 'within'} its format's limit of {limit_of(row)}"


def fullest(layers: Sequence[Layer]) -> list[Layer]:
    """The nearest to their limits first, and the harmless last."""
    rows = [row for row in layers if row.peak is not None and row.format_limit]
    return sorted(rows, key=lambda row: (bool(row.harmless), -share_of(row)))
