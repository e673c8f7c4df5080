"""What triage can list: the layers, the blocks, the ranges and the quantizers of a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerdiff.core.report import Layer, Report
from layerdiff.core.text import figure
from layerdiff.views import blocks, nodes, quantizers, ranges
from layerdiff.views.names import Names


@dataclass(frozen=True)
class Entry:
    """One line. `layer` is the one whose detail goes with it, and `members` are those of a block."""

    cells: Sequence[str]
    layer: Layer | None
    members: Sequence[Layer] = ()


@dataclass(frozen=True)
class Listing:
    """Entries under their heads. The first column is a name. `noun` is what one entry is called."""

    noun: str
    heads: Sequence[str]
    entries: Sequence[Entry]


def of_layers(report: Report) -> Listing:
    names, is_weighed = Names(row.node for row in report.layers), any(row.cost for row in report.layers)

    def cells(row: Layer) -> list[str]:
        costs = [nodes.cost_of(row.cost, row.cost_estimated)] if is_weighed else []
        last = "harmless" if row.harmless else (row.arithmetic or "-").upper()
        return [names.short(row.node), row.op, figure(row.own_error), figure(row.rel_l2), *costs, last]

    heads = ["node", "op", "own", "total", *(["cost"] if is_weighed else []), "ran in"]
    return Listing("layer", heads, [Entry(cells(row), row) for row in report.layers])


def of_blocks(report: Report) -> Listing:
    summary, blamed, entries = blocks.Summary(report), nodes.blamed(report), []
    for title, positions in blocks.titled_sections(report):
        found, members = summary.of(positions), [report.layers[at] for at in positions]
        cells = [title, f"{found.nodes:,}", figure(found.error), nodes.cost_of(found.cost, found.estimated)]
        telling = max(members, key=lambda row: (row.node in blamed, row.cost or 0))
        entries.append(Entry(cells, telling, members))
    return Listing("block", ["block", "nodes", "error after", "cost"], entries)


def of_ranges(report: Report) -> Listing:
    names = Names(row.node for row in report.layers)

    def cells(row: Layer) -> list[str]:
        use = "harmless" if row.harmless and ranges.share_of(row) > 1 else ranges.use_of(row)
        return [names.short(row.node), ranges.value(row.peak), ranges.limit_of(row), use]

    entries = [Entry(cells(row), row) for row in ranges.fullest(report.layers)]
    return Listing("range", ["node", "peak", "limit", "used"], entries)


def of_quantizers(report: Report) -> Listing:
    heads = ["type", "SNR", "clipped", "range used", "cost"]
    names = Names(map(quantizers.name_of, report.quantizers))
    by_node, by_tensor = {row.node: row for row in reversed(report.layers)}, {row.tensor: row for row in report.layers}
    entries = [
        Entry(
            [names.short(quantizers.name_of(row)), *(quantizers.cells_of(row)[head] for head in heads)],
            by_node.get(row.node) or by_tensor.get(row.tensor),
        )
        for row in report.quantizers
    ]
    return Listing("quantizer", ["quantized tensor", *heads], entries)


LISTINGS: dict[str, Callable[[Report], Listing]] = {
    "layers": of_layers,
    "blocks": of_blocks,
    "ranges": of_ranges,
    "quantizers": of_quantizers,
}
