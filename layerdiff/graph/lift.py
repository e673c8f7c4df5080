"""A body as a model of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from layerdiff.graph.bodies import Body
from layerdiff.graph.mark import mark
from layerdiff.graph.model import Model


def taken_from_outside(body: Body) -> list[str]:
    """The tensors of the graphs around it that a body reads."""
    own = {*body.inputs, *body.constants, *(name for node in body.nodes for name in node.writes)}
    return [name for name in dict.fromkeys(name for node in body.nodes for name in node.reads) if name not in own]


def is_constant(model: Model, name: str) -> bool:
    return name in model.initializers or model.value(name) is not None


def lift(model: Model, body: Body, inputs: Mapping[str, onnx.ValueInfoProto]) -> Model:
    """`inputs` declares the body's own inputs, and what it takes from outside but for constants, which stay so."""
    graph = onnx.GraphProto(name="body", node=body.graph.node, initializer=body.graph.initializer)
    read = {name for node in body.nodes for name in node.reads}
    graph.input.extend(value for name, value in inputs.items() if name in read)
    for name in (each for each in taken_from_outside(body) if each not in inputs):
        stored: Any = model.initializers.get(name)
        graph.initializer.append(
            numpy_helper.from_array(np.asarray(model.value(name)), name) if stored is None else stored
        )
    written = {name for node in body.nodes for name in node.writes}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(body.outputs) if name in written)
    proto = onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4), graph=graph, opset_import=model.proto.opset_import
    )
    proto.functions.extend(model.proto.functions)
    return _with_typed_outputs(Model(proto, model.folder, model.label))


def _with_typed_outputs(model: Model) -> Model:
    proto, outputs = model.copy_proto(), model.outputs
    del proto.graph.output[:]
    return Model(mark(Model(proto, model.folder, model.label), outputs, typed=True), model.folder, model.label)
