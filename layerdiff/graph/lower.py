"""Integer operators, as ONNX Runtime's quantizer writes them, spelled as float operators between Q and DQ nodes."""

from collections.abc import Container
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerdiff.graph.edit import with_nodes
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array

# The float operator; where each operand's (codes, scale, zero) begins; the result's scale; the bias.
_OPERATORS: dict[str, tuple[str, tuple[int, ...], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    **{f"QLinear{op}": (op, (0, 3), 6, None) for op in ("MatMul", "Add", "Mul")},
    **{
        f"QLinear{op}": (op, (0,), 3, None)
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
    "QLinearWhere": ("Where", (1, 4), 7, None),
    "QLinearConcat": ("Concat", (), 0, None),
}
_INTEGER = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


@dataclass
class Lowered:
    """The model is for reading and for taking quantizers out: its DQ nodes may be newer than its opset."""

    model: Model
    origin: dict[str, str] = field(default_factory=dict)  # of each new node: the operator that it stands for


class _Lowering:
    def __init__(self, model: Model) -> None:
        self.model, self.fresh = model, model.namer()
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.origin: dict[str, str] = {}
        self.replaced: set[str] = set()

    def add(self, node: Node, op: str, inputs: list[str], output: str = "", **attributes: object) -> str:
        name = node.name if op in node.op.replace("NBits", "") else self.fresh(f"{node.name}.{op}")
        self.origin[name] = node.name
        self.replaced.add(node.name)
        output = output or self.fresh(f"{name}.out")
        self.nodes.append(helper.make_node(op, inputs, [output], name, **attributes))  # type: ignore[arg-type]
        return output

    def constant(self, name: str, value: Array) -> str:
        self.constants.append(numpy_helper.from_array(value, self.fresh(name)))
        return self.constants[-1].name

    def dequantized(self, node: Node, triple: list[str], axis: int) -> str:
        scale = self.model.value(triple[1])
        return self.add(node, "DequantizeLinear", triple, **({"axis": axis} if np.size(scale) > 1 else {}))  # type: ignore[arg-type]

    def operator(self, node: Node) -> None:
        op, starts, result, bias = _OPERATORS[node.op]
        inputs = node.inputs + [""] * 9
        attributes = {key: value for key, value in node.attributes.items() if key not in ("channels_last", "opset")}
        axis = 0 if op == "Conv" or attributes.get("transB") else -1
        operands = inputs[: op == "Where"]
        operands += [
            self.dequantized(node, inputs[at : at + 3], axis) for at in starts or range(2, len(node.inputs), 3)
        ]
        if bias and inputs[bias]:
            codes, one, other = (self.model.value(inputs[at]) for at in (bias, 1, 4))
            assert codes is not None and one is not None and other is not None
            scale = np.float32(attributes.get("alpha", 1)) * one * other
            stored = self.constant(f"{inputs[bias]}.scale", scale.reshape(-1) if scale.size > 1 else scale.reshape(()))
            operands.append(self.add(node, "DequantizeLinear", [inputs[bias], stored], axis=0))
        if not inputs[result]:
            self.add(node, op, operands, node.outputs[0], **attributes)
            return
        exact = self.add(node, op, operands, **attributes)
        self.add(node, "QuantizeLinear", [exact, *inputs[result : result + 2]], node.outputs[0])

    def integer(self, node: Node) -> None:
        """An integer product, a Cast, and a Mul by the product of the two scales."""
        model = self.model
        casts = model.consumers.get(node.outputs[0], [])
        products = model.consumers.get(casts[0].outputs[0], []) if [each.op for each in casts] == ["Cast"] else []
        if [each.op for each in products] != ["Mul"]:
            return
        [factor] = (name for name in products[0].inputs if name != casts[0].outputs[0])
        if not (scales := model.producer.get(factor)) or scales.op != "Mul":
            return
        inputs, ordered = [*node.inputs, "", ""], sorted(scales.inputs, key=lambda name: name in model.static)
        axis = -1 if node.op == "MatMulInteger" else 0
        operands = [self.dequantized(node, [inputs[at], ordered[at], inputs[at + 2]], axis) for at in (0, 1)]
        self.add(node, _INTEGER[node.op], operands, products[0].outputs[0], **node.attributes)
        self.replaced |= {casts[0].name, products[0].name}

    def packed(self, node: Node) -> None:
        """Four-bit weights, two to a byte, in blocks along the summed axis."""
        inputs = node.inputs + [""] * 3
        codes, scales, zeros = (self.model.value(name) for name in inputs[1:4])
        rows, columns, block = (node.attributes[key] for key in ("K", "N", "block_size"))
        if codes is None or scales is None or node.attributes.get("bits", 4) != 4 or any(inputs[4:]):
            return
        if zeros is not None and zeros.dtype != np.uint8:
            return

        def unpacked(pairs: Array, length: int) -> Array:
            halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(columns, -1)
            return halves[:, :length].T.astype(ml_dtypes.uint4)

        scales = scales.reshape(columns, -1).T
        zeros = np.full(scales.shape, 8, ml_dtypes.uint4) if zeros is None else unpacked(zeros, len(scales))
        parts = {"_quantized": unpacked(codes, rows), "_scale": scales, "_zero_point": zeros}
        triple = [self.constant(inputs[1].removesuffix("_Q4") + part, value) for part, value in parts.items()]
        weights = self.add(node, "DequantizeLinear", triple, axis=0, block_size=block)
        self.add(node, "MatMul", [inputs[0], weights], node.outputs[0])


def lower(model: Model, only: Container[str] | None = None) -> Lowered:
    """Every such operator that is known, or `only` those of these names."""
    lowering = _Lowering(model)
    for node in model.nodes:
        if (only is not None and node.name not in only) or node.attributes.get("channels_last"):
            continue
        if node.op in _OPERATORS:
            bias = _OPERATORS[node.op][3]
            biased = bias is not None and any(node.inputs[bias : bias + 1])
            if not biased or all(model.value(node.inputs[at or 0]) is not None for at in (bias, 1, 4)):
                lowering.operator(node)
        elif node.op in _INTEGER:
            lowering.integer(node)
        elif node.op == "MatMulNBits":
            lowering.packed(node)
    kept = [node.proto for node in model.nodes if node.name not in lowering.replaced]
    return Lowered(with_nodes(model, [*kept, *lowering.nodes], lowering.constants), lowering.origin)
