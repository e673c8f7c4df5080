"""Other nodes in the place of some."""

from collections.abc import Mapping, Sequence

import onnx

from layerdiff.graph.model import Model, graphs


def spliced(model: Model, replacements: Mapping[str, Sequence[onnx.NodeProto]]) -> Model:
    """By the first results of the nodes that go, in any of its graphs. Those that come write the same tensors."""
    proto = model.copy_proto()
    for graph in reversed(list(graphs(proto.graph))):  # inner ones first, since a graph's nodes are copied
        nodes = [each for node in graph.node for each in replacements.get(next(filter(None, node.output), ""), [node])]
        new = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(new.node)
        graph.ClearField("value_info")  # a shape may have changed
    return model.derive(proto)
