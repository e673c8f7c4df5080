"""Pieces of a graph that run alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import ValueInfoProto, helper, numpy_helper

from layerdiff.graph.model import Model, Node, drop_inputs
from layerdiff.graph.round_trip import lazy_constant, shared_import
from layerdiff.graph.surgery import Surgery
from layerdiff.numerics.formats import Array


def sources(model: Model, nodes: Sequence[Node]) -> list[str]:
    """The tensors that these nodes read and that neither they nor an initializer provide."""
    own = {name for node in nodes for name in node.writes}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    return [name for name in read if name not in own and name not in model.initializers]


def ends(model: Model, nodes: Sequence[Node]) -> list[str]:
    """The tensors that leave these nodes: read outside, returned by the model, or the result of a dead end."""
    inside, outputs = {node.index for node in nodes}, set(model.outputs)
    found = []
    for node in nodes:
        dead_end = not any(name in model.consumers for name in node.writes)
        for name in node.writes:
            read_outside = any(reader.index not in inside for reader in model.consumers.get(name, ()))
            if name in outputs or read_outside or (dead_end and name == node.writes[0]):
                found.append(name)
    return found


def declare(name: str, value: Any) -> ValueInfoProto:
    """A declaration that fits this array, or this list of arrays."""
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    return declare_tensor(name, value.dtype, value.shape)


def declare_tensor(name: str, dtype: np.dtype[Any], shape: Sequence[int | None] | None) -> ValueInfoProto:
    stored = np.dtype(object) if dtype.kind in "US" else dtype
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(stored), shape)


def cut(
    model: Model, nodes: Sequence[Node], inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
) -> Model:
    """These nodes alone, with the initializers that they read. `inputs` must cover their `sources`."""
    imported = shared_import(model)
    piece = gs.Graph(
        [imported.graph.nodes[node.index] for node in nodes],
        [imported.tensors[value.name] for value in inputs],
        [imported.tensors[value.name] for value in outputs],
        name="cut",
    )
    proto = imported.export_part(piece, inputs, outputs)
    proto.graph.value_info.extend(model.declared_results(proto.graph))
    return model.derive(proto)


def cut_for_values(
    model: Model, nodes: Sequence[Node], values: Mapping[str, Any], outputs: Sequence[str], also: Sequence[str] = ()
) -> Model:
    """Declared to fit `values`, which holds the nodes' sources and the further inputs in `also`.

    An output that it lacks is left for the runtime to infer.
    """
    inputs = dict.fromkeys((*sources(model, nodes), *also))
    return cut(
        model,
        nodes,
        [declare(name, values[name]) for name in inputs],
        [declare(name, values[name]) if name in values else ValueInfoProto(name=name) for name in outputs],
    )


def with_constant_inputs(model: Model, values: Mapping[str, Array]) -> Model:
    """These inputs become initializers."""
    surgery = Surgery(model)
    for name, value in values.items():
        surgery.redirect(surgery.tensor(name), lazy_constant(numpy_helper.from_array(value, name)))
    surgery.graph.inputs = [each for each in surgery.graph.inputs if each.name not in values]
    proto = surgery.export()
    drop_inputs(proto, values)
    return model.derive(proto)


def wrap_node(model: Model, node: Node, values: Mapping[str, Any]) -> onnx.ModelProto:
    """One node with all that it reads as inputs, for an evaluator. It need not be a node of the model's graph."""
    inputs = [declare(name, value) for name, value in values.items()]
    outputs = [ValueInfoProto(name=name) for name in node.writes]
    return onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4),
        graph=helper.make_graph([node.proto], "cut", inputs, outputs),
        opset_import=model.proto.opset_import,
        functions=model.proto.functions,
    )
