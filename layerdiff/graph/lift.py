"""A body as a model of its own."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from layerdiff.graph.bodies import Body
from layerdiff.graph.mark import mark, markable
from layerdiff.graph.model import Model


def taken_from_outside(body: Body) -> list[str]:
    """The tensors of the graphs around it that a body reads."""
    own = {*body.inputs, *body.constants, *(name for node in body.nodes for name in node.writes)}
    return [name for name in dict.fromkeys(name for node in body.nodes for name in node.reads) if name not in own]


def is_constant(model: Model, name: str) -> bool:
    return name in model.initializers or model.value(name) is not None


def lift(model: Model, body: Body, inputs: Mapping[str, onnx.ValueInfoProto]) -> Model | None:
    """`inputs` declares the body's own inputs, and what it takes from outside but for constants, which stay so.

    Nodes that depend on anything else, such as a sequence, are left out. None if that leaves no node.
    """
    constants = [name for name in taken_from_outside(body) if name not in inputs and is_constant(model, name)]
    known, nodes = {*inputs, *constants, *body.constants}, []
    for node in body.nodes:
        if known.issuperset(node.reads):
            known.update(node.writes)
            nodes.append(node)
    if not nodes:
        return None
    graph = onnx.GraphProto(name="body", node=[node.proto for node in nodes], initializer=body.graph.initializer)
    read = {name for node in nodes for name in node.reads}
    graph.input.extend(value for name, value in inputs.items() if name in read)
    graph.initializer.extend(_as_initializer(model, name) for name in constants if name in read)
    proto = onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4), graph=graph, opset_import=model.proto.opset_import
    )
    proto.functions.extend(model.proto.functions)
    unmarked = Model(proto, model.folder, model.label)
    ends = [name for name in markable(unmarked) if name in body.outputs or name not in read]
    return Model(mark(unmarked, ends, typed=True), model.folder, model.label)


def _as_initializer(model: Model, name: str) -> onnx.TensorProto:
    if name in model.initializers:
        return model.initializers[name]
    return numpy_helper.from_array(np.asarray(model.value(name)), name)
