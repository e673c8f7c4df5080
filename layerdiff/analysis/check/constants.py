"""Constants that FP16 cannot hold, and scales that cannot be right."""

from collections.abc import Iterator

import numpy as np
from onnx import helper

from layerdiff.analysis.check.problem import Problem
from layerdiff.analysis.check.validity import Validity
from layerdiff.graph.model import Model, Node, spec_of
from layerdiff.graph.operators import Trait
from layerdiff.numerics.formats import FP16, is_unquantized_float

_VANISHES = 2.0**-25
_ADVICE = "Keep it in FP32: `layerdiff fix --precision fp16` finds the fewest nodes for that."


def outside_fp16(model: Model) -> Iterator[Problem]:
    for name in model.consumers:
        values = model.value(name)
        if values is None or not is_unquantized_float(values) or values.itemsize == 2 or not values.size:
            continue
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            finite = values[np.isfinite(values)]
            low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        size = max(high, -low)
        for node in model.consumers[name] if size > FP16.largest or 0 < size < _VANISHES else ():
            if node.op == "Identity" or node.has(Trait.QUANTIZED):
                continue
            narrowed = node.op == "Cast" and node.attributes.get("to") == 10
            if size > FP16.largest:
                # A huge negative number is a mask, and stays one; so does a bound or a filler.
                harmful = (node.has(Trait.ARITHMETIC) or narrowed) and (
                    high > FP16.largest or (high > 0 and node.op != "Add")
                )
                what = f"reads a constant of {high if high > -low else low:.3g}, past FP16's {FP16.largest:,.0f}."
            else:
                harmful = node.has(Trait.SCALES)  # an epsilon matters only near zero
                what = f"reads a constant of {size:.3g}, which is zero in FP16."
            yield Problem("range", node.name, node.op, what, _ADVICE, risk=not harmful)


def scales(validity: Validity) -> Iterator[Problem]:
    model = validity.model
    for node in model.nodes:
        if node.op in ("QuantizeLinear", "DequantizeLinear") and len(node.inputs) > 1:
            if what := _wrong_length(validity, node):
                yield Problem("range", node.name, node.op, what, "Give one value for each channel of the right axis.")
            positions = [1]
        else:
            positions = [
                at for at in (1, 4, 6) if node.op in ("QLinearConv", "QLinearMatMul") and at < len(node.inputs)
            ]
        for scale in (model.value(node.inputs[at]) for at in positions):
            if (
                scale is not None
                and is_unquantized_float(scale)
                and (bad := scale[~(np.isfinite(scale) & (scale > 0))]).size
            ):
                advice = "Calibrate again. A channel that is all zeros needs a small positive scale."
                yield Problem("range", node.name, node.op, f"has a scale of {float(bad.flat[0]):g}.", advice)


def _wrong_length(validity: Validity, node: Node) -> str | None:
    scale, zero = (validity.model.value(name) for name in [*node.inputs, ""][1:3])
    if scale is None:
        return None
    if zero is not None and zero.size != scale.size:
        return f"has {scale.size} scales and {zero.size} zero points."
    kind = validity.types.get(node.inputs[0])
    shape = spec_of(helper.make_value_info("", kind)).shape if kind else None
    axis = node.attributes.get("axis", 1)
    if scale.size == 1 or shape is None or node.attributes.get("block_size"):
        return None
    if not -len(shape) <= axis < len(shape):
        return f"scales along axis {axis}, but its input has {len(shape)} axes."
    if isinstance(shape[axis], int) and shape[axis] != scale.size:
        return f"has {scale.size} scales for the {shape[axis]} channels of axis {axis}."
    return None
