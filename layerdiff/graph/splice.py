"""Other nodes in the place of some."""

from collections.abc import Callable, Mapping, Sequence

import onnx

from layerdiff.graph.model import Model, graphs


def spliced(model: Model, replacements: Mapping[str, Sequence[onnx.NodeProto]]) -> Model:
    """By the first results of the nodes that go, in any of its graphs. Those that come write the same tensors."""
    proto = with_nodes(model, lambda node: replacements.get(next(filter(None, node.output), ""), [node]))
    for graph in graphs(proto.graph):
        graph.ClearField("value_info")  # a shape may have changed
    return model.derive(proto)


def with_nodes(model: Model, in_place_of: Callable[[onnx.NodeProto], Sequence[onnx.NodeProto]]) -> onnx.ModelProto:
    """A copy in which each node, in any of its graphs, has given way to these."""
    proto = model.copy_proto()
    for graph in reversed(list(graphs(proto.graph))):  # inner ones first, since a graph's nodes are copied
        new = onnx.GraphProto(node=[each for node in graph.node for each in in_place_of(node)])
        del graph.node[:]
        graph.node.extend(new.node)
    return proto
