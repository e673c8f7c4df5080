"""Where in a tensor an error lies."""

from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array

_MOST = 0.9  # of the squared error; what is left may be rounding elsewhere
_SMALLEST_WITH_A_BORDER = 5  # rows or columns; in fewer, nearly every element is on it


@dataclass(frozen=True)
class InOneElement:
    """One element holds nearly all of the error."""

    index: list[int]


@dataclass(frozen=True)
class OnPadding:
    """Padded positions hold this share of it, which is more than their own."""

    share: float


@dataclass(frozen=True)
class OnBorder:
    """The outermost rows and columns of an image hold nearly all of it."""


@dataclass(frozen=True)
class AlongAxis:
    """These few indices of one axis hold nearly all of it."""

    axis: int
    rank: int
    indices: list[int]


Concentration = InOneElement | OnPadding | OnBorder | AlongAxis


def energy(error: Array) -> Array:
    """Squared error, scaled so that it cannot overflow. NaN and infinity outweigh every number."""
    broken = ~np.isfinite(error)
    if broken.any():
        return broken.astype(np.float64)
    return np.square(error / (np.abs(error).max(initial=0) or 1))


def concentrations(error: Array, real: Array | None = None) -> list[Concentration]:
    """Each place that holds nearly all of the error. `real` is False at padded positions."""
    weight = energy(error)
    total = weight.sum()
    if not total or weight.size < 2:
        return []
    if weight.max() >= _MOST * total:
        return [InOneElement([int(i) for i in np.unravel_index(weight.argmax(), weight.shape)])]
    places: list[Concentration] = []
    if real is not None and (padded := weight[~real].sum() / total) >= max(0.5, 1.2 * (1 - real.mean())):
        places.append(OnPadding(padded))
    has_border = weight.ndim >= 4 and min(weight.shape[-2:]) >= _SMALLEST_WITH_A_BORDER
    if has_border and weight[..., 1:-1, 1:-1].sum() <= (1 - _MOST) * total:
        places.append(OnBorder())
    for axis, length in enumerate(weight.shape):
        sums = weight.sum(tuple(other for other in range(weight.ndim) if other != axis))
        order = np.argsort(-sums)
        needed = int(np.searchsorted(np.cumsum(sums[order]), _MOST * total)) + 1
        if length > 1 and needed <= max(1, length // 4):
            places.append(AlongAxis(axis, weight.ndim, sorted(map(int, order[:needed]))))
    return places


def _sizes(error: Array) -> Array:
    return np.where(np.isfinite(error), np.abs(error), np.inf)


def worst(error: Array, most: int) -> list[tuple[int, ...]]:
    """The indices of the largest errors, the very largest first."""
    sizes = _sizes(error).reshape(-1)
    picked = np.argpartition(-sizes, min(most, sizes.size) - 1)[:most]
    ordered = sorted(picked, key=lambda at: (-sizes[at], at))
    return [tuple(map(int, np.unravel_index(at, error.shape))) for at in ordered if sizes[at]]


def decades(error: Array, most: int = 8) -> dict[str, int]:
    """How many errors lie in each power of ten, by its lower end. The smallest share the bin that starts at 0."""
    sizes = _sizes(error).reshape(-1)
    broken = np.isinf(sizes)
    powers = np.floor(np.log10(sizes[~broken & (sizes > 0)])).astype(int)
    low = max(powers.min(), powers.max() - most + 1) if powers.size else 0
    counts = np.bincount(powers[powers >= low] - low)
    found = {"0": int(sizes.size - broken.sum() - counts.sum())}
    found |= {f"1e{low + at}": int(number) for at, number in enumerate(counts)}
    return found | ({"NaN or Inf": int(broken.sum())} if broken.any() else {})


def heatmap(error: Array, size: int = 32) -> list[list[float]]:
    """The largest error, to two digits, in each cell of a grid over the last two axes, at most `size` a side."""
    return [[float(f"{cell:.1e}") for cell in row] for row in _gathered(_sizes(error), np.maximum, size)]


def typical_map(error: Array, size: int = 32) -> Array:
    """The same grid, with the root mean square of each cell."""
    counts = _gathered(np.broadcast_to(1.0, error.shape), np.add, size)
    return np.sqrt(_gathered(np.square(_sizes(error)), np.add, size) / counts)


def _gathered(values: Array, how: np.ufunc, size: int) -> Array:
    grid = np.atleast_2d(np.squeeze(values))
    grid = how.reduce(grid.reshape(-1, *grid.shape[-2:]), axis=0)
    for axis in (0, 1):
        starts = np.unique(np.linspace(0, grid.shape[axis], size, endpoint=False).astype(int))
        grid = how.reduceat(grid, starts, axis=axis)
    return grid
