"""Sums, pooling and softmax."""

import functools
import math
from collections.abc import Callable

import numpy as np

from layerdiff.numerics.formats import FP16, FP16_STEP, FP32, Array
from layerdiff.numerics.ops.base import (
    DIVISION_UNIT,
    IEEE_UNIT,
    MASK,
    Algorithm,
    Call,
    Computed,
    Convention,
    Kernel,
    RowScale,
    Unsupported,
)
from layerdiff.numerics.ops.windows import Windows

ROW_ROUNDINGS = 4  # that a whole row may share: of its terms, their sum, its reciprocal, and the product with that


def _summed(add: Callable[[Array], Array], x: Array, terms: int, divisor: Array | int) -> Computed:
    y = np.asarray(add(x) / divisor)

    @functools.cache
    def spread() -> Array:
        return np.sqrt(add(x * x)) / divisor + 2 * np.abs(y)

    def peak() -> Array:
        return add(np.abs(x))

    # Nearly equal terms, added one by one, are all rounded the same way: on average by half a unit of half the sum.
    long_sum = Algorithm("long sum", lambda u: u * spread() + terms * FP32.unit / 4 * np.abs(y), leans=1.0)
    return Computed(
        [y],
        spread,
        fp32_unit=IEEE_UNIT,
        summed_sizes=lambda: peak() / divisor,
        terms=terms,
        peak=peak,
        algorithms=[long_sum],
    )


def row_drift(y: Array, terms: int) -> Array:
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

    def add(values: Array, fill: float = 0.0, beyond: float = 0.0) -> Array:
        return functools.reduce(np.add, windows.taps(values, fill, beyond))

    padding = float(call.get("count_include_pad", 0))
    overhang = padding if Convention.POOL_COUNTS_OVERHANG in call.conventions else 0.0
    computed = _summed(add, x, math.prod(windows.kernel), add(np.ones((1, 1, *x.shape[2:])), padding, overhang))
    if padding and any(after for _, after in windows.overhang):
        computed.conventions = [Convention.POOL_COUNTS_OVERHANG]
    return computed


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
        return np.array(ROW_ROUNDINGS * u + terms * (FP16_STEP if u >= FP16.unit else FP32.unit / 8))

    computed = Computed([y], lambda: spread(x), inner=lambda: spread(shifted), fp32_unit=DIVISION_UNIT, terms=terms)
    if call.op == "Softmax":
        computed.drift = lambda: row_drift(y, terms)
        computed.rows = RowScale(lambda error: error.sum(axes), row_sum_bound, whatever_came_before=True)
    return computed


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "GlobalAveragePool"), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
}
