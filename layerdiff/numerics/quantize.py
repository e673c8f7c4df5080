"""Quantization grids, and what putting values on one costs."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from layerdiff.numerics.formats import Array, is_float

INT8_LIMIT = 127
# Steps past the top code that are not clipping. A symmetric grid puts an extreme on -8, and so its opposite on 8, where
# 7 is the top. The tenth is for a scale that is stored in FP16.
_TOP_SLACK = 1.1


def symmetric(values: Array, step: float) -> Array:
    return np.clip(np.rint(values / step), -INT8_LIMIT - 1, INT8_LIMIT) * step if step else values


def grid_step(values: Array) -> float | None:
    """The step of the symmetric INT8 grid that all of these values lie on, if they clearly do."""
    levels = np.unique(values.astype(np.float64))
    if not 6 <= levels.size <= 2 * INT8_LIMIT + 2 or not np.isfinite(levels).all():
        return None
    largest, closest = np.abs(levels).max(), np.diff(levels).min()
    for parts in (1, 2, 3):  # few values may miss every pair of neighbours
        top = round(largest / closest * parts)
        if 0 < top <= INT8_LIMIT + 1:
            codes = levels / (step := largest / top)
            if np.abs(codes - np.rint(codes)).max() < 2e-3:
                return float(step)
    return None


@dataclass
class Grid:
    """A quantizer's parameters, shaped to broadcast against its tensor.

    Codes that no NumPy type stands for have their own `bounds` and `label`.
    """

    scale: Array
    zero: Array
    dtype: np.dtype[Any]
    bounds: tuple[float, float] | None = None
    label: str = ""

    @classmethod
    def along(
        cls, scale: Array, zero: Array, dtype: np.dtype[Any], shape: tuple[int, ...], axis: int, block: int
    ) -> "Grid":
        def spread(values: Array) -> Array:
            values = values.astype(np.float64 if dtype.itemsize > 2 else np.float32)  # which holds each code
            if values.size == 1:
                return values.reshape(())
            if block:
                return np.repeat(values, block, axis).take(range(shape[axis]), axis)
            return values.reshape([-1] + [1] * (len(shape) - 1 - axis % len(shape)))

        return cls(spread(scale), spread(zero), dtype)

    @classmethod
    def dynamic(cls, values: Array) -> "Grid":
        """The grid that DynamicQuantizeLinear gives these values."""
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        scale = (high - low) / 255 or 1.0
        return cls(np.array(scale), np.rint(np.array(-low / scale)), np.dtype(np.uint8))

    @property
    def name(self) -> str:
        return self.label or ("fp8" if "float8" in self.dtype.name else self.dtype.name)

    @property
    def limits(self) -> tuple[float, float]:
        if self.bounds:
            return self.bounds
        info = (ml_dtypes.finfo if is_float(np.zeros((), self.dtype)) else ml_dtypes.iinfo)(self.dtype)
        return float(info.min), float(info.max)

    def codes(self, values: Array) -> Array:
        """Not yet rounded or clipped."""
        return values / self.scale + self.zero

    def restore(self, codes: Array) -> Array:
        return (codes.astype(self.scale.dtype) - self.zero) * self.scale

    def quantize(self, values: Array) -> Array:
        clipped = np.clip(self.codes(values), *self.limits)
        return clipped.astype(self.dtype) if is_float(np.zeros((), self.dtype)) else np.rint(clipped)


class Loss:
    """Signal to noise, clipping and use of the range, over samples."""

    def __init__(self) -> None:
        self.signal = self.noise = self.used = 0.0
        self.clipped = self.count = 0

    def add(self, values: Array, error: Array, grid: Grid) -> float:
        """`error` is what quantizing adds. Returns this sample's own noise against its signal, in squares."""
        low, high = grid.limits
        signal, noise = (float(np.einsum("i,i", x, x, dtype=np.float64)) for x in (values.ravel(), error.ravel()))
        self.signal, self.noise, self.count = self.signal + signal, self.noise + noise, self.count + values.size
        if values.size:
            codes = grid.codes(values)
            least, most = float(codes.min()), float(codes.max())
            floor, ceiling = low - 0.5, high + _TOP_SLACK
            if least < floor or most > ceiling:
                self.clipped += int(np.count_nonzero((codes < floor) | (codes > ceiling)))
            self.used = max(self.used, (min(most, high) - max(least, low)) / (high - low))
        return noise / signal if signal else 0.0

    @property
    def decibels(self) -> float:
        return 10 * math.log10(self.signal / self.noise) if self.signal and self.noise else math.inf
