"""What integer kernels do that a graph does not say: they round a float bias, and on some CPUs their sums saturate."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array, is_unquantized_float

SATURATED = "saturated sums"
# The positions of the weights and of their zero point.
_WEIGHTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "QGemm": (3, 5),
}


def bias_step(model: Model, node: Node) -> Array | None:
    """Between two DQ nodes, a product adds its bias in units of the two scales."""
    if node.op not in ("Conv", "ConvTranspose", "Gemm") or len(node.inputs) < 3 or node.inputs[2] not in model.static:
        return None
    feeders = [model.producer.get(name) for name in node.inputs[:2]]
    one, other = (model.value(each.inputs[1]) if each and each.op == "DequantizeLinear" else None for each in feeders)
    return None if one is None or other is None or one.size > 1 else np.ravel(one * other).astype(np.float64)


def with_integer_bias(model: Model, node: Node, operands: dict[str, Any]) -> dict[str, Any]:
    if (step := bias_step(model, node)) is None:
        return operands
    bias = operands[node.inputs[2]]
    fits = is_unquantized_float(bias) and step.size in (1, bias.size)
    return operands | {node.inputs[2]: (np.rint(bias.ravel() / step) * step).reshape(bias.shape)} if fits else operands


def unsigned_weights(node: Node, values: Mapping[str, Any]) -> tuple[Node, dict[str, Any]] | None:
    """The same product on unsigned weights. Without VNNI, x86 adds unsigned times signed bytes in 16 bits."""
    if node.op not in _WEIGHTS:
        return None
    at, zero_at = _WEIGHTS[node.op]
    inputs = node.padded_inputs(zero_at + 1)
    if values[inputs[0]].dtype != np.uint8 or values[inputs[at]].dtype != np.int8:
        return None
    shifted = {}
    for index, value in ((at, values[inputs[at]]), (zero_at, values.get(inputs[zero_at], np.zeros((), np.int8)))):
        inputs[index] = f"{node.outputs[0]}.unsigned{index}"
        shifted[inputs[index]] = np.asarray(value.astype(np.int16) + 128).astype(np.uint8)
    proto = type(node.proto).FromString(node.proto.SerializeToString())
    proto.input[:] = inputs
    return Node(proto), {**values, **shifted}
