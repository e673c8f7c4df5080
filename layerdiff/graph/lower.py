"""Integer operators, as ONNX Runtime's quantizer writes them, spelled as float operators between Q and DQ nodes."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.surgery import Surgery
from layerdiff.numerics.formats import Array
from layerdiff.numerics.packing import PACKABLE_BITS


@dataclass(frozen=True)
class _Layout:
    """Where a fused quantized operator keeps what, by the positions of its inputs."""

    float_op: str
    operands: tuple[int, ...] | None  # where each (codes, scale, zero) begins; None for all that follow the result's
    result: int  # the result's scale, and after it its zero point
    bias: int | None = None


_ELEMENTWISE = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_FUSED = {
    "QLinearConv": _Layout("Conv", (0, 3), 6, bias=8),
    "QGemm": _Layout("Gemm", (0, 3), 7, bias=6),
    "QLinearWhere": _Layout("Where", (1, 4), 7),
    "QLinearConcat": _Layout("Concat", None, 0),
    **{f"QLinear{op}": _Layout(op, (0, 3), 6) for op in ("MatMul", "Add", "Mul")},
    **{f"QLinear{op}": _Layout(op, (0,), 3) for op in _ELEMENTWISE},
}
_INTEGER = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
# ONNX Runtime's float operator, and where each of its operands is: as it is, or as codes, scale and zero point.
_Operands = Sequence[int | tuple[int, int, int]]
_WITH_FLOAT_OPERANDS: dict[str, tuple[str, _Operands]] = {
    "QAttention": ("Attention", [(0, 3, 6), (1, 4, 7), 2, 5, 8]),
    "QEmbedLayerNormalization": ("EmbedLayerNormalization", [0, 1, *((at, at + 6, at + 11) for at in range(2, 7)), 7]),
}
PACKING = "packing"  # an attribute of a DQ node here: the operator whose definition says how its codes are packed


@dataclass(frozen=True)
class Lowered:
    """The model is for reading and for taking quantizers out: no runtime need know its DQ nodes."""

    model: Model
    origin: dict[str, str]  # of each new node: the operator that it stands for


def lower(model: Model, only: Container[str] | None = None) -> Lowered:
    """Every such operator that is known, or `only` those of these names."""
    lowering = _Lowering(model)
    for node in model.nodes:
        if (only is not None and node.name not in only) or node.attributes.get("channels_last"):
            continue
        if node.op in _FUSED:
            lowering.fused(node, _FUSED[node.op])
        elif node.op in _INTEGER:
            lowering.integer(node)
        elif node.op in _WITH_FLOAT_OPERANDS:
            lowering.with_float_operands(node, *_WITH_FLOAT_OPERANDS[node.op])
        elif node.op == "DynamicQuantizeLSTM":
            lowering.recurrent(node)
        elif node.has(Trait.PACKED_WEIGHTS):
            lowering.packed(node)
    return Lowered(lowering.surgery.finish(), lowering.origin)


class _Lowering:
    """Each method replaces one kind of operator, or leaves a node alone whose form it does not know."""

    def __init__(self, model: Model) -> None:
        self.model, self.surgery = model, Surgery(model)
        self.origin: dict[str, str] = {}

    def fused(self, node: Node, layout: _Layout) -> None:
        surgery, inputs = self.surgery, node.padded_inputs(9)
        attributes = {key: value for key, value in node.attributes.items() if key not in ("channels_last", "opset")}
        bias = "" if layout.bias is None else inputs[layout.bias]
        bias_scale = self._bias_scale(node, bias) if bias else None
        if bias and bias_scale is None:
            return
        surgery.remove(node)
        axis = 0 if layout.float_op == "Conv" or attributes.get("transB") else -1
        operands = [surgery.tensor(inputs[0])] if layout.float_op == "Where" else []
        starts = layout.operands or range(2, len(node.inputs), 3)
        operands += [self._dequantized(node, inputs[start : start + 3], axis) for start in starts]
        if bias_scale is not None:
            scale = surgery.constant(f"{bias}.scale", bias_scale)
            operands.append(self._add_helper(node, "DequantizeLinear", [surgery.tensor(bias), scale], axis=0))
        result = surgery.tensor(node.outputs[0])
        if not inputs[layout.result]:
            self._add_main(node, layout.float_op, operands, result, attributes)
            return
        exact = surgery.variable(f"{node.name}.out")
        self._add_main(node, layout.float_op, operands, exact, attributes)
        grid = map(surgery.tensor, inputs[layout.result : layout.result + 2])
        self._add_helper(node, "QuantizeLinear", [exact, *grid], result)

    def _bias_scale(self, node: Node, bias: str) -> Array | None:
        """An integer bias counts in the product of the operands' scales. None unless all three are constants."""
        first, second = self.model.value(node.inputs[1]), self.model.value(node.inputs[4])
        if first is None or second is None or self.model.value(bias) is None:
            return None
        scale = np.float32(node.attributes.get("alpha", 1)) * first * second
        return scale.reshape(-1) if scale.size > 1 else scale.reshape(())

    def integer(self, node: Node) -> None:
        """An integer product, a Cast, and a Mul by the product of the two scales."""
        model = self.model
        cast = model.only_reader(node.outputs[0], "Cast")
        scaling = model.only_reader(cast.outputs[0], "Mul") if cast else None
        if cast is None or scaling is None:
            return
        [factor] = (name for name in scaling.inputs if name != cast.outputs[0])
        scales = model.producer.get(factor)
        if scales is None or scales.op != "Mul":
            return
        for replaced in (node, cast, scaling):
            self.surgery.remove(replaced)
        data, weights, data_zero, weights_zero = node.padded_inputs(4)
        data_scale, weights_scale = sorted(scales.inputs, key=lambda name: name in model.static)
        axis = -1 if node.op == "MatMulInteger" else 0
        operands = [
            self._dequantized(node, [data, data_scale, data_zero], axis),
            self._dequantized(node, [weights, weights_scale, weights_zero], axis),
        ]
        self._add_main(node, _INTEGER[node.op], operands, self.surgery.tensor(scaling.outputs[0]), node.attributes)

    def with_float_operands(self, node: Node, op: str, layout: _Operands) -> None:
        surgery, inputs, operands = self.surgery, node.padded_inputs(18), list[gs.Tensor]()
        for at in layout:
            names = [inputs[at]] if isinstance(at, int) else [inputs[each] for each in at]
            operands.append(self._dequantized(node, names, -1) if names[1:] and names[0] else surgery.tensor(names[0]))
        self._replace(node, op, operands, node.proto.domain)

    def recurrent(self, node: Node) -> None:
        """Its weights are stored transposed. What it does to its activations inside cannot be spelled out."""
        surgery, inputs = self.surgery, node.padded_inputs(12)
        operands = [surgery.tensor(name) for name in inputs[:8]]
        for at, scale in ((1, 8), (2, 10)):
            given = [surgery.tensor(inputs[each]) for each in (at, scale, scale + 1)]
            weights = self._add_helper(node, "DequantizeLinear", given, **{PACKING: node.op})
            operands[at] = self._add_helper(node, "Transpose", [weights], perm=[0, 2, 1])
        self._replace(node, "LSTM", operands, None)

    def packed(self, node: Node) -> None:
        """The codes stay as they are, so that a large model's are never all unpacked at once."""
        surgery, inputs, is_gather = self.surgery, node.padded_inputs(6), node.op == "GatherBlockQuantized"
        data, stored = (inputs[1], [inputs[0], *inputs[2:4]]) if is_gather else (inputs[0], inputs[1:5])
        is_known = node.attributes.get("bits", 4) in PACKABLE_BITS and not node.attributes.get("weight_prepacked")
        if not is_known or any(name and self.model.value(name) is None for name in stored):
            return
        surgery.remove(node)
        attributes = {**node.attributes, PACKING: node.op}
        weights = self._add_helper(node, "DequantizeLinear", [*map(surgery.tensor, stored)], **attributes)
        result, bias = surgery.tensor(node.outputs[0]), inputs[5]
        if is_gather:
            axis = node.attributes.get("gather_axis", 0)
            self._add_main(node, "Gather", [weights, surgery.tensor(data)], result, {"axis": axis})
            return
        product = surgery.variable(f"{node.name}.product") if bias else result
        self._add_main(node, "MatMul", [surgery.tensor(data), weights], product, {})
        if bias:
            self._add_helper(node, "Add", [product, surgery.tensor(bias)], result)

    def _replace(self, node: Node, op: str, operands: list[gs.Tensor], domain: str | None) -> None:
        """With another operator that has the same attributes and results."""
        edited = self.surgery.node(node)
        while operands[-1].is_empty():
            operands.pop()
        edited.op, edited.domain, edited.inputs = op, domain, operands
        self.origin[node.name] = node.name

    def _dequantized(self, node: Node, triple: Sequence[str], axis: int) -> gs.Tensor:
        scale = self.model.value(triple[1])
        attributes: dict[str, Any] = {"axis": axis} if scale is not None and scale.size > 1 else {}
        return self._add_helper(node, "DequantizeLinear", [*map(self.surgery.tensor, triple)], **attributes)

    def _add_main(
        self, node: Node, op: str, inputs: Sequence[gs.Tensor], result: gs.Tensor, attributes: dict[str, Any]
    ) -> None:
        """The float operator, which takes over the node's name."""
        self.origin[node.name] = node.name
        self.surgery.add(op, inputs, result, node.name, **attributes)

    def _add_helper(
        self, node: Node, op: str, inputs: Sequence[gs.Tensor], result: gs.Tensor | None = None, **attributes: Any
    ) -> gs.Tensor:
        name = self.surgery.fresh(f"{node.name}.{op}")
        self.origin[name] = node.name
        return self.surgery.add(op, inputs, result or self.surgery.variable(f"{name}.out"), name, **attributes)
