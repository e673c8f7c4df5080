"""Rewiring a model in graphsurgeon."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from layerdiff.graph.model import Model, Node, drop_initializers, drop_inputs
from layerdiff.graph.round_trip import ImportedGraph, lazy_constant
from layerdiff.graph.weights import WeightFile, compacted
from layerdiff.numerics.formats import Array


class Surgery:
    """One edit of a copy of `model`, which itself stays as it is.

    Every node and tensor that is added gets a name that nothing else has. New nodes go last; `finish` sorts them in.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.fresh = model.namer()
        self._imported = ImportedGraph(model.proto)
        self.graph = self._imported.graph
        self._nodes: list[gs.Node] = list(self.graph.nodes)
        self._removed: set[int] = set()
        self._declared: list[onnx.ValueInfoProto] = []

    def node(self, node: Node) -> gs.Node:
        return self._nodes[node.index]

    def tensor(self, name: str) -> gs.Tensor:
        """The model's tensor of this name. No name stands for an operand that is left out."""
        return self._imported.tensors[name] if name else gs.Variable.empty()

    def variable(self, name: str) -> gs.Variable:
        return gs.Variable(self.fresh(name))

    def constant(self, name: str, values: Array) -> gs.Constant:
        return lazy_constant(numpy_helper.from_array(values, self.fresh(name)))

    def add_input(self, declaration: onnx.ValueInfoProto) -> gs.Variable:
        """The declaration's name must be a fresh one."""
        self._declared.append(declaration)
        self.graph.inputs.append(variable := gs.Variable(declaration.name))
        return variable

    def add(
        self, op: str, inputs: Sequence[gs.Tensor], result: gs.Tensor, name: str = "", **attributes: Any
    ) -> gs.Tensor:
        """A new node, whose `name` must be free. Returns its result."""
        name = name or self.fresh(f"node_of_{result.name}")
        self.graph.nodes.append(gs.Node(op, name, attributes, list(inputs), [result]))
        return result

    def add_like(self, node: Node, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor], name: str) -> None:
        """A new node with the operator, attributes and metadata of one from this or another model."""
        self.graph.nodes.append(gs.Node(node.op, name, {}, list(inputs), list(outputs), node.proto.domain or None))
        self._imported.carry(name, node.proto, attributes=True)

    def remove(self, node: Node) -> None:
        """Its results stay, for another node to write."""
        removed = self.node(node)
        removed.inputs.clear()
        removed.outputs.clear()
        self._removed.add(id(removed))
        self._imported.forget(node.name)

    def redirect(self, old: gs.Tensor, new: gs.Tensor) -> None:
        """Whatever read `old`, the graph's outputs included, reads `new`."""
        for reader in list(old.outputs):
            position = next(index for index, operand in enumerate(reader.inputs) if operand is old)
            reader.inputs[position] = new
        self.graph.outputs = [new if each is old else each for each in self.graph.outputs]

    def cut_open(self, name: str) -> tuple[gs.Tensor, gs.Variable]:
        """The tensor under a new name, and in its place one that nothing writes yet."""
        before, after = self.tensor(name), gs.Variable(name)
        self.redirect(before, after)
        before.name = self.fresh(f"{name}.before")
        for declaration in self.model.proto.graph.input:
            if declaration.name == name:
                self._declared.append(onnx.ValueInfoProto(name=before.name, type=declaration.type))
        return before, after

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        self._drop_removed()
        self.graph.cleanup()

    def export(self) -> onnx.ModelProto:
        """Inner tensors lose their declarations, but for the types that no edit changes and nothing can infer."""
        self._drop_removed()
        proto = self._imported.export_whole(self.graph, self._declared)
        proto.graph.ClearField("value_info")
        proto.graph.value_info.extend(self.model.declared_results(proto.graph))
        return proto

    def finish(self) -> Model:
        """The edited model, over the same weight files."""
        return self.model.derive(self.export())

    def finish_in(self, file: WeightFile, proto: onnx.ModelProto | None = None) -> Model:
        """The edited model, with every weight that it still reads in `file`, and no other."""
        proto = self.export() if proto is None else proto
        read = self.graph.tensors()
        unread = {name for name in self.model.initializers if name not in read}
        drop_initializers(proto, unread)
        drop_inputs(proto, unread)
        for tensor in proto.graph.initializer:
            file.adopt(tensor, self.model.folder)
        return Model(compacted(proto), file.folder, self.model.label)

    def _drop_removed(self) -> None:
        self.graph.nodes = [node for node in self.graph.nodes if id(node) not in self._removed]
