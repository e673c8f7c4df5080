"""Normalization."""

import functools
import math
from dataclasses import replace

import numpy as np

from layerdiff.numerics.formats import FP16, FP16_STEP, FP32, Array, repetitive
from layerdiff.numerics.ops.base import DIVISION_UNIT, Algorithm, Call, Computed, Kernel, RowScale, Unsupported, summing
from layerdiff.numerics.ops.reductions import ROW_ROUNDINGS, lp_norm, row_drift, summed

_LEAST_SPREAD = 0.25  # in deviations: the mean is rounded at the size of its terms, even where it is near 0


class _Normalized:
    """Rows less their mean, over their deviation. `x` may be a regrouped view of the input.

    `gain`, `bias` and `y` have the input's own shape, and all else that of `x`.
    """

    def __init__(self, call: Call, x: Array, axes: tuple[int, ...], gain: Array, bias: Array | float) -> None:
        self.x, self.axes, self.gain, self.bias, self.shape = x, axes, gain, bias, call.inputs[0].shape
        self.terms = math.prod(x.shape[axis] for axis in axes)
        self.mean = 0.0 if call.op == "RMSNormalization" else x.mean(axes, keepdims=True)
        self.unit = x - self.mean
        self.variance = np.mean(self.unit * self.unit, axes, keepdims=True)
        self.deviation = np.sqrt(self.variance + call.get("epsilon", 1e-5))
        self.unit /= self.deviation
        self.y = self.in_output(self.unit) * gain + bias

    def computed(self) -> Computed:
        algorithms = [Algorithm("one-pass variance", self.one_pass, leans=1.0)]
        if (self.deviation**2 < FP16.smallest).any():
            algorithms.append(Algorithm("subnormal variance", self.subnormal_variance, on_cpu=False, leans=1.0))
        if repetitive(self.x, zeros_count=True):
            algorithms.append(Algorithm("long sum", self.long_sum, leans=1.0))
        return Computed(
            [self.y],
            self.spread,
            drift=self.drift,
            rows=RowScale(self.row_scale, self.row_bound, whatever_came_before=False),
            fp32_unit=DIVISION_UNIT,
            terms=self.terms,
            peak=lambda: self.in_output(np.sum(self.x * self.x, self.axes, keepdims=True)),
            result_on_overflow=self.bias,
            algorithms=algorithms,
        )

    def in_output(self, values: Array) -> Array:
        return np.broadcast_to(values, self.x.shape).reshape(self.shape)

    def times_gain(self, deviations: Array) -> Array:
        return self.in_output(deviations) * np.abs(self.gain)

    def spread(self) -> Array:
        of_operands = (np.abs(self.x) + np.abs(self.mean)) / self.deviation
        return self.times_gain(of_operands + 2 * np.abs(self.unit) + _LEAST_SPREAD) + np.abs(self.bias)

    def drift(self) -> Array:
        offsets = np.abs(self.bias) + self.times_gain(np.abs(self.mean) / self.deviation)
        return row_drift(self.y, self.terms) + 2 * offsets

    def cancelled(self) -> Array:
        """ONNX Runtime takes the variance as E[x*x] - E[x]*E[x], which cancels. A row then errs by this share."""
        return DIVISION_UNIT * summing(self.terms, FP32) * self.mean**2 / self.deviation**2

    def one_pass(self, u: float) -> Array:
        return u * self.spread() + self.times_gain(self.cancelled() * np.abs(self.unit))

    def long_sum(self, u: float) -> Array:
        """Equal terms lose half a unit of half the sum each, in the mean and in the variance."""
        lost = self.terms * FP32.unit / 4 * (np.abs(self.mean) / self.deviation + np.abs(self.unit) / 2)
        return self.one_pass(u) + self.times_gain(lost)

    def one_step(self, u: float) -> Array:
        """TensorRT-RTX holds the variance in FP16, where an epsilon has few digits. A row then errs by this share."""
        return (FP16_STEP if u == FP16.unit else 0.0) / self.deviation**2

    def subnormal_variance(self, u: float) -> Array:
        return u * self.spread() + self.times_gain(self.one_step(u) * np.abs(self.unit))

    def _along_row(self, values: Array) -> Array:
        """How much of the normalized row these values hold. A gain of 0 leaves no number, which excuses the row."""
        return np.mean((values / self.gain).reshape(self.x.shape) * self.unit, self.axes, keepdims=True)

    def row_scale(self, error: Array) -> Array:
        return np.nan_to_num(self._along_row(error), posinf=0, neginf=0)

    def row_bound(self, u: float) -> Array:
        rounded = u * (np.abs(self.y) + np.abs(self.bias)) + (FP16_STEP if u == FP16.unit else 0.0)
        own = ROW_ROUNDINGS / 2 * (u + self._along_row(rounded * np.sign(self.in_output(self.unit) * self.gain)))
        # The operands' rounding, in deviations, enters squared, through the epsilon, and by chance in a short row.
        noise = u * np.sqrt(self.variance + self.mean**2) / self.deviation
        of_operands = noise * (noise + 2 * (1 - self.variance / self.deviation**2) + 1 / math.sqrt(self.terms))
        return own + of_operands + self.cancelled() + self.one_step(u) + self.terms * FP32.unit / 8


def _layer_norm(call: Call) -> Computed:
    x, bias = call.inputs[0], call.optional(2)
    axes = tuple(range(call.get("axis", -1) % x.ndim, x.ndim))
    rows = _Normalized(call, x, axes, call.inputs[1], 0.0 if bias is None else bias)
    computed = rows.computed()
    if call.outputs > 1:
        mean = summed(lambda v: v.sum(axes, keepdims=True), x, rows.terms, rows.terms)
        computed.others = dict(enumerate([mean, _inverse_deviation(rows)][: call.outputs - 1], 1))
        computed.values += [each.values[0] for each in computed.others.values()]
    return computed


def _inverse_deviation(rows: _Normalized) -> Computed:
    y = 1 / rows.deviation
    spread = y * (3 + np.abs(rows.mean) * y)
    one_pass = Algorithm("one-pass variance", lambda u: u * spread + y * (rows.cancelled() + rows.one_step(u)), leans=1)
    return Computed(
        [y],
        lambda: spread,
        fp32_unit=DIVISION_UNIT,
        terms=rows.terms,
        peak=lambda: np.sum(rows.x * rows.x, rows.axes, keepdims=True),
        result_on_overflow=0.0,
        algorithms=[one_pass],
    )


def _lp_normalization(call: Call) -> Computed:
    x, axis = call.inputs[0], call.get("axis", -1)
    norm = lp_norm(lambda v: v.sum(axis, keepdims=True), x, x.shape[axis], call.get("p", 2))
    divisor = np.where(norm.values[0] == 0, 1, norm.values[0])
    y = x / divisor

    def carried(algorithm: Algorithm) -> Algorithm:
        return replace(algorithm, allowance=lambda u: np.abs(y) * (2 * u + algorithm.allowance(u) / divisor))

    return Computed(
        [y],
        lambda: 4 * np.abs(y),
        drift=lambda: row_drift(y, norm.terms),
        fp32_unit=DIVISION_UNIT,
        terms=norm.terms,
        peak=norm.peak,
        result_on_overflow=0.0,
        algorithms=[carried(each) for each in norm.algorithms],
    )


def _per_channel(values: Array, like: Array) -> Array:
    return np.repeat(values, like.shape[1] // values.size).reshape(-1, *[1] * (like.ndim - 2))


def _group_norm(call: Call) -> Computed:
    x, gain, bias = call.inputs
    grouped = x.reshape(len(x), call.get("num_groups", x.shape[1]), -1)
    return _Normalized(call, grouped, (2,), _per_channel(gain, x), _per_channel(bias, x)).computed()


def _batch_norm(call: Call) -> Computed:
    if call.outputs > 1 or call.get("training_mode"):
        raise Unsupported
    x = call.inputs[0]
    gain, bias, mean, variance = (_per_channel(values, x) for values in call.inputs[1:])
    factor = gain / np.sqrt(variance + call.get("epsilon", 1e-5))
    return Computed(
        [(x - mean) * factor + bias], lambda: 2 * (np.abs(x) + np.abs(mean)) * np.abs(factor) + np.abs(bias)
    )


def _response_norm(call: Call) -> Computed:
    x, size = call.inputs[0], call.get("size")
    padded = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = functools.reduce(np.add, (padded[:, start : start + x.shape[1]] for start in range(size)))
    y = x / (call.get("bias", 1.0) + call.get("alpha", 1e-4) / size * total) ** call.get("beta", 0.75)
    return Computed([y], lambda: 4 * np.abs(y), terms=size, peak=lambda: total, result_on_overflow=0.0)


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_normalization,
    "LRN": _response_norm,
}
