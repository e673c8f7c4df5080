"""ONNX Runtime's norms, most of which take in the sum before them."""

import functools
from dataclasses import replace

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call, Computed, Unsupported
from layerdiff.numerics.ops.composing import composed, refuse_unknown, spread_of, step, with_results
from layerdiff.numerics.ops.rotary import rows_at

_EPSILON = 1e-12  # the default of the fused ones, which is BERT's


def _row_rms(x: Array) -> Array:
    return np.sqrt(np.mean(x * x, -1, keepdims=True))


class _NormOfSum:
    """The sum of those `terms` that are given, normalized along its last axis."""

    def __init__(self, call: Call, terms: list[Array | None], *, centred: bool) -> None:
        self.sum = step("Sum", *(term for term in terms if term is not None))
        self.x, self.centred, self.epsilon = self.sum.values[0], centred, call.get("epsilon", _EPSILON)
        self.mean = self.x.mean(-1, keepdims=True) if centred else 0.0
        self.inverse = 1 / np.sqrt(_row_rms(self.x - self.mean) ** 2 + self.epsilon)

    @functools.cached_property
    def cancellation(self) -> Array:
        """How many times larger than a row its terms are."""
        return np.fmax(_row_rms(spread_of(self.sum)) / _row_rms(self.x), 1)

    def normalized(self, gain: Array, bias: Array | None) -> Computed:
        op = "LayerNormalization" if self.centred else "RMSNormalization"
        norm = step(op, self.x, gain, bias, epsilon=self.epsilon)
        result = composed(self.sum, norm, lambda: np.abs(gain) * self.inverse)
        if rows := norm.rows:
            result.rows = replace(rows, bound=lambda u: rows.bound(u) * self.cancellation)
        return result

    def statistics(self) -> list[Computed]:
        """The mean and the inverse deviation, which only training reads."""
        mean = self.mean if self.centred else np.full(self.inverse.shape, np.nan)
        terms = self.x.shape[-1]

        def sizes() -> Array:
            return _row_rms(spread_of(self.sum))

        return [
            Computed([mean], sizes, terms=terms),
            Computed([self.inverse], lambda: self.inverse * (2 + (sizes() * self.inverse) ** 2), terms=terms),
        ]


def skip(call: Call) -> Computed:
    centred = call.op == "SkipLayerNormalization"
    refuse_unknown(call, "epsilon", inputs=5 if centred else 4)
    shift, bias = (call.optional(3), call.optional(4)) if centred else (None, call.optional(3))
    norm = _NormOfSum(call, [call.inputs[0], call.inputs[1], bias], centred=centred)
    return with_results(call, norm.normalized(call.inputs[2], shift), *norm.statistics(), norm.sum)


def simplified(call: Call) -> Computed:
    refuse_unknown(call, "axis", "epsilon", "stash_type", inputs=2)
    return with_results(call, step("RMSNormalization", *call.inputs[:2], **call.attributes))


def embedding(call: Call) -> Computed:
    refuse_unknown(call, "epsilon", "mask_index_type", inputs=9)
    words, segments, word_table, position_table, segment_table, gain, shift, mask, positions = map(
        call.optional, range(9)
    )
    terms = [
        rows_at(word_table, words),
        rows_at(position_table, np.arange(words.shape[1]) if positions is None else positions),
        None if segments is None else rows_at(segment_table, segments),
    ]
    norm = _NormOfSum(call, terms, centred=True)
    lengths = np.zeros(len(words)) if mask is None else (mask == 1).sum(-1)
    if call.outputs > 1 and mask is not None and (np.diff(mask) > 0).any():
        raise Unsupported  # the schema has both the count of ones and the place of the first 0, which differ here
    return with_results(call, norm.normalized(gain, shift), Computed([lengths.astype(np.int32)]), norm.sum)
