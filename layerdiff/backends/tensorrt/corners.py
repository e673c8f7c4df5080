"""The shapes of a profile, from those of the samples and those that were given."""

from __future__ import annotations

import itertools
from typing import List, Mapping, Sequence, Tuple

from layerdiff.core.build import BOUNDS
from layerdiff.core.errors import InputError
from layerdiff.core.text import dims, near_miss
from layerdiff.data.store import Store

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


def sizes_in(samples: Store, name: str, *, by_value: bool) -> list[Sequence[int]]:
    """What a profile bounds, in each sample: an input's shape, or a shape tensor's values."""
    numbers = range(len(samples))
    if by_value:
        return [samples.get(name, each).reshape(-1).tolist() for each in numbers]
    return [samples.shape(name, each) for each in numbers]


def profile_of(
    seen: Mapping[str, Sequence[Sequence[int]]], given: Mapping[str, Mapping[str, Sequence[int]]]
) -> dict[str, list[list[int]]]:
    """Each input's least, usual and greatest shape: as `given` by bound, else as the samples have them."""
    for bound, shapes in given.items():
        for name in shapes.keys() - seen.keys():
            raise InputError(f'--{bound}-shapes names "{name}", which is no input.{near_miss(name, seen)}')
    profile = {}
    for name, (least, most) in corners(seen, keep_sums=not any(given.values())).items():
        low, usual, high = (given.get(bound, {}).get(name) for bound in BOUNDS)
        if any(shape is not None and len(shape) != len(least) for shape in (low, usual, high)):
            raise InputError(f'A shape given for "{name}" has another rank than its samples, {dims(most)}. Match it.')
        usual = most if usual is None else usual
        smallest, largest = list(map(min, least, usual)), list(map(max, most, usual))
        low, high = smallest if low is None else low, largest if high is None else high
        if not lies_between(smallest, low, high) or not lies_between(largest, low, high):
            raise InputError(
                f'The shapes of "{name}", {dims(least)} to {dims(most)} and best at {dims(usual)}, do not lie '
                f"between {dims(low)} and {dims(high)}. Widen --min-shapes or --max-shapes."
            )
        profile[name] = [[int(size) for size in shape] for shape in (low, usual, high)]
    return profile


def lies_between(shape: Sequence[int], low: Sequence[int], high: Sequence[int]) -> bool:
    return len(shape) == len(low) and all(least <= size <= most for least, size, most in zip(low, shape, high))
