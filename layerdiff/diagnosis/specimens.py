"""Small models whose verdicts are known beforehand, for `doctor --selftest`. They keep to what TensorRT 8.6 parses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from layerdiff.core.options import Options
from layerdiff.core.report import Report
from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.numerics.formats import Array

_NETWORK = """(float[2,4,8,8] x) => (float[2,16,8] y) {
    stem = Conv <pads = [1, 1, 1, 1]> (x, filters)
    active = Relu(stem)
    patches = Conv <strides = [2, 2]> (active, squares)
    flat = Reshape(patches, rows)
    tokens = Transpose <perm = [0, 2, 1]> (flat)
    normed = LayerNormalization(tokens, gain, bias)
    queries = MatMul(normed, first)
    keys = Transpose <perm = [0, 2, 1]> (normed)
    scores = MatMul(queries, keys)
    planted = %s (scores)
    mixed = MatMul(planted, normed)
    joined = Add(mixed, tokens)
    squashed = Tanh(joined)
    y = MatMul(squashed, last)
}"""
_QUANTIZED = """(float[16,32] x) => (float[16,8] y) {
    codes = QuantizeLinear(x, step, zero)
    values = DequantizeLinear(codes, step, zero)
    weight_codes = QuantizeLinear(first, weight_step, zero)
    weights = DequantizeLinear(weight_codes, weight_step, zero)
    product = MatMul(values, weights)
    planted = %s (product)
    y = MatMul(planted, last)
}"""
_LOUD = """(float[16,32] x) => (float[16,8] y) {
    planted = Mul(x, x)
    mean = ReduceMean <axes = [-1]> (planted)
    size = Sqrt(mean)
    unit = Div(x, size)
    y = MatMul(unit, last)
}"""
PLANTED = "planted"  # the node at which a specimen is to be blamed
_LOUDNESS = 300  # so that about two in five of the squares pass FP16's range


class Kind(str, Enum):
    """What a specimen has in it."""

    HEALTHY = "healthy"
    FAULT = "fault"  # the candidate is given a model that differs in one node
    OVERFLOW = "overflow"  # unless the runtime keeps that node in FP32


@dataclass(frozen=True)
class Specimen:
    """`precision` is INT8 for one with Q/DQ nodes."""

    kind: Kind
    precision: Precision
    model: onnx.ModelProto
    inputs: Mapping[str, Any]
    candidate_model: onnx.ModelProto | None = None

    def is_answered_by(self, report: Report) -> bool:
        found = [(finding.cause, finding.nodes) for finding in report.findings]
        if self.kind is Kind.FAULT:
            return found == [(Cause.FAULT, [PLANTED])]
        is_sound = all(each.rel_l2 is not None and each.rel_l2 <= Options.max_error for each in report.outputs)
        if self.kind is Kind.OVERFLOW and not is_sound:
            return found == [(Cause.OVERFLOW, [PLANTED])]
        return report.exit_code == 0


def specimens(precisions: Sequence[Precision]) -> Iterator[Specimen]:
    for precision in precisions:
        if precision is Precision.INT8:
            text, right, wrong, inputs = _QUANTIZED, "Tanh", "Sigmoid", _normal(1, 16, 32)
        else:
            text, right, wrong, inputs = _NETWORK, "Softmax", "Softmax <axis = 1>", _normal(1, 2, 4, 8, 8)
        yield Specimen(Kind.HEALTHY, precision, _model(text % right), {"x": inputs})
        yield Specimen(Kind.FAULT, precision, _model(text % right), {"x": inputs}, _model(text % wrong))
        if precision is Precision.FP16:
            yield Specimen(Kind.OVERFLOW, precision, _model(_LOUD), {"x": _normal(_LOUDNESS, 16, 32)})


def _normal(scale: float, *shape: int) -> Array:
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(np.float32)


def _model(text: str) -> onnx.ModelProto:
    """Each node is named after its result. Of the weights, it gets those that it reads."""
    weights = {
        "filters": _normal(0.2, 16, 4, 3, 3),
        "squares": _normal(0.1, 32, 16, 2, 2),
        "rows": np.array([2, 32, 16], np.int64),
        "gain": 1 + _normal(0.1, 32),
        "bias": _normal(0.1, 32)[::-1],
        "first": _normal(0.05, 32, 32),
        "last": _normal(0.2, 32, 8),
        "step": np.array(1 / 32, np.float32),
        "weight_step": np.array(1 / 512, np.float32),
        "zero": np.array(0, np.int8),
    }
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> specimen {text}')
    for node in model.graph.node:
        node.name = node.output[0]
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items() if name in read)
    return model
