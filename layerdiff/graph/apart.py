"""Many cuts of a graph in one model, each on inputs of its own, so that one build runs them all."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import compose

from layerdiff.graph.cut import cut, declare
from layerdiff.graph.mark import mark
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array


def name_in(number: int, name: str) -> str:
    """What a tensor of the cut at this position is called in the whole."""
    return f"cut{number}/{name}"


def side_by_side(model: Model, cuts: Sequence[tuple[Sequence[Node], Mapping[str, Array], str]]) -> Model:
    """Each cut is its nodes, the values of their sources, and the tensor to return."""
    whole = onnx.ModelProto(ir_version=max(model.proto.ir_version, 4), opset_import=model.proto.opset_import)
    whole.functions.extend(model.proto.functions)
    whole.graph.name = "cuts"
    for number, (nodes, values, result) in enumerate(cuts):
        piece = cut(model, nodes, [declare(name, value) for name, value in values.items()], [])
        graph = compose.add_prefix_graph(mark(piece, [result], typed=True).graph, name_in(number, ""), inplace=True)
        for field in ("node", "input", "output", "initializer"):
            getattr(whole.graph, field).extend(getattr(graph, field))
    return Model(whole, model.folder, model.label)
