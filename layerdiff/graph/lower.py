"""Integer operators, as ONNX Runtime's quantizer writes them, spelled as float operators between Q and DQ nodes."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from layerdiff.graph.model import Model, Node
from layerdiff.graph.surgery import Surgery
from layerdiff.numerics.formats import Array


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


@dataclass(frozen=True)
class Lowered:
    """The model is for reading and for taking quantizers out: its DQ nodes may be newer than its opset."""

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
        elif node.op == "MatMulNBits":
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

    def packed(self, node: Node) -> None:
        """Four-bit weights, two to a byte, in blocks along the summed axis."""
        surgery, inputs = self.surgery, node.padded_inputs(4)
        codes, scales, zeros = (self.model.value(name) for name in inputs[1:4])
        rows, columns, block = (node.attributes[key] for key in ("K", "N", "block_size"))
        if codes is None or scales is None or node.attributes.get("bits", 4) != 4 or any(inputs[4:]):
            return
        if zeros is not None and zeros.dtype != np.uint8:
            return

        def unpacked(pairs: Array, length: int) -> Array:
            halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(columns, -1)
            return halves[:, :length].T.astype(ml_dtypes.uint4)

        surgery.remove(node)
        scales = scales.reshape(columns, -1).T
        zeros = np.full(scales.shape, 8, ml_dtypes.uint4) if zeros is None else unpacked(zeros, len(scales))
        parts = {"_quantized": unpacked(codes, rows), "_scale": scales, "_zero_point": zeros}
        triple = [surgery.constant(inputs[1].removesuffix("_Q4") + part, value) for part, value in parts.items()]
        weights = self._add_helper(node, "DequantizeLinear", triple, axis=0, block_size=block)
        self._add_main(node, "MatMul", [surgery.tensor(inputs[0]), weights], surgery.tensor(node.outputs[0]), {})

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
