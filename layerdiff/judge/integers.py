"""What integer kernels do that a graph does not say: they round a float bias, and on some CPUs their sums saturate."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerdiff.graph.model import Model, Node
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.ops.base import Call
from layerdiff.numerics.ops.saturating import lost_in_conv, lost_in_matmul
from layerdiff.numerics.stats import gap

SATURATED = "saturated sums"
STEP_SLACK = 1.01  # steps: the prediction starts from a rounded result, and the kernel rounds again
FLOAT_SLACK = 1e-4  # of a result's largest value: FP32's rounding of a long sum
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


def lost_to_saturation(node: Node, codes: Array, zero: Array | None, weights: Array) -> Array | None:
    """What saturating adds to each of a product's integer sums. None for operands that do not saturate.

    ONNX Runtime shifts signed activations to unsigned ones on x86.
    """
    if weights.dtype != np.int8 or codes.dtype not in (np.uint8, np.int8) or node.attributes.get("channels_last"):
        return None
    shift = 128 * (codes.dtype == np.int8)
    unsigned = codes.astype(np.int16) + shift
    if "Conv" in node.op:
        call = Call(node.op, [unsigned, weights], node.attributes, 0, 1)
        return lost_in_conv(call, shift + (0 if zero is None else int(zero.item())))
    return lost_in_matmul(
        unsigned.T if node.attributes.get("transA") else unsigned,
        weights.T if node.attributes.get("transB") else weights,
    )


def along_columns(node: Node, scales: Array, result: Array) -> Array:
    """A product's scales, which may be one for each column or channel, shaped to broadcast against its result."""
    return scales.reshape(-1, *[1] * (result.ndim - 2)) if "Conv" in node.op else scales


def saturation_reproduces(node: Node, values: Mapping[str, Any], actual: Array) -> bool:
    """Whether an integer operator gives this result if its sums saturate. `values` has its exact one too."""
    if node.op not in _WEIGHTS:
        return False
    operands, exact = [values.get(name) for name in node.padded_inputs(9)], values[node.outputs[0]]
    lost = lost_to_saturation(node, values[node.inputs[0]], operands[2], values[node.inputs[_WEIGHTS[node.op][0]]])
    if lost is None or not lost.any() or actual.shape != exact.shape:
        return False
    if node.op.endswith("Integer"):
        return np.array_equal(actual, exact + lost)
    scales = values[node.inputs[1]] * values[node.inputs[4]] * node.attributes.get("alpha", 1)
    moved, result_scale = lost * along_columns(node, scales, lost), operands[7 if node.op == "QGemm" else 6]
    if result_scale is None:
        return is_within(actual, exact + moved, FLOAT_SLACK * np.abs(exact).max())
    ends = np.iinfo(exact.dtype).min, np.iinfo(exact.dtype).max
    known = ~np.isin(exact, ends) | (lost == 0)  # a result that was clipped no longer tells what its sum was
    return is_within(actual[known], np.clip(exact + moved / result_scale, *ends)[known], STEP_SLACK)


def is_within(actual: Array, predicted: Array, slack: Array | float) -> bool:
    return actual.shape == predicted.shape and bool(np.all(np.abs(gap(actual, predicted)) <= slack))
