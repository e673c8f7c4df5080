"""The parts of an output: the pieces that its last Concats put together, such as a detector's boxes and scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array

_MOST = 32  # more pieces than this in one Concat are the steps of a sequence, and of one kind
_DEEPEST = 3  # Concats in a row: YOLOv5 joins boxes and scores, and then its scales
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_IN_PLACE = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")
_SELECTS = ("Gather", "Slice", "Split")
_CHANCES = ("Sigmoid", "Softmax")
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Part:
    """The elements of an output that came from the tensor `name`. `mask` has the output's shape."""

    name: str
    mask: Array
    probabilities: bool  # it comes from a sigmoid or a softmax, so 1 is its scale however small its values are

    def of(self, output: Array) -> Array:
        return output[self.mask if self.index is None else self.index]

    @cached_property
    def index(self) -> tuple[slice, ...] | None:
        """Slices that select just these elements, if there are such."""
        axes, found = range(self.mask.ndim), []
        for axis in axes:
            used = np.flatnonzero(self.mask.any(tuple(each for each in axes if each != axis)))
            is_whole = len(used) == self.mask.shape[axis]
            found.append(slice(None) if is_whole else slice(int(used[0]), int(used[-1]) + 1))
        return tuple(found) if self.mask[tuple(found)].all() else None


def _moves(model: Model, node: Node) -> bool:
    """Whether each element of its result is one of its first operand's, at most converted or scaled."""
    if node.op in ("Mul", "Div"):
        return node.inputs[1] in model.static
    return node.op in (*_RESHAPES, *_IN_PLACE, "Transpose")


def _way_to_concat(model: Model, name: str, depth: int) -> list[Node]:
    """The Concat that this tensor comes from, and then the nodes that move its result. Empty if there is none."""
    way, node = [], model.producer.get(name)
    while node and _moves(model, node):
        way.append(node)
        node = model.producer.get(node.inputs[0])
    if node is None or node.op != "Concat" or len(node.inputs) > _MOST or depth == _DEEPEST:
        return []
    return [node, *reversed(way)]


def shapes_needed(model: Model, name: str, depth: int = 0) -> Iterator[str]:
    """The tensors whose shapes say where the parts of this one lie."""
    for node in _way_to_concat(model, name, depth):
        if node.op in _RESHAPES:
            yield node.outputs[0]
        for piece in node.inputs if node.op == "Concat" else ():
            yield piece
            yield from shapes_needed(model, piece, depth + 1)


def parts_of(model: Model, output: str, shapes: Shapes) -> list[Part]:
    """None unless it has several. `shapes` holds the output's, and all that `shapes_needed` names."""
    names: list[str] = []

    def origins(name: str, depth: int) -> Array:
        """For each element, the position in `names` of the piece that it is from."""
        way = _way_to_concat(model, name, depth)
        if not way:
            names.append(name)
            return np.full(shapes[name], names.index(name), np.int16)
        found = np.concatenate([origins(piece, depth + 1) for piece in way[0].inputs], way[0].attributes["axis"])
        for node in way[1:]:
            if node.op == "Transpose":
                found = found.transpose(node.attributes.get("perm"))
            elif node.op in _RESHAPES:
                found = found.reshape(shapes[node.outputs[0]])
        return found

    try:
        found = np.broadcast_to(origins(output, 0), shapes[output])
    except ValueError:  # the shapes are of a run that decided otherwise
        return []
    masks = {name: found == names.index(name) for name in names}
    parts = [Part(name, mask, last_operator(model, name) in _CHANCES) for name, mask in masks.items() if mask.any()]
    return parts if len(parts) > 1 else []


def last_operator(model: Model, name: str) -> str | None:
    """The one that computed this tensor's values, which later ones only moved or converted."""
    node = model.producer.get(name)
    while node and node.op in (*_RESHAPES, *_IN_PLACE, *_SELECTS, "Transpose"):
        node = model.producer.get(node.inputs[0])
    return node.op if node else None
