"""DeformConv: a convolution that samples its input anew for each position of its kernel."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from layerdiff.numerics.formats import FP32, Array
from layerdiff.numerics.ops.base import IEEE_UNIT, Algorithm, Call, Computed
from layerdiff.numerics.ops.grid_sample import grid_sample
from layerdiff.numerics.ops.windows import Windows, trailing


def _samples(call: Call) -> Iterator[tuple[Computed, Array, Array]]:
    """For each position of the kernel: what it reads and the mask on that, by image and offset group; its weights."""
    x, w, offsets = call.inputs[:3]
    sizes, groups = np.array(x.shape[2:]), call.get("offset_group", 1)
    windows, taps = Windows(call, x.shape[2:], w.shape[2:]), math.prod(w.shape[2:])
    offsets = np.moveaxis(offsets.reshape(len(x) * groups, taps, len(sizes), *windows.counts), 2, -1)
    mask = np.ones(offsets.shape[:-1]) if call.optional(4) is None else call.inputs[4].reshape(offsets.shape[:-1])
    corners = np.moveaxis(np.indices(windows.counts), 0, -1) * windows.strides - [before for before, _ in windows.pads]
    images = x.reshape(len(offsets), -1, *x.shape[2:])
    for number, tap in enumerate(np.ndindex(w.shape[2:])):
        positions = corners + np.multiply(tap, windows.dilations) + offsets[:, number]
        grid = ((2 * positions + 1) / sizes - 1)[..., ::-1]
        sampled = grid_sample(Call("GridSample", [images, grid], {}, call.opset, 1))
        yield sampled, mask[:, number, None], trailing(w, tap)


def deformable_conv(call: Call) -> Computed:
    x, w, offsets = call.inputs[:3]
    groups, shape = call.get("group", 1), (len(x), len(w), *offsets.shape[2:])
    bias = 0.0 if call.optional(3) is None else call.inputs[3].reshape(-1, *[1] * (x.ndim - 2))

    def multiply(weights: Array, read: Array) -> Array:
        return (weights.reshape(groups, -1, w.shape[1]) @ read.reshape(len(x), groups, w.shape[1], -1)).reshape(shape)

    y = sum(multiply(weights, read.values[0] * mask) for read, mask, weights in _samples(call)) + np.asarray(bias)

    @functools.cache
    def spread() -> Array:
        terms = (
            multiply(weights**2, (read.spread() * mask) ** 2) for read, mask, weights in _samples(call) if read.spread
        )
        return np.sqrt(sum(terms)) + np.abs(y) + np.abs(bias)

    count = math.prod(w.shape[1:])
    long_sum = Algorithm("long sum", lambda u: (u + count * FP32.unit / 8) * spread(), on_cpu=False, leans=1.0)
    return Computed([y], spread, fp32_unit=IEEE_UNIT, terms=count, algorithms=[long_sum])
