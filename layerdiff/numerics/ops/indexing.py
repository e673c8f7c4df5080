"""Gathering and scattering, and the table of all kernels whose first operand need not be a float."""

import math
from collections.abc import Sequence

import numpy as np

from layerdiff.numerics.formats import Array, is_float, is_unquantized_float
from layerdiff.numerics.ops import running, signal
from layerdiff.numerics.ops.base import IEEE_UNIT, Algorithm, Call, Computed, Kernel, Unsupported
from layerdiff.numerics.ops.reductions import summed
from layerdiff.numerics.ops.ties import near_tie

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _flat(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    """Places in a flattened array. A negative index counts from the end."""
    places = np.zeros((), np.int64)
    for along, size in zip(coordinates, shape, strict=True):
        if along.size and not -size <= along.min() <= along.max() < size:
            raise IndexError(f"an index is out of range for an axis of {size}")
        places = places * size + along.astype(np.int64) % max(size, 1)
    return np.asarray(places)


def _element_places(call: Call) -> Array:
    x, indices = call.inputs[:2]
    coordinates = list(np.indices(indices.shape, sparse=True))
    coordinates[call.get("axis", 0)] = indices
    return _flat(coordinates, x.shape)


def _slice_places(call: Call) -> tuple[Array, tuple[int, ...]]:
    """For GatherND and ScatterND: which slices the indices name, and the shape of one."""
    x, indices = call.inputs[:2]
    batch = np.indices(indices.shape[:-1], sparse=True)[: call.get("batch_dims", 0)]
    coordinates = [*batch, *np.moveaxis(indices, -1, 0)]
    places = _flat(coordinates, x.shape[: len(coordinates)])
    return np.broadcast_to(places, indices.shape[:-1]), x.shape[len(coordinates) :]


def _gather_elements(call: Call) -> Computed:
    return Computed([call.inputs[0].take(_element_places(call))])


def _gather_slices(call: Call) -> Computed:
    places, shape = _slice_places(call)
    return Computed([call.inputs[0].reshape(-1, *shape).take(places.ravel(), 0).reshape(places.shape + shape)])


def _scattered(x: Array, places: Array, updates: Array, reduction: str = "none") -> Computed:
    """Where places repeat and nothing reduces them, the last update stays."""
    if places.shape != updates.shape:
        raise Unsupported
    places, updates = places.ravel(), updates.ravel()
    if reduction in ("add", "mean") and is_unquantized_float(x):
        return _scattered_sum(x, places, updates, averaged=reduction == "mean")
    y = x.flatten()
    if reduction == "none":
        y[places] = updates
    elif reduction in _REDUCTIONS:
        _REDUCTIONS[reduction].at(y, places, updates)
    else:
        raise Unsupported
    y = y.reshape(x.shape)
    if reduction != "mul" or not is_unquantized_float(x):
        return Computed([y])
    factors = 1 + np.bincount(places, minlength=x.size).reshape(x.shape)
    return Computed([y], lambda: 2 * np.sqrt(factors) * np.abs(y), fp32_unit=IEEE_UNIT)


def _scattered_sum(x: Array, places: Array, updates: Array, *, averaged: bool) -> Computed:
    everywhere = np.concatenate([np.arange(x.size), places])

    def add(terms: Array) -> Array:
        return np.bincount(everywhere, terms).reshape(x.shape)

    terms, counts = np.concatenate([x.ravel(), updates]), add(np.ones(everywhere.size))
    divisor = counts if averaged else 1
    computed = summed(add, terms, int(counts.max(initial=1)), divisor)

    def in_place(u: float) -> Array:  # as atomic additions do, in any order: each rounds a partial sum
        return u * (np.sqrt(counts * add(terms * terms)) / divisor + (1 + counts / 2) * np.abs(computed.values[0]))

    computed.algorithms.append(Algorithm("running sum", in_place, on_cpu=False, leans=1.0))
    return computed


def _scatter_elements(call: Call) -> Computed:
    return _scattered(call.inputs[0], _element_places(call), call.inputs[2], call.get("reduction", "none"))


def _scatter_slices(call: Call) -> Computed:
    slices, shape = _slice_places(call)
    size = math.prod(shape)
    places = np.add.outer(slices * size, np.arange(size).reshape(shape))
    return _scattered(call.inputs[0], places, call.inputs[2], call.get("reduction", "none"))


def _write_cache(call: Call) -> Computed:
    cache, update = call.inputs[:2]
    axis = range(cache.ndim)[call.get("axis", -2)]
    starts = np.zeros(len(cache), np.int64) if call.optional(2) is None else call.inputs[2]
    circular = call.get("mode") == "circular"
    if axis == 0 or (not circular and (starts < 0).any()):
        raise Unsupported
    y = cache.copy()
    for out, new, start in zip(np.moveaxis(y, axis, 1), np.moveaxis(update, axis, 1), starts, strict=True):
        places = start + np.arange(len(new))
        out[places % len(out) if circular else places] = new
    return Computed([y])


def _unpool(call: Call) -> Computed:
    x, indices, shape = call.inputs[0], call.inputs[1], call.optional(2)
    if shape is None:
        kernel, rank = np.array(call.get("kernel_shape")), x.ndim - 2
        padding = np.reshape(call.get("pads") or [0] * 2 * rank, (2, rank)).sum(0)
        shape = [*x.shape[:2], *((np.array(x.shape[2:]) - 1) * (call.get("strides") or 1) + kernel - padding)]
    if (indices < 0).any():
        raise IndexError("an index is negative")
    return _scattered(np.zeros(shape, x.dtype), indices, x)


def _one_hot(call: Call) -> Computed:
    indices, depth, (off, on) = call.inputs[0].astype(np.int64), int(call.inputs[1].item()), call.inputs[2]
    hot = np.where(indices < 0, indices + depth, indices)[..., None] == np.arange(depth)
    return Computed([np.where(np.moveaxis(hot, -1, call.get("axis", -1)), on, off).astype(call.inputs[2].dtype)])


def _compress(call: Call) -> Computed:
    return Computed([np.compress(call.inputs[1], call.inputs[0], call.get("axis"))])


def _remainder(call: Call) -> Computed:
    a, b = call.inputs
    if not is_float(a) and not b.all():
        raise Unsupported
    y = np.asarray(np.fmod(a, b) if call.get("fmod") else np.mod(a, b))
    if not is_float(a):
        return Computed([y])

    def spread() -> Array:  # a kernel may subtract a rounded multiple of the divisor
        return np.abs(a) + np.abs(y)

    def wrapped(u: float) -> Array:
        near_multiple = np.minimum(np.abs(y), np.abs(b) - np.abs(y)) <= 2 * u * np.abs(a)
        counting = (a % 1 == 0) & (b % 1 == 0) & (u * np.abs(a) < 0.5)  # small whole numbers are never rounded
        return np.where(near_multiple & ~counting, np.abs(b), 0)

    return Computed([y], spread, fp32_unit=IEEE_UNIT, algorithms=[near_tie(lambda u: u * spread(), wrapped)])


KERNELS: dict[str, Kernel] = {
    "GatherElements": _gather_elements,
    "GatherND": _gather_slices,
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    "ScatterND": _scatter_slices,
    "TensorScatter": _write_cache,
    "MaxUnpool": _unpool,
    "OneHot": _one_hot,
    "Compress": _compress,
    "Mod": _remainder,
    "CumSum": running.cumulative_sum,
    "Range": running.count_up,
    **signal.FROM_SIZES,
}
