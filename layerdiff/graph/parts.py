"""The parts of an output: the pieces of its last Concat, such as a detector's boxes and scores."""

from collections.abc import Callable
from dataclasses import dataclass

from layerdiff.graph.model import Model
from layerdiff.numerics.formats import Array

_MOST = 32  # more pieces than this are the steps of a sequence, and of one kind


@dataclass(frozen=True)
class Part:
    """A range along one axis of an output. `name` is the tensor that was put there."""

    name: str
    axis: int
    start: int
    stop: int

    def of(self, output: Array) -> Array:
        return output.swapaxes(0, self.axis)[self.start : self.stop]


def parts_of(model: Model, output: str, shape_of: Callable[[str], tuple[int, ...] | None]) -> list[Part]:
    """None unless the output is a Concat, perhaps cast or transposed, of pieces whose shapes are known."""
    shape = shape_of(output)
    if shape is None:
        return []
    axes, node = list(range(len(shape))), model.producer.get(output)  # for each of the output's axes, the node's
    while node and node.op in ("Cast", "Identity", "Transpose"):
        if node.op == "Transpose":
            order = node.attributes.get("perm") or list(reversed(range(len(shape))))
            axes = [order[axis] for axis in axes]
        node = model.producer.get(node.inputs[0])
    if node is None or node.op != "Concat" or not shape or not 1 < len(node.inputs) <= _MOST:
        return []
    along, parts, start = node.attributes["axis"] % len(shape), [], 0
    for name in node.inputs:
        piece = shape_of(name)
        if piece is None or len(piece) != len(shape):
            return []
        parts.append(Part(name, axes.index(along), start, start + piece[along]))
        start += piece[along]
    return parts if start == shape[axes.index(along)] else []
