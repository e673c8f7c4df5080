"""ONNX Runtime's activations with a bias, and its products with an activation or a transpose."""

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call, Computed, Unsupported
from layerdiff.numerics.ops.composing import composed, plus, refuse_unknown, step

_GELU_SLOPE = 1.13  # its steepest
# The names of each activation's parameters, and its steepest slope unless a parameter makes it steeper.
_ACTIVATIONS: dict[str, tuple[tuple[str, ...], float]] = {
    "Relu": ((), 1.0),
    "Tanh": ((), 1.0),
    "Sigmoid": ((), 0.25),
    "Softplus": ((), 1.0),
    "Softsign": ((), 1.0),
    "HardSwish": ((), 1.5),
    "LeakyRelu": (("alpha",), 1.0),
    "Elu": (("alpha",), 1.0),
    "HardSigmoid": (("alpha", "beta"), 0.0),
}
_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def _biased_gelu(x: Array, bias: Array | None, approximate: str) -> Computed:
    if bias is None:
        return step("Gelu", x, approximate=approximate)
    total = step("Add", x, bias)
    return composed(total, step("Gelu", total.values[0], approximate=approximate), lambda: _GELU_SLOPE)


def gelu(call: Call) -> Computed:
    """Gelu, BiasGelu and FastGelu."""
    refuse_unknown(call, inputs=2)
    return _biased_gelu(call.inputs[0], call.optional(1), "tanh" if call.op == "FastGelu" else "none")


def _gated(gate: Computed, x: Array, sizes: Array) -> Computed:
    """`x` times the gate, where `sizes` are those of the terms that `x` is the sum of."""
    y = x * gate.values[0]
    product = Computed([y], lambda: sizes * np.abs(gate.values[0]) + np.abs(y))
    return composed(gate, product, lambda: np.abs(x))


def quick_gelu(call: Call) -> Computed:
    refuse_unknown(call, "alpha", inputs=1)
    x = call.inputs[0]
    return _gated(step("Sigmoid", call.get("alpha", float(np.float32(1.702))) * x), x, np.abs(x))


def split_gelu(call: Call) -> Computed:
    refuse_unknown(call, inputs=2)
    (x, gate), (bias, gate_bias) = (np.split(each, 2, axis=-1) for each in call.inputs)
    return _gated(_biased_gelu(gate, gate_bias, "none"), x + bias, np.abs(x) + np.abs(bias))


def _activated(product: Computed, op: str | None, parameters: list[float]) -> Computed:
    """The slope is the steepest, since rounding can carry a sum across a kink."""
    if not op:
        return product
    if op == "Clip":
        low, high = parameters
        return composed(product, Computed([np.clip(product.values[0], low, high)]), lambda: 1.0)
    if op not in _ACTIVATIONS or len(parameters) < len(_ACTIVATIONS[op][0]):
        raise Unsupported
    names, slope = _ACTIVATIONS[op]
    attributes = dict(zip(names, parameters, strict=False))
    steepest = max(slope, abs(attributes.get("alpha", 0.0)))
    return composed(product, step(op, product.values[0], **attributes), lambda: steepest)


def gemm(call: Call) -> Computed:
    parameters = ("activation_alpha", "activation_beta")
    refuse_unknown(call, "alpha", "beta", "transA", "transB", "activation", *parameters, inputs=3)
    given = [call.get(name) for name in parameters if name in call.attributes]
    return _activated(step("Gemm", *call.inputs, **call.attributes), call.get("activation"), given)


def conv(call: Call) -> Computed:
    refuse_unknown(call, *_CONV_ATTRIBUTES, "activation", "activation_params", inputs=4)
    product = step("Conv", *call.inputs[:3], **call.attributes)
    if call.optional(3) is not None:
        product = plus(product, call.inputs[3])
    return _activated(product, call.get("activation"), call.get("activation_params", []))


def matmul(call: Call) -> Computed:
    refuse_unknown(call, "alpha", "transA", "transB", "transBatchA", "transBatchB", inputs=2)

    def laid_out(x: Array, side: str) -> Array:
        if call.get(f"transBatch{side}"):
            x = np.moveaxis(x, 0, -2)
        return x.swapaxes(-1, -2) if call.get(f"trans{side}") and x.ndim > 1 else x

    return step("MatMul", call.get("alpha", 1.0) * laid_out(call.inputs[0], "A"), laid_out(call.inputs[1], "B"))
