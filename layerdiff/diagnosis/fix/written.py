"""What a converted file really computes in, read from that file and not from what was asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Precision
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.model import Model, Node


@dataclass(frozen=True)
class Contents:
    """`shares` has each node's part of the multiply-accumulates that are not in the low precision."""

    low_share: float | None  # None for a model without any
    shares: Mapping[str, float]
    unconverted: Sequence[Node]
    not_run: Sequence[Node]  # converted, in a body that no sample entered

    @classmethod
    def of(cls, model: Model, precision: Precision, work: Mapping[str, int], parts: Mapping[str, Node]) -> "Contents":
        """`work` has the nodes that ran, and `parts` those that could be converted."""
        graphs, total = AllGraphs(model), sum(work.values())
        wide = {name: size for name, size in work.items() if size and graphs.formats.get(name) is not precision}
        inner = [node for graph in graphs.models[1:] for node in graph.nodes if node.name in parts]
        return cls(
            (total - sum(wide.values())) / total if total else None,
            {name: size / total for name, size in wide.items()},
            [node for node in graphs.unconvertible(precision) if node.name not in parts],
            [node for node in inner if node.name not in work],
        )
