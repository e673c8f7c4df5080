"""GridSample, with any number of axes."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from layerdiff.numerics.formats import FP16, Array
from layerdiff.numerics.ops.base import FP32_UNIT, IEEE_UNIT, Algorithm, Call, Computed, Unsupported
from layerdiff.numerics.ops.interpolation import CUBIC_COEFFICIENT, filter_taps, furthest_move, weight_sizes
from layerdiff.numerics.ops.ties import near_tie

_FAR = 2.0**40  # pixels; a position beyond this is as good as any other outside, and this one fits an integer
_TIE_ROUNDINGS = 2  # of a position's reach, as a bound on all that its three steps can add up to


class Sampled:
    """One GridSample, which can be computed again at other positions. Those are in pixels, by image and point."""

    def __init__(self, call: Call) -> None:
        self.x, grid = call.inputs
        self.mode = call.get("mode", "linear").removeprefix("bi")
        self.padding, self.aligned = call.get("padding_mode", "zeros"), bool(call.get("align_corners"))
        self.sizes, self.shape = self.x.shape[2:], (*self.x.shape[:2], *grid.shape[1:-1])
        if self.mode not in ("nearest", "linear", "cubic") or self.padding not in ("zeros", "border", "reflection"):
            raise Unsupported
        points = grid.reshape(len(self.x), -1, grid.shape[-1])[..., ::-1]
        self.lost = ~np.isfinite(points).all(-1)  # each runtime has its own answer there
        lines = list(zip(np.moveaxis(np.where(self.lost[..., None], 0, points), -1, 0), self.sizes, strict=True))
        self.positions = [self.in_pixels(line, size) for line, size in lines]
        # What a relative error is taken of: the grid's own value, and its sum with 1.
        self.reach = [np.minimum(np.abs(line) + 1, _FAR) * size / 2 for line, size in lines]
        in_fp32 = (self.in_pixels(line.astype(np.float32), size) for line, size in lines)
        self.y = self.at(list(in_fp32) if self.mode == "nearest" else self.positions)

    def in_pixels(self, line: Array, size: int) -> Array:
        positions = (line + 1) / 2 * (size - 1) if self.aligned else ((line + 1) * size - 1) / 2
        return np.clip(positions, -_FAR, _FAR).astype(np.float64)

    def inside(self, pixels: Array, size: int) -> Array:
        """The pixels that the padding repeats."""
        if self.padding != "reflection" or size == 1:
            return np.clip(pixels, 0, size - 1)
        period = 2 * (size - 1) if self.aligned else 2 * size
        turned = pixels % period
        return np.minimum(turned, period - turned - (0 if self.aligned else 1))

    def taps(self, positions: Array, size: int, weigh: Callable[[Array], Array]) -> list[tuple[Array, Array]]:
        if self.mode == "nearest":
            pixels, weights = np.rint(positions)[None].astype(np.int64), np.ones((1, *positions.shape))
        else:
            pixels, weights = filter_taps(positions, CUBIC_COEFFICIENT if self.mode == "cubic" else None)
            weights = weigh(weights)
        if self.padding == "zeros":
            weights = weights * ((pixels >= 0) & (pixels < size))
        return list(zip(self.inside(pixels, size), weights, strict=True))

    def at(self, positions: Sequence[Array], *, sizes_only: bool = False) -> Array:
        weigh = weight_sizes if sizes_only else np.asarray
        axes = [self.taps(along, size, weigh) for along, size in zip(positions, self.sizes, strict=True)]
        flat, area = self.x.ravel(), math.prod(self.sizes)
        planes = np.arange(0, flat.size, area).reshape(*self.shape[:2], 1)
        y = np.zeros((*self.shape[:2], self.lost.shape[1]))
        for corner in product(*axes):
            pixels, weights = zip(*corner, strict=True)
            values = flat.take(planes + np.ravel_multi_index(pixels, self.sizes)[:, None])
            weight = functools.reduce(np.multiply, weights)[:, None]
            np.add(y, (np.abs(values) if sizes_only else values) * weight, out=y, where=weight != 0)
        return np.where(self.lost[:, None], np.nan, y).reshape(self.shape)

    def moved(self, unit: float) -> Array:
        """By positions that are off by this share of their reach."""
        ranges = []
        for positions, reach in zip(self.positions, self.reach, strict=True):
            error = unit * reach
            if self.mode == "nearest" and unit < FP16.unit:  # FP32 gets a true tie exactly, by any formula
                error = error * (positions % 1 != 0.5)
            ranges.append((positions - error, positions + error))
        return furthest_move(self.at, self.y, ranges)


def grid_sample(call: Call) -> Computed:
    sampled = Sampled(call)
    y = sampled.y
    if sampled.mode == "nearest":
        tie = near_tie(lambda u: u * np.abs(y), lambda u: sampled.moved(_TIE_ROUNDINGS * u))
        return Computed([y], fp32_unit=IEEE_UNIT, algorithms=[tie])
    of_values = functools.cache(lambda: sampled.at(sampled.positions, sizes_only=True) + np.abs(y))
    spread = functools.cache(lambda: of_values() + sampled.moved(FP32_UNIT) / FP32_UNIT)
    # A GPU kernel may hold its positions in the type of its operands.
    narrow = Algorithm("interpolation", lambda u: u * of_values() + sampled.moved(2 * u), on_cpu=False, leans=1.0)
    return Computed([y], spread, inner=of_values, fp32_unit=IEEE_UNIT, algorithms=[narrow])
