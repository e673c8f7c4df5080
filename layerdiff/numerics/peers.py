"""An element's peers are those of its own scale. Boxes up to 640 say nothing about scores up to 1."""

import numpy as np

from layerdiff.numerics.formats import Array

_FEWEST = 32  # in a group, so that its root mean square is known to about an eighth


def among_peers(sizes: Array, values: Array) -> tuple[Array, Array]:
    """For each element: the root mean square and the largest of `sizes`, over those whose `values` are as large."""
    flat, magnitudes = sizes.reshape(-1), np.nan_to_num(np.abs(values).reshape(-1), posinf=0)
    zero = magnitudes == 0
    groups = np.zeros(flat.size, np.intp)  # the zeros are group 0
    if not zero.all():
        octaves = np.frexp(magnitudes[~zero])[1]
        octaves -= octaves.min()
        groups[~zero] = 1 + _pooled(np.bincount(octaves))[octaves]
    counts = np.bincount(groups, minlength=2)
    typical = np.sqrt(np.bincount(groups, flat * flat, minlength=2) / np.maximum(counts, 1))
    largest = np.zeros(counts.size)
    np.maximum.at(largest, groups, flat)
    # A zero behind a Relu may be about to leave it, and then moves as the smallest values do.
    typical[0], largest[0] = typical[:2].max(), largest[:2].max()
    return typical[groups].reshape(sizes.shape), largest[groups].reshape(sizes.shape)


def _pooled(counts: Array) -> Array:
    """The group of each octave. Sparse ones join their neighbours, from the smallest up."""
    groups, group, held, left = np.zeros(counts.size, np.intp), 0, 0, int(counts.sum())
    for octave, count in enumerate(counts.tolist()):
        if held >= _FEWEST and left >= _FEWEST:
            group, held = group + 1, 0
        groups[octave] = group
        held, left = held + count, left - count
    return groups
