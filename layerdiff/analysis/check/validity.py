"""What ONNX's checker and shape inference reject. They stop at the first error, so each node is put to them alone."""

import math
import re
from collections.abc import Iterator

import onnx
from onnx import TensorProto, checker, defs, helper, shape_inference

from layerdiff.analysis.check.problem import Problem
from layerdiff.core.text import dims
from layerdiff.graph import weights
from layerdiff.graph.model import Model, Node, graphs, spec_of, subgraphs

REJECTIONS = (checker.ValidationError, shape_inference.InferenceError, ValueError, RuntimeError, IndexError)
_EXPORT = "Export the model again, or mend the node."
_PER_AXIS_SINCE = 13


def reason(error: Exception) -> str:
    text = re.sub(r"\[\w+Error\] |\(op_type:[^)]*\): |Inference error\(s\): ", "", str(error)).split("==> Context")[0]
    return " ".join(text.split())[:300].rstrip(".") + "."


class Validity:
    def __init__(self, model: Model) -> None:
        self.model = model
        graph = model.proto.graph
        self.types = {value.name: value.type for value in graph.input}
        for tensor in graph.initializer:
            self.types.setdefault(tensor.name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        self.declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        self.data = {
            name: tensor for name, tensor in model.initializers.items() if math.prod(tensor.dims) <= weights.SMALL
        }
        self.problems = list(self._all())

    def _all(self) -> Iterator[Problem]:
        model, found = self.model, False
        for problem in (*self._wiring(), *(problem for node in model.nodes for problem in self._node(node))):
            found = True
            yield problem
        if not found:
            yield from self._whole()

    def _wiring(self) -> Iterator[Problem]:
        model = self.model
        defined = set(self.types) | {tensor.values.name for tensor in model.proto.graph.sparse_initializer}
        for node in model.nodes:
            for name in node.reads:
                if name not in defined:
                    yield Problem("invalid", node.name, node.op, f'reads "{name}", which nothing provides.', _EXPORT)
            for name in node.writes:
                if name in defined:
                    yield Problem("invalid", node.name, node.op, f'writes "{name}", which exists already.', _EXPORT)
                defined.add(name)
        for name in model.outputs:
            if name not in defined:
                yield Problem("invalid", None, "", f'Nothing computes the output "{name}".', "Remove or rename it.")
        if model.misplaced:
            what = "comes before a node that it reads from."
            yield Problem("invalid", model.misplaced.name, model.misplaced.op, what, "Sort the nodes; `check -o` does.")
        if "" not in model.opsets and any(node.standard for node in model.nodes):
            yield Problem("invalid", None, "", "The model declares no opset.", "Export it again.")

    def _node(self, node: Node) -> Iterator[Problem]:
        inner = [Node(each) for graph in subgraphs(node.proto) for nested in graphs(graph) for each in nested.node]
        for each in (*inner, node):
            if problem := self._against_schema(each, typed=each is node):
                yield problem
        if node.op == "Constant" and (tensor := weights.of_constant(node.proto)) is not None:
            self.data[node.outputs[0]] = tensor
        for name in node.writes:
            if name in self.declared and name not in self.types:
                self.types[name] = self.declared[name].type
            elif name in self.declared and (clash := _clash(self.declared[name], self.types[name])):
                what = f'gives "{name}" as {clash}.'
                yield Problem(
                    "invalid", node.name, node.op, what, "Correct the declaration; `check -o` does.", tensor=name
                )

    def _against_schema(self, node: Node, typed: bool) -> Problem | None:
        model, domain = self.model, "" if node.standard else node.proto.domain
        if domain and domain not in model.opsets:
            what = f'is in the domain "{domain}", which the model does not import.'
            return Problem("invalid", node.name, node.op, what, "Add it to opset_import; `check -o` does.")
        if (
            domain
            or "" not in model.opsets
            or any(each.name == node.op and not each.domain for each in model.proto.functions)
        ):
            return None
        if (complaint := self._complaint(node, model.opset, typed)) is None:
            return None
        newer = range(model.opset + 1, defs.onnx_opset_version() + 1)
        if opset := next((each for each in newer if self._complaint(node, each, typed) is None), None):
            what = f"{complaint} That came with opset {opset}, and the model declares {model.opset}."
            advice = f"Export with opset_version={opset} or later; `layerdiff check -o` converts the file."
            return Problem("invalid", node.name, node.op, what, advice, opset)
        for older in range(model.opset - 1, 0, -1):
            if self._complaint(node, older, typed) is None and "attribute" in complaint:
                what = f"{complaint} That form ended with opset {older}, and the model declares {model.opset}."
                return Problem(
                    "invalid", node.name, node.op, what, "Export again: changing the number converts nothing."
                )
        if not defs.has(node.op):
            advice = "If it is a plugin, give it a domain of its own. TensorRT finds it either way."
            return Problem("invalid", node.name, node.op, "is no ONNX operator.", advice)
        return Problem("invalid", node.name, node.op, complaint, _EXPORT)

    def _complaint(self, node: Node, opset: int, typed: bool) -> str | None:
        """What is wrong with the node under this opset. If nothing is, its outputs' types are noted."""
        try:
            schema = defs.get_schema(node.op, opset)
        except defs.SchemaError:
            return "is not an operator of the declared opset."
        if unknown := [name for name in (item.name for item in node.proto.attribute) if name not in schema.attributes]:
            return f'has the attribute "{unknown[0]}", which the operator lacks here.'
        if not schema.min_input <= len(node.inputs) <= schema.max_input:
            return f"has {len(node.inputs)} inputs, which the operator does not take here."
        per_tensor = node.op.endswith("uantizeLinear") and opset < _PER_AXIS_SINCE and len(node.inputs) > 1
        if per_tensor and (scale := self.model.value(node.inputs[1])) is not None and scale.size > 1:
            return "has a scale for each channel."
        if any(subgraphs(node.proto)):
            return None
        imports = [helper.make_opsetid("", opset)]
        known = typed and all(name in self.types and _has_type(self.types[name]) for name in node.reads)
        try:
            if known:
                types = {name: self.types[name] for name in node.reads}
                data = {name: self.data[name] for name in node.reads if name in self.data}
                types[""] = onnx.TypeProto()
                self.types |= shape_inference.infer_node_outputs(schema, node.proto, types, data, None, imports)
            else:
                context = checker.C.CheckerContext()
                context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
                checker.check_node(node.proto, context)
        except REJECTIONS as error:
            return f"is rejected: {reason(error)}"
        return None

    def _whole(self) -> Iterator[Problem]:
        """Whatever the checker knows beyond single nodes. Weights on disk stand in as inputs."""
        proto = self.model.copy_proto()
        graph, fed = proto.graph, {spec.name for spec in self.model.inputs}
        stored = [tensor for tensor in graph.initializer if not weights.is_external(tensor)]
        absent = [tensor.name for tensor in graph.initializer if weights.is_external(tensor) and tensor.name not in fed]
        graph.input.extend(helper.make_value_info(name, self.types[name]) for name in absent)
        del graph.initializer[:]
        graph.initializer.extend(stored)
        try:
            checker.check_model(proto, full_check=True)
        except REJECTIONS as error:
            named = re.search(r"(?:node name|Name): (.*?)(?:\):| OpType)", str(error))
            node = self.model.by_name.get(named[1]) if named else None
            if node:
                yield Problem("invalid", node.name, node.op, f"is rejected: {reason(error)}", _EXPORT)
            else:
                yield Problem("invalid", None, "", f"ONNX's checker says: {reason(error)}", "Export the model again.")


def _has_type(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    return which is not None and (which != "tensor_type" or kind.tensor_type.elem_type != TensorProto.UNDEFINED)


def _clash(declared: onnx.ValueInfoProto, inferred: onnx.TypeProto) -> str | None:
    said, found = spec_of(declared), spec_of(helper.make_value_info("", inferred))
    if said.dtype is not None and found.dtype is not None and said.dtype != found.dtype:
        return f"{found.dtype}, but it is declared as {said.dtype}"
    if said.shape is None or found.shape is None:
        return None
    pairs = zip(said.shape, found.shape, strict=False)
    if len(said.shape) != len(found.shape) or any(
        a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    ):
        return f"{dims(found.shape)}, but it is declared as {dims(said.shape)}"
    return None
