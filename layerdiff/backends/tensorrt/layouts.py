"""Tensors in TensorRT's formats, which keep channels last or in vectors, and pad them with zeros."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np


class Layout(NamedTuple):
    """The channels come before this many spatial axes, and are padded to a multiple of `vector`."""

    spatial: int
    vector: int
    channels_last: bool  # all of them; else only those of one vector

    def _split(self, shape: Sequence[int]) -> tuple[int, list[int]]:
        """The channels' axis, and the padded shape with that axis as two: blocks, and the channels in each."""
        shape = [1] * (self.spatial + 1 - len(shape)) + list(shape)
        axis = len(shape) - self.spatial - 1
        vectors = -(-shape[axis] // self.vector)
        blocks = [1, vectors * self.vector] if self.channels_last else [vectors, self.vector]
        return axis, [*shape[:axis], *blocks, *shape[axis + 1 :]]

    def pack(self, array: Any) -> Any:
        """A linear tensor's elements as they lie in memory."""
        axis, split = self._split(array.shape)
        array = array.reshape([*split[:axis], -1, *split[axis + 2 :]])
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, split[axis] * split[axis + 1] - array.shape[axis])
        return np.ascontiguousarray(np.moveaxis(np.pad(array, padding).reshape(split), axis + 1, -1)).reshape(-1)

    def unpack(self, memory: Any, shape: Sequence[int]) -> Any:
        """The inverse. The buffer may be longer than the tensor."""
        axis, split = self._split(shape)
        stored = [*split[: axis + 1], *split[axis + 2 :], split[axis + 1]]
        padded = np.moveaxis(memory[: int(np.prod(stored))].reshape(stored), -1, axis + 1)
        padded = padded.reshape([*split[:axis], split[axis] * split[axis + 1], *split[axis + 2 :]])
        channels = shape[-self.spatial - 1] if len(shape) > self.spatial else 1
        return padded.take(np.arange(channels), axis).reshape(shape)


LINEAR = "LINEAR"
# By the names of `TensorFormat`. The two for DLA pad each row by an amount that depends on the device.
LAYOUTS = {
    **{f"CHW{vector}": Layout(2, vector, False) for vector in (2, 4, 16, 32)},
    "CDHW32": Layout(3, 32, False),
    "HWC": Layout(2, 1, True),
    "HWC8": Layout(2, 8, True),
    "HWC16": Layout(2, 16, True),
    "DHWC": Layout(3, 1, True),
    "DHWC8": Layout(3, 8, True),
}
