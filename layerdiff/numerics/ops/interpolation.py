"""What the operators that read between pixels share: the filters, and what a position's error does to a result."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from layerdiff.numerics.formats import Array

CUBIC_COEFFICIENT = -0.75


def filter_taps(positions: Array, cubic: float | None, scale: float = 1.0) -> tuple[Array, Array]:
    """The pixels around each position and their weights, along a new first axis. A `scale` below 1 widens the filter.

    `cubic` is the coefficient of Keys' filter, or None for a linear one. Pixels may lie outside the image.
    """
    radius = math.ceil((1 if cubic is None else 2) / scale)
    pixels = np.add.outer(np.arange(1 - radius, radius + 1), np.floor(positions))
    distance = np.abs(pixels - positions) * scale
    if cubic is None:
        return pixels.astype(np.int64), np.maximum(1 - distance, 0)
    near = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
    far = cubic * (distance - 1) * (distance - 2) ** 2
    return pixels.astype(np.int64), np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def weight_sizes(weights: Array) -> Array:
    """A weight is what is left of terms near 1, so a small one errs as much as a large one. A cubic has more terms."""
    return np.abs(weights) + (1.5 if (weights < 0).any() else 0.5) / len(weights)


def furthest_move(sample: Callable[[Sequence[Array]], Array], y: Array, ranges: Sequence[Sequence[Array]]) -> Array:
    """How far `y` moves when it is sampled at either end of each axis's range of positions."""
    moved = np.zeros(y.shape)
    for corner in product(*ranges):
        np.fmax(moved, np.abs(sample(corner) - y), out=moved)
    return moved
