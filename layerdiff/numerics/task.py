"""Whether a difference matters to the task: classes, embeddings, row order and padding."""

import re
from collections.abc import Mapping

import numpy as np

from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.stats import distance

_CLASSES = re.compile(r"logit|prob|score|class|softmax|pred", re.IGNORECASE)
_EMBEDDINGS = re.compile(r"embed|hidden|feature|pool|vector", re.IGNORECASE)


def roles(name: str, producer: str, value: Array) -> tuple[bool, bool]:
    """Whether an output looks like class scores, and like embeddings. A bare matrix may be either."""
    if not is_unquantized_float(value) or not 1 <= value.ndim <= 3 or value.shape[-1] < 2 or not value.size:
        return False, False
    if producer in ("Softmax", "LogSoftmax") or _CLASSES.search(name):
        return True, False
    if _EMBEDDINGS.search(name) or "Normalization" in producer:
        return False, True
    return value.ndim <= 2, value.shape[-1] >= 16


def same_top1(candidate: Array, reference: Array) -> Array:
    return np.atleast_1d(candidate.astype(np.float32).argmax(-1) == reference.astype(np.float32).argmax(-1))


def lowest_cosine(candidate: Array, reference: Array) -> float:
    c, r = candidate.astype(np.float64), reference.astype(np.float64)
    with np.errstate(all="ignore"):
        cosines = (c * r).sum(-1) / np.sqrt((c * c).sum(-1) * (r * r).sum(-1))
    return float(np.min(np.where((c == r).all(-1), 1.0, np.nan_to_num(cosines)), initial=1.0))


def real_positions(inputs: Mapping[str, Array], shape: tuple[int, ...]) -> Array | None:
    """The input mask that tells real positions from padding along the leading axes of `shape`."""
    for name, mask in inputs.items():
        if "mask" in name.lower() and mask.ndim == 2 and mask.shape == shape[:2]:
            real = np.asarray(mask == 1)
            # Padding masks come in both senses. The first position is real far more often than not.
            if real.any() and not real.all() and (real | (mask == 0)).all():
                return real if real[:, 0].any() or "attention" in name.lower() else ~real
    return None


def reordered(candidate: Array, reference: Array, limit: float) -> bool:
    """Whether the candidate holds the reference's rows, within `limit`, in another order."""
    if candidate.shape != reference.shape or not reference.ndim or not reference.size:
        return False
    if (
        not is_unquantized_float(reference)
        and reference.ndim <= 2
        and np.array_equal(np.sort(candidate), np.sort(reference))
    ):
        return True
    c, r = (np.asarray(x, np.float64).reshape(-1, x.shape[-1] if x.ndim > 1 else 1) for x in (candidate, reference))
    if len(r) > 5000 or not (np.isfinite(c).all() and np.isfinite(r).all()):
        return False
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    _, order = linear_sum_assignment(cdist(r, c, "sqeuclidean"))
    return distance(c[order], r) <= (limit if is_unquantized_float(reference) else 0)
