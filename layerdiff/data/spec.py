"""What a model declares about a tensor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.core.text import dims


@dataclass(frozen=True)
class Spec:
    """A tensor's name, type and shape. An axis is a size, a symbol, or None where nothing is known."""

    name: str
    dtype: np.dtype[Any] | None  # None where it is unknown, or no tensor
    shape: tuple[int | str | None, ...] | None
    optional: bool = False
    tensor: bool = True

    def admits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(size == want for size, want in zip(shape, self.shape, strict=True) if isinstance(want, int))
        )

    def __str__(self) -> str:
        return f'"{self.name}" ({self.dtype}, {dims(self.shape)})'
