"""RoiAlign, box by box."""

import functools
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from layerdiff.numerics.formats import FP32, Array
from layerdiff.numerics.ops.base import IEEE_UNIT, Algorithm, Call, Computed, Convention, Unsupported
from layerdiff.numerics.ops.interpolation import filter_taps
from layerdiff.numerics.ops.ties import near_tie

_TIE_ROUNDINGS = 4  # of a box's furthest edge: its two edges, their distance, and a sample's place between them
_MOST_SAMPLES = 1 << 16  # along one side; only a box far larger than any image has more


class _Side:
    """The samples of one box along one axis, as bins by samples.

    A `lean` of so many roundings moves the two decisions, and no sample: how many there are, and which lie outside.
    """

    def __init__(self, call: Call, edges: Array, size: int, bins: int, lean: Sequence[float]) -> None:
        aligned = call.get("coordinate_transformation_mode", "half_pixel" if call.opset >= 16 else "") == "half_pixel"
        start, end = edges.astype(np.float32) * np.float32(call.get("spatial_scale", 1.0)) - np.float32(aligned / 2)
        length = end - start if aligned else max(end - start, np.float32(1))
        self.reach = float(max(abs(start), abs(end))) + 1
        count = call.get("sampling_ratio", 0)
        if count <= 0:
            count = np.ceil(float(length / np.float32(bins)) + lean[0] * self.reach / bins)
        if not count * bins <= _MOST_SAMPLES or not np.isfinite(length):
            raise Unsupported
        shares = np.add.outer(np.arange(bins), (np.arange(count) + 0.5) / max(count, 1)) / bins
        positions, margin = float(start) + float(length) * shares, lean[1] * self.reach
        pixels, weights = filter_taps(np.clip(positions, 0, size - 1), None)
        self.weights = weights * ((positions >= -1 - margin) & (positions <= size + margin))
        # One pixel more on each side, for the slopes.
        self.span = slice(max(pixels.min(initial=size) - 1, 0), min(pixels.max(initial=0) + 2, size))
        self.pixels = np.minimum(pixels, size - 1) - self.span.start

    def averaging(self) -> Array:
        """The share of each pixel of the span in each bin."""
        _, bins, count = self.pixels.shape
        matrix = np.zeros((bins, self.span.stop - self.span.start))
        np.add.at(matrix, (np.arange(bins)[:, None], self.pixels), self.weights / count)
        return matrix


def _average(crop: Array, rows: _Side, columns: _Side) -> Array:
    return rows.averaging() @ crop @ columns.averaging().T


def _largest(crop: Array, rows: _Side, columns: _Side) -> Array:
    """Of the weighted corners, and not of the interpolated samples: so ONNX's own test and ONNX Runtime have it."""
    corners = (
        (crop[:, rows.pixels[i]] * rows.weights[i][..., None])[..., columns.pixels[j]] * columns.weights[j]
        for i, j in product(range(2), repeat=2)
    )
    return functools.reduce(np.maximum, (corner.max((2, 4)) for corner in corners))


def _largest_sample(crop: Array, rows: _Side, columns: _Side) -> Array:
    lines = crop[:, rows.pixels[0]] * rows.weights[0][..., None] + crop[:, rows.pixels[1]] * rows.weights[1][..., None]
    samples = lines[..., columns.pixels[0]] * columns.weights[0] + lines[..., columns.pixels[1]] * columns.weights[1]
    return samples.max((2, 4))


def _slopes(crop: Array, axis: int) -> Array:
    """For each pixel, the steps to its two neighbours, averaged."""
    lines = np.moveaxis(crop, axis, 0)
    steps = np.abs(np.diff(lines, axis=0, prepend=lines[:1], append=lines[-1:]))
    return np.moveaxis(steps[1:] + steps[:-1], 0, axis) / 2


def _average_spread(crop: Array, rows: _Side, columns: _Side) -> Array:
    sizes = 3 * np.abs(crop) + 2 * (rows.reach * _slopes(crop, 1) + columns.reach * _slopes(crop, 2))
    return _average(sizes, rows, columns)


def _largest_spread(crop: Array, rows: _Side, columns: _Side) -> Array:
    """A lone weight changes by all of a position's error, so the slope is the pixel's own value."""
    return 4 * (rows.reach + columns.reach) * _largest(np.abs(crop), rows, columns)


def _pooled(call: Call, pool: Callable[[Array, _Side, _Side], Array], lean: Sequence[float] = (0, 0, 0)) -> Array:
    """`lean` moves the number of rows, the number of columns, and the image's edge."""
    x, boxes, images = call.inputs
    if boxes.shape != (len(images), 4) or (images < 0).any():
        raise Unsupported
    height, width = call.get("output_height", 1), call.get("output_width", 1)
    y = np.zeros((len(boxes), x.shape[1], height, width))
    for out, box, image in zip(y, boxes, images, strict=True):
        rows = _Side(call, box[1::2], x.shape[2], height, (lean[0], lean[2]))
        columns = _Side(call, box[::2], x.shape[3], width, (lean[1], lean[2]))
        if rows.pixels.size and columns.pixels.size:
            out[...] = pool(x[image, :, rows.span, columns.span], rows, columns)
    return y


def roi_align(call: Call) -> Computed:
    pool, spread_of = (_largest, _largest_spread) if call.get("mode") == "max" else (_average, _average_spread)
    if pool is _largest and Convention.ROI_MAX_OF_SAMPLES in call.conventions:
        pool = _largest_sample
    y = _pooled(call, pool)
    spread = functools.cache(lambda: _pooled(call, spread_of))

    @functools.cache
    def jumped(unit: float) -> Array:
        leans = product((-_TIE_ROUNDINGS * unit, _TIE_ROUNDINGS * unit), repeat=3)
        return functools.reduce(np.fmax, (np.abs(_pooled(call, pool, lean) - y) for lean in leans))

    narrow = Algorithm("interpolation", lambda u: u * spread() + 2 * jumped(u / 2), on_cpu=False, coarse=True, leans=1)
    return Computed(
        [y],
        spread,
        fp32_unit=IEEE_UNIT,
        algorithms=[near_tie(lambda u: u * spread(), lambda _: jumped(FP32.unit)), narrow],
        conventions=[Convention.ROI_MAX_OF_SAMPLES] if call.get("mode") == "max" else [],
    )
