"""Finding out what a provider computes products in, which may depend on the device."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from layerdiff.core.vocabulary import Precision
from layerdiff.graph.model import Model
from layerdiff.numerics.formats import Array

_SIZE = 64  # a smaller product may get a kernel of its own
# Each survives rounding to only some formats: 20 bits of significand, 9 bits, and a value past FP16's range.
_FINE, _MEDIUM, _LARGE = 1 + 2.0**-20, 1 + 2.0**-9, 2.0**20


def probe_model() -> Model:
    """A product with a matrix that swaps the columns about. The identity could be optimized away."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [_SIZE, _SIZE]) for name in "xy")
    swap = numpy_helper.from_array(np.roll(np.eye(_SIZE, dtype=np.float32), 1, axis=0), "swap")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "swap"], ["y"])], "probe", [x], [y], [swap])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    return Model(proto, Path.cwd(), "a product")


def probe_input() -> Array:
    rows = np.resize(np.array([_FINE, _MEDIUM, _LARGE], np.float32), _SIZE)
    return np.repeat(rows[:, None], _SIZE, axis=1)


def format_shown_by(result: Array) -> Precision:
    fine, medium, large = map(float, result[:3, 0])
    if fine == _FINE:
        return Precision.FP32
    if medium != _MEDIUM:
        return Precision.BF16
    return Precision.TF32 if large == _LARGE else Precision.FP16
