"""Where in a tensor an error lies."""

import numpy as np

from layerdiff.core.text import listing, percent
from layerdiff.numerics.formats import Array

_MOST = 0.9


def energy(error: Array) -> Array:
    """Squared error, scaled so that it cannot overflow. NaN and infinity outweigh every number."""
    broken = ~np.isfinite(error)
    if broken.any():
        return broken.astype(np.float64)
    return np.square(error / (np.abs(error).max(initial=0) or 1))


def whereabouts(error: Array, real: Array | None = None) -> list[str]:
    """Phrases for each place that holds nearly all of the error. `real` is False at padded positions."""
    weight = energy(error)
    total = weight.sum()
    if not total or weight.size < 2:
        return []
    if weight.max() >= _MOST * total:
        return [f"in one element, at {[int(i) for i in np.unravel_index(weight.argmax(), weight.shape)]}"]
    places = []
    if real is not None and (padded := weight[~real].sum() / total) >= max(0.5, 1.2 * (1 - real.mean())):
        places.append(f"on padding ({percent(padded)} of it)")
    if weight.ndim >= 4 and min(weight.shape[-2:]) >= 5 and weight[..., 1:-1, 1:-1].sum() <= (1 - _MOST) * total:
        places.append("on the border")
    names = {4: ("batch row", "channel", "row", "column")}.get(weight.ndim, ("batch row",) if weight.ndim > 1 else ())
    for axis, length in enumerate(weight.shape):
        sums = weight.sum(tuple(other for other in range(weight.ndim) if other != axis))
        order = np.argsort(-sums)
        needed = int(np.searchsorted(np.cumsum(sums[order]), _MOST * total)) + 1
        if length > 1 and needed <= max(1, length // 4):
            indices = listing(str(index) for index in sorted(order[:needed]))
            label = names[axis] + "s" * (needed > 1) if axis < len(names) else f"axis {axis} at"
            places.append(f"in {label} {indices}")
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
    grid = np.atleast_2d(np.squeeze(_sizes(error)))
    grid = grid.reshape(-1, *grid.shape[-2:]).max(axis=0)
    for axis in (0, 1):
        starts = np.unique(np.linspace(0, grid.shape[axis], size, endpoint=False).astype(int))
        grid = np.maximum.reduceat(grid, starts, axis=axis)
    return [[float(f"{cell:.1e}") for cell in row] for row in grid]
