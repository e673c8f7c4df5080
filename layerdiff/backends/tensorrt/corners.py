"""The least and the greatest shapes of a profile, from those of the samples."""

from __future__ import annotations

import itertools
from typing import List, Mapping, Sequence, Tuple

Corners = Tuple[List[int], List[int]]


def corners(seen: Mapping[str, Sequence[Sequence[int]]], *, keep_sums: bool) -> dict[str, Corners]:
    """`seen` holds each input's shape in each sample.

    TensorRT refuses a profile unless the graph can run at its corners. With `keep_sums`, an axis that is the sum of
    two others in every sample is their sum there too, as a decoder's mask is as long as its cache and its new tokens.
    """
    axes = {name: list(zip(*shapes)) for name, shapes in seen.items()}
    bounds = {sizes: (min(sizes), max(sizes)) for each in axes.values() for sizes in each}
    varying = sorted((sizes for sizes, (low, high) in bounds.items() if 0 <= low < high and keep_sums), key=sum)
    for total, part in itertools.product(varying, varying):
        rest = tuple(whole - some for whole, some in zip(total, part))
        if rest in bounds and min(rest) >= 0:
            low, high = (one + other for one, other in zip(bounds[part], bounds[rest]))
            bounds[total] = min(low, bounds[total][0]), max(high, bounds[total][1])
    return {name: ([bounds[x][0] for x in each], [bounds[x][1] for x in each]) for name, each in axes.items()}
