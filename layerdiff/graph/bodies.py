"""The nodes inside a node: the branches of an If, the body of a Loop or a Scan, and functions."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import numpy_helper

from layerdiff.graph.cut import declare
from layerdiff.graph.model import Model, Node, graphs, name_nodes
from layerdiff.graph.schema_types import schema_of
from layerdiff.numerics.formats import Array

CONTROL_FLOW = ("If", "Loop", "Scan")
FUNCTION = "function"  # the key of a function's body, beside the attributes that hold the others


class InnerNode(Node):
    """A node of a body. Its tensors' names mean nothing in the model's own graph, and its `index` is negative."""

    iteration: int | None = None  # of the outermost loop around it

    def as_step(self, number: int, iteration: int | None) -> "InnerNode":
        """This node in one of its runs, with an index that no other step has."""
        _ = self.attributes  # so that the copies share them
        step = copy.copy(self)
        step.index, step.iteration = -1 - number, iteration
        return step


@dataclass(frozen=True)
class Body:
    """A graph inside a node. It reads its `inputs`, its `constants`, and what the graphs around it hold."""

    graph: onnx.GraphProto
    nodes: Sequence[InnerNode]
    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, Array]

    @classmethod
    def of(cls, graph: onnx.GraphProto) -> "Body":
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        inputs = [value.name for value in graph.input if value.name not in constants]
        return cls(graph, [*map(InnerNode, graph.node)], inputs, [value.name for value in graph.output], constants)


@dataclass(frozen=True)
class Bodies:
    """A model's bodies, each read once. `rewritten` is an inner node, with those that take its place."""

    model: Model
    rewritten: tuple[Node, Sequence[onnx.NodeProto]] | None = None
    unfollowed: set[int] = field(default_factory=set)  # ids of nodes' protos; they count as having no body
    # For a changed model, which may loop for ever: the most steps, after which no runtime takes over.
    guessed_steps: int | None = None
    # By the id of a node's proto, which is kept so that no other gets that id.
    _read: dict[int, tuple[onnx.NodeProto, dict[str, Body]]] = field(default_factory=dict)

    def of(self, node: Node) -> Mapping[str, Body]:
        """By the attribute that holds each. Empty for a node that is neither control flow nor the model's function."""
        is_control = node.standard and node.op in CONTROL_FLOW
        if not is_control and not (function := self.model.function_of(node)):
            return {}
        if id(node.proto) in self.unfollowed:
            return {}
        if id(node.proto) not in self._read:
            held = {item.name: item.g for item in node.proto.attribute if item.type == item.GRAPH}
            found = held if is_control else {FUNCTION: _called(function, node)}
            self._read[id(node.proto)] = node.proto, {key: Body.of(graph) for key, graph in found.items()}
        return {key: self._with_rewrite(body) for key, body in self._read[id(node.proto)][1].items()}

    def give_up(self, node: Node) -> None:
        """For one that is too long to go through, so that no later pass tries again."""
        self.unfollowed.add(id(node.proto))

    def _with_rewrite(self, body: Body) -> Body:
        if self.rewritten is None:
            return body
        old, new = self.rewritten
        nodes = [each for node in body.nodes for each in (map(InnerNode, new) if node.proto is old.proto else [node])]
        return replace(body, nodes=nodes)


def definition_of(node: Node, opset: int, operands: Mapping[str, Any]) -> Body | None:
    """The function that ONNX defines a standard operator by, if it has one for this opset."""
    if (schema := schema_of(node.op, opset)) is None:
        return None
    fixed = [version for version in schema.function_opset_versions if version <= opset]
    by_types = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if by_types:
        types = [declare(name, operands[name]).type if name else onnx.TypeProto() for name in node.inputs]
        written = schema.get_context_dependent_function_with_opset_version(
            max(by_types), node.proto.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        written = schema.get_function_with_opset_version(max(fixed)) if fixed else b""
    function = onnx.FunctionProto.FromString(written)
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.type)
    function.attribute_proto.extend(defaults)
    return Body.of(_called(function, node)) if function.node else None


def _called(function: onnx.FunctionProto, node: Node) -> onnx.GraphProto:
    """The function as a graph, with this call's attributes put in, and without the operands that it leaves out."""
    given = {item.name: item for item in (*function.attribute_proto, *node.proto.attribute)}
    operands = dict(zip(function.input, node.padded_inputs(len(function.input)), strict=False))
    graph = onnx.GraphProto(name=function.name, node=function.node)
    graph.input.extend(onnx.ValueInfoProto(name=name) for name, operand in operands.items() if operand)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    for each in graphs(graph):
        list(name_nodes(each))
        for inner in each.node:
            inner.input[:] = [name if operands.get(name, name) else "" for name in inner.input]
            _put_in(inner, given)
    return graph


def _put_in(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for position, item in reversed(list(enumerate(node.attribute))):
        name = item.name
        if item.ref_attr_name in given:
            item.CopyFrom(given[item.ref_attr_name])
            item.name = name
        elif item.ref_attr_name:
            del node.attribute[position]
