"""Which provider ran which of a model's nodes, from the names in ONNX Runtime's profile."""

import re
from collections.abc import Iterable, Mapping, Sequence

from layerdiff.backends.capabilities import Placement
from layerdiff.graph.model import Model, graphs

_COPIES = ("MemcpyFromHost", "MemcpyToHost")
_INSERTED = ("Cast", "Transpose", "ReorderInput", "ReorderOutput")  # around the nodes that need another type or layout
_JOINT = re.compile("[/_]")  # between a node's name and what an optimizer appends to it


def placement_of(model: Model, kernels: Iterable[Sequence[str]], provider: str) -> Placement:
    """`kernels` are the name, the operator and the provider of each one that ran."""
    nodes = [node for graph in graphs(model.proto.graph) for node in graph.node]
    # Some optimizers name a new node after the tensor that it writes.
    known = {name: node.name for node in nodes for name in node.output} | {node.name: node.name for node in nodes}
    own, elsewhere = 0, {}
    for name, op, ran_in in kernels:
        if op in _COPIES or (op in _INSERTED and name not in known):
            continue
        if ran_in == provider:
            own += 1
        else:
            elsewhere[_original(name, known)] = ran_in
    return Placement(provider, own, elsewhere, frozenset(name for name, each in elsewhere.items() if each == "CPU"))


def _original(name: str, known: Mapping[str, str]) -> str:
    """A fused node keeps the name that ONNX Runtime gave it, unless that begins with one of the model's."""
    starts = [name, *(name[: joint.start()] for joint in reversed(list(_JOINT.finditer(name))))]
    return next((known[start] for start in starts if start and start in known), name)
