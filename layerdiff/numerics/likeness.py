"""Whether a prediction that agrees with a result says anything, and which of several results is which."""

from collections.abc import Sequence

import numpy as np

from layerdiff.numerics.formats import FP16, FP32, Array

_MOST_COMPARED = 4096  # elements of a tensor; they tell as much here as all of them would


def _some(values: Array) -> Array:
    """Scattered, since a stride can fall on one column, and the same for each array of one size."""
    flat = values.reshape(-1)
    if flat.size > _MOST_COMPARED:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_MOST_COMPARED)]
    return flat.astype(np.float64)


def bits_foretold(seen: Array, predicted: Array, otherwise: Array) -> float:
    """How many bits of `seen` the prediction has right and the other has not. Chance does that once in 2**bits.

    A value counts once, however often it occurs. A whole number may be a class, a mask or a saturated score, which
    many inputs give: it counts one bit in each place, and the commonest one nothing.
    """
    if seen.shape != predicted.shape or seen.dtype.kind not in "fiubV":
        return 0.0
    unrelated = np.full(seen.shape, np.inf) if otherwise.shape != seen.shape else otherwise
    values, near, far = map(_some, (seen, predicted, unrelated))
    finite = np.isfinite(values) & np.isfinite(near)
    values, near, far = values[finite], near[finite], np.nan_to_num(far[finite], nan=np.inf)
    if not (peak := np.abs(values).max(initial=0)):
        return 0.0
    missed_by = np.minimum(np.abs(far - values), peak)
    bits = np.log2(np.maximum(missed_by / np.maximum(np.abs(near - values), FP32.unit * peak), 1))
    rounded = np.rint(values)
    whole = np.abs(values - rounded) <= FP16.unit * min(peak, 1)
    _, first_places = np.unique(values[~whole], return_index=True)
    found = bits[~whole][first_places].sum()
    if whole.any():
        numbers, counts = np.unique(rounded[whole], return_counts=True)
        found += np.minimum(bits[whole & (rounded != numbers[counts.argmax()])], 1).sum()
    return float(found)


def nearest_order(seen: Sequence[Array], expected: Sequence[Array]) -> tuple[int, ...]:
    """For each of `seen`, the place of the nearest of `expected` that is not taken. A tie keeps its own place."""
    some = [_some(each) for each in expected]
    free, order = list(range(len(expected))), []
    for place, values in enumerate(seen):
        ours = _some(values)
        with np.errstate(all="ignore"):
            gaps = {at: np.nansum((ours - some[at]) ** 2) for at in free if expected[at].shape == values.shape}
        order.append(min((gaps.get(at, np.inf), at != place, at) for at in free)[-1])
        free.remove(order[-1])
    return tuple(order)
