"""The geometry that convolutions and pooling share."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call


def trailing(x: Array, indices: Iterable[int | slice]) -> Array:
    """Indexed along its last axes."""
    index: Any = (..., *indices)
    return x[index]


class Windows:
    """The geometry of a sliding window: its kernel, strides, dilations and padding."""

    def __init__(self, call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> None:
        rank = len(sizes)
        self.kernel = list(kernel)
        self.strides = call.get("strides") or [1] * rank
        self.dilations = call.get("dilations") or [1] * rank
        pads = call.get("pads") or [0] * 2 * rank
        mode = call.get("auto_pad", "NOTSET")
        self.pads: list[tuple[int, int]] = []
        self.overhang: list[tuple[int, int]] = []  # what a last window in ceil_mode reaches past the padding
        self.counts: list[int] = []
        for axis, (size, stride) in enumerate(zip(sizes, self.strides, strict=True)):
            span = (kernel[axis] - 1) * self.dilations[axis] + 1
            before, after = (0, 0) if mode == "VALID" else (pads[axis], pads[axis + rank])
            if mode.startswith("SAME"):
                total = max((-(-size // stride) - 1) * stride + span - size, 0)
                before = total // 2 if mode == "SAME_UPPER" else total - total // 2
                after = total - before
            room = size + before + after - span
            count = room // stride + 1
            if call.get("ceil_mode") and room % stride and count * stride < size + before:
                count += 1
            self.pads.append((before, after))
            self.overhang.append((0, max((count - 1) * stride - room, 0)))
            self.counts.append(count)

    def taps(self, x: Array, fill: float = 0.0, beyond: float = 0.0) -> Iterator[Array]:
        """For each kernel position, the input element that it meets in every window."""
        for pads, value in ((self.pads, fill), (self.overhang, beyond)):
            if any(map(any, pads)):
                x = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=value)
        for offsets in product(*map(range, self.kernel)):
            steps = zip(offsets, self.dilations, self.strides, self.counts, strict=True)
            yield trailing(x, (slice(o * d, o * d + (n - 1) * s + 1, s) for o, d, s, n in steps))

    def overlaps(self, sizes: Sequence[int]) -> Iterator[tuple[tuple[int, ...], list[slice], list[slice]]]:
        """Each kernel position that meets more than padding, with the windows in which it does, and what it meets."""
        for offsets in product(*map(range, self.kernel)):
            windows, elements = [], []
            for axis, (size, stride) in enumerate(zip(sizes, self.strides, strict=True)):
                start = offsets[axis] * self.dilations[axis] - self.pads[axis][0]  # where it lies in the first window
                first, last = max(-(start // stride), 0), min((size - 1 - start) // stride, self.counts[axis] - 1)
                windows.append(slice(first, last + 1))
                elements.append(slice(start + first * stride, start + last * stride + 1, stride))
            if all(each.start < each.stop for each in windows):
                yield offsets, windows, elements
