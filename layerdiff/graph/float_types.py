"""Which float format a graph's tensors have, and which nodes could have another."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from onnx import TensorProto

from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.graph.contrib import signature_of
from layerdiff.graph.model import Model, Node, subgraphs
from layerdiff.graph.nested import count_nodes
from layerdiff.graph.operators import Trait, traits_of

ELEMENT_TYPES = {
    Precision.FP32: TensorProto.FLOAT,
    Precision.FP16: TensorProto.FLOAT16,
    Precision.BF16: TensorProto.BFLOAT16,
}
_BY_DTYPE = {"float32": Precision.FP32, "float16": Precision.FP16, "bfloat16": Precision.BF16}
_IN_SCHEMAS = {Precision.FP32: "tensor(float)", Precision.FP16: "tensor(float16)", Precision.BF16: "tensor(bfloat16)"}
FIRST_OPSET_WITH_BF16 = 13


def format_of(model: Model, name: str) -> Precision | None:
    spec = model.specs.get(name)
    return _BY_DTYPE.get(spec.dtype.name) if spec and spec.dtype is not None else None


def narrow_formats(model: Model) -> set[Precision]:
    """The 16-bit formats that the model itself asks for. It reads declarations only, so it is cheap."""
    return {precision for precision in SIXTEEN_BIT if ELEMENT_TYPES[precision] in model.declared_types}


def computes_in_fp16(model: Model) -> bool:
    """Whether some node does more with FP16 values than to cast or move them."""
    if Precision.FP16 not in narrow_formats(model):
        return False
    computing = (node for node in model.nodes if not node.has(Trait.EXACT, Trait.ROUNDS_ONCE))
    return any(format_of(model, name) is Precision.FP16 for node in computing for name in (*node.reads, *node.writes))


def narrow_formats_in(model: Model, nodes: Sequence[Node]) -> frozenset[Precision]:
    """The 16-bit formats of what these nodes read and write. Where a type is unknown, any that the model has."""
    declared = narrow_formats(model)
    if not declared:
        return frozenset()
    names = {name for node in nodes for name in (*node.reads, *node.writes)}
    hides_types = any(count_nodes(model, node) > 1 for node in nodes)
    if hides_types or any(name not in model.specs or model.specs[name].dtype is None for name in names):
        return frozenset(declared)
    return frozenset(each for each in declared if any(format_of(model, name) is each for name in names))


@dataclass(frozen=True)
class Slots:
    """For each formal input and output of an operator, whether it can take a format. The last may be variadic."""

    inputs: list[bool]
    outputs: list[bool]

    def takes(self, index: int) -> bool:
        return bool(self.inputs) and self.inputs[min(index, len(self.inputs) - 1)]

    def gives(self, index: int) -> bool:
        return bool(self.outputs) and self.outputs[min(index, len(self.outputs) - 1)]


def _allows(schema: onnx.defs.OpSchema, precision: Precision) -> bool:
    return any(_IN_SCHEMAS[precision] in slot.types for slot in (*schema.inputs, *schema.outputs))


def slots_of(model: Model, node: Node, precision: Precision) -> Slots | None:
    """None if its operator cannot have this format, or is not known."""
    if (signature := signature_of(node.proto)) is None:
        return _standard_slots(node.op, model.opset, precision) if node.standard else None
    if precision == Precision.BF16 and not signature.has_bf16:
        return None
    return Slots(
        [position not in signature.fp32_operands for position in range(len(node.inputs))],
        [signature.follows(position) for position in range(len(node.outputs))],
    )


@functools.cache
def _standard_slots(op: str, opset: int, precision: Precision) -> Slots | None:
    """BF16 came late, so the newest opset says whether an operator can have it."""
    try:
        declared, newest = onnx.defs.get_schema(op, opset), onnx.defs.get_schema(op)
    except onnx.defs.SchemaError:
        return None
    if precision == Precision.BF16 and (Trait.NO_BF16 in traits_of(op) or not _allows(newest, precision)):
        return None
    wanted = _IN_SCHEMAS[Precision.FP16 if precision == Precision.BF16 else precision]
    # A float with a type variable of its own beside the data is a parameter, such as a region of interest.
    data_inputs = 1 if op in ("Resize", "Dropout") else len(declared.inputs)
    return Slots(
        [wanted in slot.types and index < data_inputs for index, slot in enumerate(declared.inputs)],
        [wanted in slot.types for slot in declared.outputs],
    )


def convertible(model: Model, precision: Precision) -> list[Node]:
    """The nodes that `retype` moves to `precision` unless told to keep them."""
    chosen: dict[int, Node] = {}
    narrowing = precision != Precision.FP32
    for node in model.nodes:
        if _has_convertible_floats(model, node, precision) and not (
            narrowing and _computes_constant(model, node, chosen)
        ):
            chosen[node.index] = node
    if narrowing:
        for node in _behind_exact_parameters(model, chosen, precision):
            chosen.pop(node.index, None)
    return list(chosen.values())


def _has_convertible_floats(model: Model, node: Node, precision: Precision) -> bool:
    slots = slots_of(model, node, precision)
    if slots is None or node.has(Trait.FIXED_TYPES, Trait.READS_SHAPE):
        return False
    if node.op == "Constant" or any(subgraphs(node.proto)):
        return False
    specs = [model.specs.get(name) for name in (*node.reads, *node.writes)]
    if any(spec is None or spec.dtype is None or spec.optional for spec in specs):
        return False
    reads_one = any(format_of(model, name) and slots.takes(index) for index, name in enumerate(node.inputs))
    return reads_one or any(format_of(model, name) and slots.gives(index) for index, name in enumerate(node.outputs))


def _computes_constant(model: Model, node: Node, chosen: dict[int, Node]) -> bool:
    """Arithmetic on shapes and constants is folded at build time, and gains nothing from a narrow format."""
    if not model.static.issuperset(node.writes):
        return False
    if not node.has(Trait.CARRIES_CONSTANTS):
        return True
    feeders = [model.producer[name] for name in node.reads if name in model.producer and format_of(model, name)]
    return any(each.op != "Constant" and each.index not in chosen for each in feeders)


def _behind_exact_parameters(model: Model, chosen: dict[int, Node], precision: Precision) -> list[Node]:
    """The nodes that take a constant to an operand that must stay exact, such as Resize's scales."""
    exact = []
    for node in model.nodes:
        slots = slots_of(model, node, precision) if node.index in chosen else None
        for index, name in enumerate(node.inputs):
            if name in model.static and format_of(model, name) and not (slots and slots.takes(index)):
                exact.append(name)
    return model.behind(exact, lambda name: name not in model.static or not format_of(model, name))


def opset_for(model: Model, nodes: Iterable[Node], precision: Precision) -> int:
    """The lowest opset, from the model's own up, in which these convertible nodes may have this type."""
    ops = {node.op for node in nodes if signature_of(node.proto) is None}
    lowest = max(model.opset, FIRST_OPSET_WITH_BF16) if precision == Precision.BF16 else model.opset
    for opset in range(lowest, onnx.defs.onnx_opset_version() + 1):
        if all(_allows(onnx.defs.get_schema(op, opset), precision) for op in ops):
            return opset
    return model.opset
