"""Other nodes in the place of some."""

from collections.abc import Mapping, Sequence

import onnx

from layerdiff.graph.model import Model


def spliced(model: Model, replacements: Mapping[str, Sequence[onnx.NodeProto]]) -> Model:
    """By the names of the nodes that go. Those that come write the same tensors."""
    proto = model.copy_proto()
    del proto.graph.node[:]
    proto.graph.node.extend(each for node in model.nodes for each in replacements.get(node.name, [node.proto]))
    proto.graph.ClearField("value_info")  # a shape may have changed
    return model.derive(proto)
