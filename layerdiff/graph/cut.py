"""Pieces of a graph that run alone, and graphs with a handle on chosen tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerdiff.graph.model import Model, Node


def sources(model: Model, nodes: Sequence[Node]) -> list[str]:
    """The tensors that these nodes read and that neither they nor an initializer provide."""
    own = {name for node in nodes for name in node.writes}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    return [name for name in read if name not in own and name not in model.initializers]


def ends(model: Model, nodes: Sequence[Node]) -> list[str]:
    """The tensors that leave these nodes: read outside, returned by the model, or the result of a dead end."""
    inside, outputs = {node.index for node in nodes}, set(model.outputs)
    return [
        name
        for node in nodes
        for name in node.writes
        if name in outputs
        or any(reader.index not in inside for reader in model.consumers.get(name, ()))
        or (name == node.writes[0] and not any(each in model.consumers for each in node.writes))
    ]


def declare(name: str, value: Any, *, shaped: bool = True) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    dtype = np.dtype(object) if value.dtype.kind in "US" else value.dtype
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), value.shape if shaped else None)


def assemble(
    model: Model,
    nodes: Iterable[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[onnx.ValueInfoProto],
    initializers: Iterable[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """Another graph under the same opsets and functions."""
    graph = helper.make_graph(list(nodes), "cut", list(inputs), list(outputs), list(initializers))
    return onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4),
        graph=graph,
        opset_import=model.proto.opset_import,
        functions=model.proto.functions,
    )


def cut(
    model: Model, nodes: Sequence[Node], values: Mapping[str, Any], outputs: Sequence[str], also: Sequence[str] = ()
) -> Model:
    """These nodes alone. `values` holds their sources and any inputs in `also`, and types the outputs that it holds."""
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    return model.derive(
        assemble(
            model,
            [node.proto for node in nodes],
            [declare(name, values[name]) for name in dict.fromkeys((*sources(model, nodes), *also))],
            [declare(name, values[name]) if name in values else onnx.ValueInfoProto(name=name) for name in outputs],
            [model.initializers[name] for name in read if name in model.initializers],
        )
    )


def with_dials(model: Model, dtypes: Mapping[str, np.dtype[Any]]) -> tuple[Model, dict[str, tuple[str, str]]]:
    """A model in which each of these tensors becomes `tensor * factor + shift`, and the names of the two inputs."""
    proto, fresh = model.copy_proto(), model.namer()
    graph = proto.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    fed = {value.name: value for value in graph.input}
    dials = {}
    for name, dtype in dtypes.items():
        before, scaled, factor, shift = (fresh(f"{name}.{part}") for part in ("before", "scaled", "factor", "shift"))
        if node := model.producer.get(name):
            graph.node[node.index].output[node.outputs.index(name)] = before
        for holder in (stored, fed):
            if name in holder:
                holder[name].name = before
        graph.input.extend(declare(each, np.zeros((), dtype), shaped=False) for each in (factor, shift))
        graph.node.append(helper.make_node("Mul", [before, factor], [scaled]))
        graph.node.append(helper.make_node("Add", [scaled, shift], [name]))
        dials[name] = (factor, shift)
    return model.derive(proto), dials
