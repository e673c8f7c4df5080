"""Rows that a near-tie in a ranking has put in another order."""

import numpy as np

from layerdiff.numerics.formats import Array, is_unquantized_float

_MOST_ROWS = 5000  # the pairing takes time in the cube of this


def in_order_of(candidate: Array, reference: Array) -> Array | None:
    """The candidate with each row where the reference's nearest one is. None if they cannot be paired."""
    if candidate.shape != reference.shape or not reference.ndim or not reference.size or reference.dtype.kind in "OUSc":
        return None
    are_indices = not is_unquantized_float(reference) and reference.ndim <= 2
    if are_indices and np.array_equal(np.sort(candidate), np.sort(reference)):
        return reference
    c, r = (x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1) for x in (candidate, reference))
    if len(r) > _MOST_ROWS or not (np.isfinite(c).all() and np.isfinite(r).all()):
        return None
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    _, order = linear_sum_assignment(cdist(r.astype(np.float64), c.astype(np.float64), "sqeuclidean"))
    return c[order].reshape(reference.shape)
