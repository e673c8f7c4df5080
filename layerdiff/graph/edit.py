"""A graph with other nodes, less what nothing reads any more."""

from collections.abc import Iterable

import onnx

from layerdiff.graph.model import Model


def copy_of(node: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto.FromString(node.SerializeToString())


def with_nodes(model: Model, nodes: Iterable[onnx.NodeProto], initializers: Iterable[onnx.TensorProto] = ()) -> Model:
    proto = model.copy_proto()
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    proto.graph.initializer.extend(initializers)
    del proto.graph.value_info[:]
    return model.derive(proto)


def pruned(model: Model) -> Model:
    nodes = model.behind(model.outputs)
    used = {*model.outputs, *(name for node in nodes for name in node.reads)}
    result = with_nodes(model, [node.proto for node in nodes]).proto
    for values in (result.graph.initializer, result.graph.input):
        kept = [value for value in values if value.name in used or value.name not in model.initializers]
        del values[:]
        values.extend(kept)
    return model.derive(result)
