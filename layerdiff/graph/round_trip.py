"""Into graphsurgeon and back, with nothing lost. This is the only module that imports or exports a graph.

Graphsurgeon is shown the real nodes, tensors and initializers. What it would drop, spoil or refuse is taken off
before the import and put back after the export:

- of the model: functions, metadata, sparse initializers, and initializers that nothing reads;
- of tensors: all declarations. It fails on optionals and maps, and drops the inputs that override an initializer;
- of nodes: metadata, overloads, and the attributes that `_survives` rejects.

Subgraphs are among those attributes. A node that has one is given the outer tensors that it reads as further inputs,
so that graphsurgeon knows them to be in use. Such a tensor must keep its name.

No weight is ever read: initializers stay lazy, so those on disk stay there.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import Message
from onnx import AttributeProto, ValueInfoProto
from onnx_graphsurgeon.ir.tensor import LazyValues
from onnx_graphsurgeon.logger import G_LOGGER

from layerdiff.graph.model import Model, captured

# Graphsurgeon warns on standard output, of each type that NumPy lacks for one. Its logger is silenced for one caller
# at a time, so that each restores the level that the user's own program set.
_LOGGER_LOCK = threading.Lock()


class ImportedGraph:
    """A model as a graphsurgeon `graph`, and beside it all that graphsurgeon cannot hold.

    Exporting changes nothing here, so one import can serve many exports, from any thread.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        shown = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=model.graph)
        self._source = model
        self._leftovers: dict[str, onnx.NodeProto] = {}  # by node name: the fields that were taken off
        self._own_inputs: dict[str, int] = {}  # by node name: how many inputs come before the captured tensors
        for node in shown.graph.node:
            self._take_off(node)
        for field in ("value_info", "sparse_initializer"):
            shown.graph.ClearField(field)
        for value in (*shown.graph.input, *shown.graph.output):
            value.ClearField("type")
        with _LOGGER_LOCK, G_LOGGER.suppress():
            self.graph: gs.Graph = gs.import_onnx(shown)
            self.tensors: dict[str, gs.Tensor] = self.graph.tensors()

    def _take_off(self, node: onnx.NodeProto) -> None:
        if not all(map(_survives, node.attribute)):
            self.carry(node.name, node, attributes=True)
            if outer := captured(node):
                self._own_inputs[node.name] = len(node.input)
                node.input.extend(dict.fromkeys(outer))
            node.ClearField("attribute")
        elif node.metadata_props or node.doc_string or node.overload or node.device_configurations:
            self.carry(node.name, node, attributes=False)

    def carry(self, name: str, source: onnx.NodeProto, *, attributes: bool) -> None:
        """On export, the node of this name gets the metadata of `source`, and its attributes too if that is asked."""
        leftover = self._leftovers[name] = onnx.NodeProto()
        leftover.CopyFrom(source)
        for field in ("input", "output", "name", "op_type", "domain"):
            leftover.ClearField(field)
        if not attributes:
            leftover.ClearField("attribute")

    def forget(self, name: str) -> None:
        """The node of this name is gone, so another that takes the name inherits nothing."""
        self._leftovers.pop(name, None)
        self._own_inputs.pop(name, None)

    def export_whole(self, graph: gs.Graph, declared: Iterable[ValueInfoProto] = ()) -> onnx.ModelProto:
        """The same model with `graph` in it. `declared` types the inputs and outputs that the model did not have."""
        source, new = self._source.graph, list(declared)
        model = self._export(graph, [*new, *source.input], [*new, *source.output])
        _copy_fields(self._source, model, without=("graph",))
        _copy_fields(source, model.graph, without=("node", "initializer", "input", "output"))
        model.graph.initializer.extend(tensor for tensor in source.initializer if tensor.name not in self.tensors)
        _sort_like(model.graph.initializer, source.initializer)
        stored = {tensor.name for tensor in model.graph.initializer}
        model.graph.input.extend(value for value in source.input if value.name in stored)
        _sort_like(model.graph.input, source.input)
        return model

    def export_part(
        self, graph: gs.Graph, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> onnx.ModelProto:
        """`graph` as a model of its own, under the same opsets and functions."""
        model = self._export(graph, inputs, outputs)
        model.ir_version = max(self._source.ir_version, 4)  # before that, every initializer had to be an input too
        model.opset_import.extend(self._source.opset_import)
        model.functions.extend(self._source.functions)
        return model

    def _export(
        self, graph: gs.Graph, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> onnx.ModelProto:
        with _LOGGER_LOCK, G_LOGGER.suppress():
            model: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False, opset_imports=[])
        for field in ("ir_version", "producer_name", "producer_version"):
            model.ClearField(field)
        for node in model.graph.node if self._leftovers else ():
            self._put_back(node)
        _declare(model.graph.input, inputs)
        _declare(model.graph.output, outputs)
        return model

    def _put_back(self, node: onnx.NodeProto) -> None:
        leftover = self._leftovers.get(node.name)
        if leftover is None:
            return
        edited = {attribute.name for attribute in node.attribute}
        node.MergeFrom(leftover)
        for index in reversed(range(len(edited), len(node.attribute))):
            if node.attribute[index].name in edited:
                del node.attribute[index]
        if node.name in self._own_inputs:
            del node.input[self._own_inputs[node.name] :]


_shared: "weakref.WeakKeyDictionary[Model, ImportedGraph]" = weakref.WeakKeyDictionary()
_SHARED_LOCK = threading.Lock()


def shared_import(model: Model) -> ImportedGraph:
    """For marking and cutting, which a search does many times over. Callers make views of it, and never edit it."""
    with _SHARED_LOCK:
        if model not in _shared:
            _shared[model] = ImportedGraph(model.proto)
        return _shared[model]


def lazy_constant(tensor: onnx.TensorProto) -> gs.Constant:
    """A constant that is exported as this very tensor, whatever its type and wherever its data lies."""
    with _LOGGER_LOCK, G_LOGGER.suppress():
        return gs.Constant(tensor.name, LazyValues(tensor))


def _survives(attribute: AttributeProto) -> bool:
    """Whether graphsurgeon gives this attribute back as it was. It guesses a list's type from the first item."""
    if attribute.doc_string or attribute.ref_attr_name:
        return False
    if attribute.type == AttributeProto.STRING:
        return attribute.s.isascii()
    if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
        return bool(attribute.ints or attribute.floats)
    return attribute.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.TENSOR)


def _declare(values: Iterable[ValueInfoProto], declarations: Sequence[ValueInfoProto]) -> None:
    """Of two declarations of one name, the later holds. A value without any stays a bare name."""
    by_name = {each.name: each for each in declarations}
    for value in values:
        if value.name in by_name:
            value.CopyFrom(by_name[value.name])


def _copy_fields(source: Message, target: Message, without: Sequence[str]) -> None:
    kept = {field.name: value for field, value in source.ListFields() if field.name not in without}
    target.MergeFrom(type(source)(**kept))


def _sort_like(values: Any, originals: Iterable[Any]) -> None:
    """Into the order that these names had, with new ones last. Runtimes feed inputs by position."""
    position = {each.name: index for index, each in enumerate(originals)}
    values.sort(key=lambda value: position.get(value.name, len(position)))
