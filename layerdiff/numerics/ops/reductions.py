"""Sums, pooling, softmax and normalization."""

import functools
import math
from collections.abc import Callable

import numpy as np

from layerdiff.numerics.formats import FP16, FP16_STEP, FP32, Array, repetitive
from layerdiff.numerics.ops.base import (
    DIVISION_UNIT,
    IEEE_UNIT,
    MASK,
    Algorithm,
    Call,
    Computed,
    Kernel,
    RowScale,
    Unsupported,
    summing,
)
from layerdiff.numerics.ops.windows import Windows

_ROW_ROUNDINGS = 4  # that a whole row may share: of its terms, their sum, its reciprocal, and the product with that


def _summed(add: Callable[[Array], Array], x: Array, terms: int, divisor: Array | int) -> Computed:
    y = np.asarray(add(x) / divisor)

    @functools.cache
    def spread() -> Array:
        return np.sqrt(add(x * x)) / divisor + 2 * np.abs(y)

    def peak() -> Array:
        return add(np.abs(x))

    # Nearly equal terms, added one by one, are all rounded the same way: on average by half a unit of half the sum.
    long_sum = Algorithm("long sum", lambda u: u * spread() + terms * FP32.unit / 4 * np.abs(y), leans=1.0)
    return Computed([y], spread, fp32_unit=IEEE_UNIT, is_sum=True, terms=terms, peak=peak, algorithms=[long_sum])


def _row_drift(y: Array, terms: int) -> Array:
    """A row shares its divisor, and so its rounding. Over many rows that averages out."""
    return np.abs(y) * (2 + 6 / math.sqrt(max(y.size / max(terms, 1), 1)))


def _reduce(call: Call) -> Computed:
    x = call.inputs[0]
    listed = call.get("axes", call.optional(1))
    axes = tuple(int(axis) for axis in np.ravel([] if listed is None else listed))
    if call.op == "GlobalAveragePool":
        axes = tuple(range(2, x.ndim))
    elif not axes and not call.get("noop_with_empty_axes"):
        axes = tuple(range(x.ndim))
    terms, keep = math.prod(x.shape[axis] for axis in axes), bool(call.get("keepdims", 1))
    return _summed(lambda v: v.sum(axes, keepdims=keep), x, terms, 1 if call.op == "ReduceSum" else terms)


def _average_pool(call: Call) -> Computed:
    x = call.inputs[0]
    windows = Windows(call, x.shape[2:], call.get("kernel_shape"))

    def add(values: Array, fill: float = 0.0) -> Array:
        return functools.reduce(np.add, windows.taps(values, fill, fill))

    # ONNX counts what a last window overhangs as padding. PyTorch and ONNX Runtime do not.
    counts = add(np.ones((1, 1, *x.shape[2:])), float(call.get("count_include_pad", 0)))
    return _summed(add, x, math.prod(windows.kernel), counts)


def _max_pool(call: Call) -> Computed:
    if call.outputs > 1:
        raise Unsupported
    x = call.inputs[0]
    windows = Windows(call, x.shape[2:], call.get("kernel_shape"))
    return Computed([functools.reduce(np.maximum, windows.taps(x, -np.inf, -np.inf))])


def _softmax(call: Call) -> Computed:
    x = call.inputs[0]
    axis = call.get("axis", -1 if call.opset >= 13 else 1) % x.ndim
    axes = (axis,) if call.opset >= 13 else tuple(range(axis, x.ndim))
    shifted = x - x.max(axes, keepdims=True)
    p = np.exp(shifted)
    total = p.sum(axes, keepdims=True)
    p /= total
    y = p if call.op == "Softmax" else shifted - np.log(total)

    terms = math.prod(x.shape[axis] for axis in axes)

    def spread(scores: Array) -> Array:
        size = np.abs(scores)
        if call.op == "Softmax":
            size[(p == 0) | (size > MASK)] = 0  # a masked position keeps its share however its score is rounded
        size += 2 + np.nansum(p * size, axes, keepdims=True)
        return p * size if call.op == "Softmax" else size + np.abs(y)

    def row_sum_bound(u: float) -> Array:
        return np.array(_ROW_ROUNDINGS * u + terms * (FP16_STEP if u >= FP16.unit else FP32.unit / 8))

    computed = Computed([y], lambda: spread(x), inner=lambda: spread(shifted), fp32_unit=DIVISION_UNIT, terms=terms)
    if call.op == "Softmax":
        computed.drift = lambda: _row_drift(y, terms)
        computed.rows = RowScale(lambda error: error.sum(axes), row_sum_bound, whatever_came_before=True)
    return computed


def _normalize(call: Call, x: Array, axes: tuple[int, ...], gain: Array, bias: Array | float) -> Computed:
    """`x` may be a regrouped view of the input; `gain` and `bias` apply to the input's own shape."""
    shape = call.inputs[0].shape
    mean = 0.0 if call.op == "RMSNormalization" else x.mean(axes, keepdims=True)
    unit = x - mean
    variance = np.mean(unit * unit, axes, keepdims=True)
    deviation = np.sqrt(variance + call.get("epsilon", 1e-5))
    unit /= deviation
    terms = math.prod(x.shape[axis] for axis in axes)

    def in_output(values: Array) -> Array:
        return np.broadcast_to(values, x.shape).reshape(shape)

    def spread() -> Array:
        return in_output((np.abs(x) + np.abs(mean)) / deviation + 2 * np.abs(unit) + 0.25) * np.abs(gain) + np.abs(bias)

    # As in ONNX Runtime, the variance may be E[x*x] - E[x]*E[x], which cancels. The result then errs by this share.
    cancelled = DIVISION_UNIT * summing(terms, FP32) * mean**2 / deviation**2

    def one_pass(u: float) -> Array:
        return u * spread() + in_output(cancelled * np.abs(unit)) * np.abs(gain)

    def long_sum(u: float) -> Array:  # in the mean and in the variance, as in `_summed`
        lost = terms * FP32.unit / 4 * (np.abs(mean) / deviation + np.abs(unit) / 2)
        return one_pass(u) + in_output(lost) * np.abs(gain)

    def drift() -> Array:
        return _row_drift(y, terms) + 2 * (np.abs(bias) + in_output(np.abs(mean) / deviation) * np.abs(gain))

    def row_mean(values: Array) -> Array:
        """Weighted so that the normalized row itself gives 1. A gain of 0 makes it NaN, which excuses the row."""
        return np.mean((values / gain).reshape(x.shape) * unit, axes, keepdims=True)

    def row_bound(u: float) -> Array:
        sizes = (np.abs(y) + np.abs(bias)) * u + FP16_STEP * (u >= FP16.unit)
        own = row_mean(sizes * np.sign(in_output(unit) * gain)) + u
        # The operands' rounding, in deviations, enters squared, through the epsilon, and by chance in a short row.
        noise = u * np.sqrt(variance + mean**2) / deviation
        of_operands = noise * (noise + 2 * (1 - variance / deviation**2) + 1 / math.sqrt(terms))
        return _ROW_ROUNDINGS / 2 * own + of_operands + cancelled + terms * FP32.unit / 8

    y = in_output(unit) * gain + bias
    algorithms = [Algorithm("one-pass variance", one_pass, leans=1.0)]
    if repetitive(x, zeros_count=True):
        algorithms.append(Algorithm("long sum", long_sum, leans=1.0))
    return Computed(
        [y],
        spread,
        drift=drift,
        rows=RowScale(
            lambda error: np.nan_to_num(row_mean(error), posinf=0, neginf=0), row_bound, whatever_came_before=False
        ),
        fp32_unit=DIVISION_UNIT,
        terms=terms,
        peak=lambda: in_output(np.sum(x * x, axes, keepdims=True)),
        result_on_overflow=bias,
        algorithms=algorithms,
    )


def _layer_norm(call: Call) -> Computed:
    if call.outputs > 1:
        raise Unsupported
    x, bias = call.inputs[0], call.optional(2)
    axes = tuple(range(call.get("axis", -1) % x.ndim, x.ndim))
    return _normalize(call, x, axes, call.inputs[1], 0.0 if bias is None else bias)


def _per_channel(values: Array, like: Array) -> Array:
    return np.repeat(values, like.shape[1] // values.size).reshape(-1, *[1] * (like.ndim - 2))


def _group_norm(call: Call) -> Computed:
    x, gain, bias = call.inputs
    grouped = x.reshape(len(x), call.get("num_groups", x.shape[1]), -1)
    return _normalize(call, grouped, (2,), _per_channel(gain, x), _per_channel(bias, x))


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
    **dict.fromkeys(("ReduceSum", "ReduceMean", "GlobalAveragePool"), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "BatchNormalization": _batch_norm,
    "LRN": _response_norm,
}
