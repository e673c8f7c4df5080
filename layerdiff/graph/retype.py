"""A graph's floats in another format, node by node, with Casts only where two formats meet."""

import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from layerdiff.graph import weights
from layerdiff.graph.edit import copy_of
from layerdiff.graph.files import relocate
from layerdiff.graph.model import Model, Node, captured, subgraphs
from layerdiff.graph.operators import Trait, traits_of
from layerdiff.numerics.formats import DTYPES, FORMATS, FP32, round_to

ELEMENT_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_FORMAT_OF = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_SCHEMA_TYPES = {"fp32": "tensor(float)", "fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}


def format_of(model: Model, name: str) -> str | None:
    spec = model.specs.get(name)
    return _FORMAT_OF.get(spec.dtype.name) if spec and spec.dtype is not None else None


def narrow_formats(model: Model) -> set[str]:
    """The 16-bit formats that the model itself asks for. It reads declarations only, so it is cheap."""
    graph = model.proto.graph
    types = {tensor.data_type for tensor in graph.initializer}
    types.update(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    types.update(node.attributes.get("to") for node in model.nodes if node.op == "Cast")
    return {name for name in DTYPES if ELEMENT_TYPES[name] in types}


@functools.cache
def _slots(op: str, opset: int, target: str) -> tuple[list[bool], list[bool]] | None:
    """For each formal input and output, whether it can take the format. BF16 came late, so the newest opset counts."""
    try:
        declared, newest = onnx.defs.get_schema(op, opset), onnx.defs.get_schema(op)
    except onnx.defs.SchemaError:
        return None
    if target == "bf16" and Trait.NO_BF16 in traits_of(op):
        return None
    if target == "bf16" and not any(_SCHEMA_TYPES[target] in slot.types for slot in (*newest.inputs, *newest.outputs)):
        return None
    wanted = _SCHEMA_TYPES["fp16" if target == "bf16" else target]
    # A float with a type variable of its own beside the data is a parameter, such as a region of interest.
    apart = {"Resize": 1, "Dropout": 1}.get(op, len(declared.inputs))
    takes = [wanted in slot.types and index < apart for index, slot in enumerate(declared.inputs)]
    return takes, [wanted in slot.types for slot in declared.outputs]


def _takes(slots: list[bool], index: int) -> bool:
    return bool(slots) and slots[min(index, len(slots) - 1)]


def convertible(model: Model, precision: str) -> list[Node]:
    """The nodes that `retype` moves to `precision` unless told to keep them."""
    chosen: dict[int, Node] = {}
    for node in model.nodes:
        slots = _slots(node.op, model.opset, precision) if node.standard else None
        if (
            slots is None
            or node.has(Trait.FIXED_TYPES, Trait.READS_SHAPE)
            or node.op == "Constant"
            or any(subgraphs(node.proto))
        ):
            continue
        specs = [model.specs.get(name) for name in (*node.reads, *node.writes)]
        if any(spec is None or spec.dtype is None or spec.optional for spec in specs):
            continue
        floats = [
            _takes(side, index)
            for side, names in zip(slots, (node.inputs, node.outputs), strict=True)
            for index, name in enumerate(names)
            if format_of(model, name)
        ]
        if any(floats) and (precision == "fp32" or not _computes_constant(model, node, chosen)):
            chosen[node.index] = node
    if precision != "fp32":  # constants on their way to a parameter that must stay exact, such as Resize's scales
        exact = [
            name
            for node in model.nodes
            for index, name in enumerate(node.inputs)
            if name in model.static and format_of(model, name) and not _converts(model, node, index, chosen, precision)
        ]
        for node in model.behind(exact, lambda name: name not in model.static or not format_of(model, name)):
            chosen.pop(node.index, None)
    return list(chosen.values())


def opset_for(model: Model, precision: str) -> int:
    """The lowest opset, from the model's own up, in which every convertible node may have this type."""
    ops = {node.op for node in convertible(model, precision)}

    def allows(op: str, opset: int) -> bool:
        schema = onnx.defs.get_schema(op, opset)
        return any(_SCHEMA_TYPES[precision] in slot.types for slot in (*schema.inputs, *schema.outputs))

    opsets = range(max(model.opset, 13 if precision == "bf16" else 1), onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if all(allows(op, opset) for op in ops)), model.opset)


def _computes_constant(model: Model, node: Node, chosen: dict[int, Node]) -> bool:
    """Arithmetic on shapes and constants is folded at build time, and gains nothing from a narrow format."""
    if not model.static.issuperset(node.writes):
        return False
    feeders = [model.producer[name] for name in node.reads if name in model.producer and format_of(model, name)]
    return not node.has(Trait.CARRIES_CONSTANTS) or any(
        each.op != "Constant" and each.index not in chosen for each in feeders
    )


def _converts(model: Model, node: Node, index: int, chosen: dict[int, Node], precision: str) -> bool:
    slots = _slots(node.op, model.opset, precision)
    return node.index in chosen and slots is not None and _takes(slots[0], index)


def _stored(values: np.ndarray, target: str, name: str) -> TensorProto:
    """Constants past the format's range stop at its largest value, as in TensorRT: a mask stays a mask."""
    rounded = round_to(values, FORMATS[target], "clamp")
    return numpy_helper.from_array(rounded.astype(DTYPES.get(target, np.dtype(np.float32))), name)


class _Retyper:
    """Tensors keep their names, so that they can still be compared; further forms of one get a suffix."""

    def __init__(self, model: Model, precision: str, keep: Collection[str], scratch: Path) -> None:
        self.model, self.precision, self.keep = model, precision, keep
        self.chosen = {node.index: node for node in convertible(model, precision)}
        self.fresh = model.namer()
        self.pinned = {*model.outputs, *(name for node in model.nodes for name in captured(node.proto))}
        self.forms: dict[str, dict[str, str]] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        scratch.mkdir(parents=True, exist_ok=True)
        self.scratch = scratch

    def build(self) -> Model:
        model = self.model
        with open(self.scratch / "retyped.bin", "wb") as self.file:
            for name in sorted(self.pinned):
                if self._is_constant(name):
                    self._form(name, format_of(model, name))
            for node in model.nodes:
                if not (node.op == "Constant" and self._is_constant(node.outputs[0])):
                    self._convert(node)
            used = {name for node in self.nodes for name in node.input} | self.pinned
            for name, tensor in model.initializers.items():
                if name in used and not self._is_constant(name):
                    self._keep(tensor)
        proto = model.copy_proto()
        graph = proto.graph
        inputs = [value for value in graph.input if value.name not in model.initializers]
        for field, items in ((graph.node, self.nodes), (graph.initializer, self.initializers), (graph.input, inputs)):
            del field[:]
            field.extend(items)
        del graph.value_info[:]
        proto.ir_version = max(proto.ir_version, 4)
        return Model(proto, self.scratch, model.label)

    def _keep(self, tensor: TensorProto) -> None:
        copy = TensorProto()
        copy.CopyFrom(tensor)
        weights.put_out(copy, self.model.folder, self.file, "retyped.bin")
        self.initializers.append(TensorProto.FromString(copy.SerializeToString()))

    def _is_constant(self, name: str) -> bool:
        node = self.model.producer.get(name)
        stored = name in self.model.initializers or (node and node.op == "Constant" and weights.of_constant(node.proto))
        return bool(stored) and format_of(self.model, name) is not None

    def _form(self, name: str, target: str | None) -> str:
        """The name of this tensor in the format, made when first asked for."""
        original = format_of(self.model, name)
        if target is None or original is None:
            return name
        constant = self._is_constant(name)
        forms = self.forms.setdefault(name, {} if constant else {original: name})
        if target not in forms:
            if constant and (values := self.model.value(name)) is not None:
                forms[target] = self.fresh(f"{name}.{target}") if forms else name
                self._keep(_stored(values, target, forms[target]))
            else:
                self._cast(name, target, self.fresh(f"{name}.{target}"))
        return forms[target]

    def _cast(self, name: str, target: str, result: str) -> None:
        forms = self.forms[name]
        label = self.fresh(f"{name}.to_{target}")
        self.nodes.append(
            helper.make_node("Cast", [next(iter(forms.values()))], [result], label, to=ELEMENT_TYPES[target])
        )
        forms[target] = result

    def _convert(self, node: Node) -> None:
        model, proto = self.model, copy_of(node.proto)
        chosen = node.index in self.chosen
        target = FP32.name if node.name in self.keep else self.precision
        for index, name in enumerate(node.inputs):
            if node.op in ("Shape", "Size", "Cast") and name in self.forms and self.forms[name]:
                proto.input[index] = next(iter(self.forms[name].values()))  # any form will do
            elif _converts(model, node, index, self.chosen, self.precision) and node.op != "Cast":
                proto.input[index] = self._form(name, target)
            else:
                proto.input[index] = self._form(name, format_of(model, name))
        self.nodes.append(proto)
        slots = _slots(node.op, model.opset, self.precision)
        for index, name in enumerate(node.outputs):
            original = format_of(model, name)
            if not (chosen and slots and original and _takes(slots[1], index)):
                continue
            self._set_type(proto, target)
            apart = name in self.pinned and target != original
            proto.output[index] = self.fresh(f"{name}.{target}") if apart else name
            self.forms[name] = {target: proto.output[index]}
            if apart:
                self._cast(name, original, name)

    def _set_type(self, proto: onnx.NodeProto, target: str) -> None:
        if proto.op_type == "Cast":
            next(item for item in proto.attribute if item.name == "to").i = ELEMENT_TYPES[target]
        elif proto.op_type == "ConstantOfShape":
            value = numpy_helper.to_array(proto.attribute[0].t) if proto.attribute else np.zeros(1)
            del proto.attribute[:]
            proto.attribute.append(helper.make_attribute("value", _stored(value, target, "")))


def retype(model: Model, precision: str, scratch: Path, keep: Collection[str] = ()) -> Model:
    """The model computing in `precision`, but for the nodes in `keep`. Inputs and outputs keep their types."""
    if model.proto.functions:
        from onnx import inliner

        model = relocate(inliner.inline_local_functions(model.proto), model.folder, model.label, scratch / "inlined")
    return _Retyper(model, precision, keep, scratch).build()
