"""CumSum and Range, whose rounding errors are carried from each element to the next."""

import functools
import math
from collections.abc import Callable

import numpy as np

from layerdiff.numerics.formats import DTYPES, FORMATS, FP16, FP32, Array, is_float, whole
from layerdiff.numerics.ops.base import IEEE_UNIT, Algorithm, Call, Computed, Unsupported, summing

_MOST_STEPS = 1 << 28  # of a Range; a longer one comes from a broken limit, and would not fit in memory


def _one_by_one(terms: Array, unit: float) -> Array:
    """The most that adding along the last axis, in the format with this unit, has lost up to each term.

    Equal terms are all rounded the same way, and small ones are swallowed. No formula is close in both cases.
    """
    dtype = next((dtype for name, dtype in DTYPES.items() if FORMATS[name].unit == unit), np.dtype(np.float32))
    rounded = terms.astype(dtype)
    lost = np.cumsum(rounded, -1, dtype).astype(np.float64) - np.cumsum(rounded.astype(np.float64), -1)
    return np.maximum.accumulate(np.nan_to_num(np.abs(lost), posinf=0), -1)


def _running_sum(spread: Callable[[], Array], lost: Callable[[float], Array], terms: int) -> Algorithm:
    """Twice what is lost, since all of it leans one way. A sum in blocks loses less, but at other places."""

    def allowance(u: float) -> Array:
        return u * summing(terms, FP32 if u < FP16.unit else FP16) * spread() + 2 * lost(u)

    return Algorithm("running sum", allowance, leans=1.0, usual=True)


def cumulative_sum(call: Call) -> Computed:
    x, axis = call.inputs[0], call.inputs[1].item()
    order = slice(None, None, -1 if call.get("reverse") else 1)
    terms = np.moveaxis(x, axis, -1)[..., order]
    if call.get("exclusive"):
        terms = np.concatenate([np.zeros_like(terms[..., :1]), terms[..., :-1]], -1)

    def in_output(values: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(values[..., order], -1, axis))

    sums = np.cumsum(terms, -1, x.dtype)
    if not is_float(x):
        return Computed([in_output(sums)])
    peak = functools.cache(lambda: in_output(np.maximum.accumulate(np.abs(sums), -1)))
    spread = functools.cache(lambda: in_output(np.sqrt(np.cumsum(terms * terms, -1))) + 2 * peak())
    running = _running_sum(spread, lambda u: in_output(_one_by_one(terms, u)), x.shape[axis])
    return Computed(
        [in_output(sums)], spread, fp32_unit=IEEE_UNIT, terms=x.shape[axis], peak=peak, algorithms=[running]
    )


def _float_count(start: float, limit: float, step: float) -> int:
    """Runtimes take the difference, the quotient, both or neither in FP32. Where that matters, none is wrong."""
    difference = np.float32(limit) - np.float32(start)
    counts = np.ceil([(limit - start) / step, float(difference) / step, float(difference / np.float32(step))])
    if not np.isfinite(counts).all() or counts.min() != counts.max():
        raise Unsupported
    return int(counts[0])


def count_up(call: Call) -> Computed:
    start, limit, step = (operand.item() for operand in call.inputs)
    floats = is_float(call.inputs[0])
    count = max(_float_count(start, limit, step) if floats else -((start - limit) // step), 0)
    if count > _MOST_STEPS:
        raise Unsupported
    y = (start + step * np.arange(count)).astype(call.inputs[0].dtype)
    if not floats or (whole(y) and np.abs(y).max(initial=0) <= math.ldexp(1, FP32.bits)):
        return Computed([y])

    def spread() -> Array:
        return abs(start) + np.abs(y - start) + np.abs(y)

    running = _running_sum(spread, lambda u: _one_by_one(np.r_[start, np.full(count - 1, step)], u), 1)
    return Computed([y], spread, fp32_unit=IEEE_UNIT, algorithms=[running])
