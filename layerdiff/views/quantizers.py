"""The ranking of quantizers, as cells and as a table on a screen."""

from layerdiff.core.report import Quantizer, Report
from layerdiff.core.text import percent
from layerdiff.core.vocabulary import QuantizerKind
from layerdiff.views.names import Names
from layerdiff.views.nodes import cost_of
from layerdiff.views.screen import Screen
from layerdiff.wording.quantization import module_to_name

_HEAD = "  quantized tensor"
_LESSER = ("type", "range used", "worst cost")  # the columns that give way to long names


def name_of(row: Quantizer) -> str:
    """An exporter's name for a weight says nothing that its module's does not."""
    module = module_to_name(row)
    if module is None:
        return row.tensor
    return module if row.kind is QuantizerKind.WEIGHT else f"{module}: {row.tensor}"


def cells_of(row: Quantizer) -> dict[str, str]:
    """By their heads."""
    return {
        "kind": row.kind,
        "type": row.format.upper(),
        "SNR": f"{row.snr_db:.0f} dB",
        "clipped": percent(row.clipped),
        "range used": percent(row.range_used),
        "cost": cost_of(row.cost, row.estimated),
        "worst cost": cost_of(row.worst_cost, row.estimated),
    }


def heads_for(rows: list[Quantizer]) -> list[str]:
    """With one sample, the worst cost is the cost."""
    heads = list(cells_of(rows[0]))
    return heads[:-1] if all(row.worst_cost in (None, row.cost) for row in rows) else heads


def show(screen: Screen, report: Report, most: int) -> None:
    shown = report.quantizers[:most]
    names = Names(map(name_of, report.quantizers))
    # PyTorch's older exporter ends the name of every tensor so.
    titles = [f"  {names.short(name_of(row)).removesuffix('_output_0')}" for row in shown]

    def table(heads: list[str]) -> list[list[str]]:
        return [[title, *(cells_of(row)[head] for head in heads)] for title, row in zip(titles, shown, strict=True)]

    heads = heads_for(shown)
    if max(map(len, [_HEAD, *titles])) > screen.room_for_names(["", *heads], table(heads)):
        heads = [head for head in heads if head not in _LESSER]
    screen.table([_HEAD, *heads], [(cells, "") for cells in table(heads)])
    if len(shown) < len(report.quantizers):
        screen.line(f"  … {len(report.quantizers) - len(shown):,} more (--all)", "dim")


def show_all(screen: Screen, report: Report) -> None:
    """Names come last and whole, to be searched for."""
    heads = heads_for(report.quantizers)
    rows = [(["", *(cells_of(row)[head] for head in heads), name_of(row)], "") for row in report.quantizers]
    screen.table(["", *heads, "quantized tensor"], rows, whole_names=True)
