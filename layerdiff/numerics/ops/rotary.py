"""Rotary position embeddings, in ONNX's form and in ONNX Runtime's."""

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import IEEE_UNIT, Call, Computed, Unsupported
from layerdiff.numerics.ops.composing import refuse_unknown
from layerdiff.numerics.ops.heads import Operand, join_heads, split_heads

_ATTRIBUTES = ("interleaved", "num_heads", "rotary_embedding_dim")


def rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Operand:
    """`x` is in heads, and the tables are (batch, position, pair). What lies past their pairs stays as it is."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    real = np.s_[..., slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)]
    imaginary = np.s_[..., slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)]
    y = x.copy()
    y[real], y[imaginary] = x[real] * cos - x[imaginary] * sin, x[real] * sin + x[imaginary] * cos

    def spread() -> Array:
        sizes = np.zeros(x.shape)
        sizes[real] = np.abs(x[real] * cos) + np.abs(x[imaginary] * sin)
        sizes[imaginary] = np.abs(x[real] * sin) + np.abs(x[imaginary] * cos)
        return 1.5 * sizes + np.abs(y)  # each term is two factors and a product, whose roundings add in squares

    return Operand(y, spread)


def rows_at(table: Array, positions: Array) -> Array:
    if (positions < 0).any():  # NumPy would count from the end
        raise Unsupported
    return table[positions]


def _embedding(call: Call, cos: Array, sin: Array, heads: int) -> Computed:
    x = call.inputs[0]
    in_heads = x if x.ndim == 4 else split_heads(x, heads)
    if 2 * cos.shape[-1] != (call.get("rotary_embedding_dim") or in_heads.shape[-1]):
        raise Unsupported
    y = rotated(in_heads, cos, sin, bool(call.get("interleaved")))
    if x.ndim == 3:
        y = y.moved(join_heads)
    return Computed([y.values], y.spread, fp32_unit=IEEE_UNIT)


def standard(call: Call) -> Computed:
    refuse_unknown(call, *_ATTRIBUTES, inputs=4)
    cos, sin, positions = call.inputs[1], call.inputs[2], call.optional(3)
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    return _embedding(call, cos, sin, call.get("num_heads", 0))


def contrib(call: Call) -> Computed:
    refuse_unknown(call, *_ATTRIBUTES, "scale", "is_packed_batching", inputs=4)
    if call.get("scale", 1.0) != 1 or call.get("is_packed_batching"):
        raise Unsupported
    x, positions, cos, sin = call.inputs[:4]
    if positions.size == 1:  # that of the first token
        positions = positions.reshape(1, 1) + np.arange(x.shape[-2])
    heads = call.get("num_heads") or x.shape[-1] // (2 * cos.shape[-1])
    return _embedding(call, rows_at(cos, positions), rows_at(sin, positions), heads)
