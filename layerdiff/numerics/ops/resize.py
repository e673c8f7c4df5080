"""Resize and Upsample, one axis after the other.

Positions and sizes are worked out in FP32, as in every runtime, since they decide which pixels are read.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import IEEE_UNIT, Algorithm, Call, Computed, Unsupported
from layerdiff.numerics.ops.interpolation import CUBIC_COEFFICIENT, filter_taps, furthest_move, weight_sizes
from layerdiff.numerics.ops.ties import near_tie

# Of a position. A runtime may multiply by a rounded reciprocal of the rounded scale: four roundings with the offset.
_POSITION_UNIT = 2.0**-22
_TIE = 1e-6  # pixels; ONNX Runtime takes a position this close to a half for a tie (kNearestModeEps)
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5 - _TIE),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"


@dataclass
class _Axis:
    """Where in the input each result lies along one axis."""

    index: int
    size: int  # of the input
    scale: float
    positions: Array
    error: Array  # how far another runtime's positions may be from these
    exact: bool  # every formula gives these very positions, so a tie is a true one

    def around(self, *, at_ties: bool = False) -> list[Array]:
        """The least and the greatest positions that a runtime may have."""
        if at_ties and self.exact:
            return [self.positions]
        error = self.error + (2 * _TIE if at_ties else 0.0)
        return [self.positions - error, self.positions + error]

    def laid_out(self, values: Array, rank: int) -> Array:
        return values.reshape(-1, *[1] * (rank - 1 - self.index))


def _given(call: Call, index: int) -> Array | None:
    operand = call.optional(index)
    return operand if operand is not None and operand.size else None


def _scales_and_sizes(call: Call, before: Array) -> tuple[Array, Array]:
    sizes = _given(call, 3)
    if sizes is None:
        scales = np.asarray(call.get("scales", call.optional(2 if call.opset > 10 else 1)), np.float32)
        return scales, np.floor(scales * before)
    scales = np.asarray(sizes / before, np.float32)
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return scales, sizes
    scales[:] = scales.min() if policy == "not_larger" else scales.max()
    return scales, np.floor((scales * before).astype(np.float64) + 0.5)


def _transformation(call: Call) -> str:
    return str(call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric"))


def _positions(mode: str, size: int, count: int, scale: np.float32, crop: Array) -> Array:
    steps, (start, end) = np.arange(count, dtype=np.float32), crop
    if count == 1 and mode in ("align_corners", "pytorch_half_pixel", _CROP):
        return steps + ((start + end) * np.float32((size - 1) / 2) if mode == _CROP else 0)
    if mode in ("align_corners", _CROP):
        return steps * (end - start) * (size - 1) / (count - 1) + start * np.float32(size - 1)
    if mode == "asymmetric":
        return steps / scale
    if mode == "tf_half_pixel_for_nn":
        return (steps + 0.5) / scale
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (steps + 0.5) / scale - 0.5
    if mode == "half_pixel_symmetric":
        return np.float32(size / 2 * (1 - count / (float(scale) * size))) + (steps + 0.5) / scale - 0.5
    raise Unsupported


def _axis(mode: str, index: int, size: int, count: int, scale: np.float32, crop: Array) -> _Axis:
    positions = _positions(mode, size, count, scale, crop).astype(np.float64)
    step = (count - 1) / max(size - 1, 1) if mode in ("align_corners", _CROP) else float(scale)
    exact = math.frexp(step)[0] == 0.5 and crop.tolist() == [0, 1]  # a power of two
    offset = size if mode in ("half_pixel_symmetric", _CROP) else 1  # those two add a term as large as the image
    return _Axis(index, size, float(scale), positions, _POSITION_UNIT * (np.abs(positions) + offset), exact)


def _changed_axes(call: Call) -> list[_Axis]:
    x, mode = call.inputs[0], _transformation(call)
    listed = [range(x.ndim)[index] for index in call.get("axes") or range(x.ndim)]
    scales, counts = _scales_and_sizes(call, np.array([x.shape[index] for index in listed], np.float32))
    if not x.size or not (counts > 0).all():
        raise Unsupported
    if (scales != 1).any() and counts.tolist() == [x.shape[index] for index in listed]:
        raise Unsupported  # ONNX interpolates at such a scale, and ONNX Runtime copies what keeps its shape
    roi = _given(call, 1) if mode == _CROP else None
    crops = np.array([[0, 1]] * len(listed) if roi is None else roi.reshape(2, -1).T, np.float32)
    return [
        _axis(mode, index, x.shape[index], int(count), scale, crop)
        for index, count, scale, crop in zip(listed, counts, scales, crops, strict=True)
        if scale != 1 or crop.tolist() != [0, 1]
    ]


class _Resized:
    """One Resize, which can be computed again at other positions."""

    def __init__(self, call: Call) -> None:
        self.call, self.x, self.mode = call, call.inputs[0], call.get("mode", "nearest")
        self.axes = sorted(_changed_axes(call), key=lambda axis: axis.scale)  # what shrinks goes first
        self.crops = _transformation(call) == _CROP
        self.positions = [axis.positions for axis in self.axes]
        self.y = self.filled(self.sampled(self.x, self.positions), self.positions)

    def nearest(self, axis: _Axis, positions: Array) -> Array:
        name = self.call.get("nearest_mode", "round_prefer_floor" if self.call.opset > 10 else "floor")
        if name not in _NEAREST or (self.call.opset <= 10 and axis.scale < 1 and (axis.positions % 1).any()):
            raise Unsupported  # opset 10 does not say which way, and ONNX Runtime rounds up when it shrinks
        return np.clip(_NEAREST[name](positions), 0, axis.size - 1).astype(np.int64)

    def taps(self, axis: _Axis, positions: Array) -> tuple[Array, Array]:
        if self.mode not in ("linear", "bilinear", "cubic"):
            raise Unsupported
        cubic = self.call.get("cubic_coeff_a", CUBIC_COEFFICIENT) if self.mode == "cubic" else None
        pixels, weights = filter_taps(positions, cubic, min(axis.scale, 1) if self.call.get("antialias") else 1)
        if self.call.get("exclude_outside"):
            weights = weights * ((pixels >= 0) & (pixels < axis.size))
        total = weights.sum(0)
        return np.clip(pixels, 0, axis.size - 1), weights / np.where(total == 0, 1, total)

    def sampled(self, x: Array, positions: Sequence[Array], weigh: Callable[[Array], Array] = np.asarray) -> Array:
        for axis, along in zip(self.axes, positions, strict=True):
            if self.mode == "nearest":
                x = x.take(self.nearest(axis, along), axis.index)
                continue
            pixels, weights = self.taps(axis, along)
            terms = (
                x.take(tap, axis.index) * axis.laid_out(weight, x.ndim)
                for tap, weight in zip(pixels, weigh(weights), strict=True)
            )
            x = functools.reduce(operator.iadd, terms)
        return x

    def filled(self, y: Array, positions: Sequence[Array]) -> Array:
        """A crop has a given value outside the image."""
        for axis, along in zip(self.axes, positions, strict=True):
            if self.crops and (outside := (along < 0) | (along > axis.size - 1)).any():
                y = np.where(axis.laid_out(outside, y.ndim), self.call.get("extrapolation_value", 0.0), y)
        return y

    @functools.cached_property
    def spread(self) -> Array:
        if self.mode == "nearest":
            return np.abs(self.y)
        return self.sampled(np.abs(self.x), self.positions, weight_sizes) + np.abs(self.y)

    @functools.cached_property
    def slid(self) -> Array:
        """The positions' error times the slope there."""
        ranges = [axis.around() for axis in self.axes]
        return furthest_move(lambda at: self.filled(self.sampled(self.x, at), self.positions), self.y, ranges)

    @functools.cached_property
    def jumped(self) -> Array:
        """To another nearest pixel, or over a crop's edge."""
        ranges = [axis.around(at_ties=True) for axis in self.axes]
        return furthest_move(lambda at: self.filled(self.sampled(self.x, at), at), self.y, ranges)


def resize(call: Call) -> Computed:
    resized = _Resized(call)
    tie = near_tie(lambda u: u * resized.spread, lambda _: resized.jumped)
    if resized.mode == "nearest":
        return Computed([resized.y], fp32_unit=IEEE_UNIT, algorithms=[tie])
    sliding = Algorithm("interpolation", lambda u: u * resized.spread + resized.slid, leans=1.0, usual=True)
    return Computed(
        [resized.y],
        lambda: resized.spread,
        fp32_unit=IEEE_UNIT,
        terms=math.prod(len(resized.taps(axis, axis.positions[:1])[0]) for axis in resized.axes),
        algorithms=[sliding, tie] if resized.crops else [sliding],
    )
