"""The operands of attention: tensors that are split into heads, with the rounding that they have been through."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Computed


def split_heads(x: Array, count: int) -> Array:
    """From (batch, position, hidden) to (batch, head, position, size)."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


@dataclass(frozen=True)
class Operand:
    """Values that a node was given, or that it computed on the way. Only the second kind has a `spread`."""

    values: Array
    spread: Callable[[], Array] | None = None

    @classmethod
    def of(cls, computed: Computed) -> "Operand":
        return cls(computed.values[0], computed.spread)

    def inherited(self) -> Array:
        return self.spread() if self.spread else np.zeros(self.values.shape)

    def moved(self, move: Callable[[Array], Array]) -> "Operand":
        """Sliced or laid out anew."""
        return Operand(move(self.values), (lambda: move(self.inherited())) if self.spread else None)

    def in_heads(self, count: int) -> "Operand":
        return self.moved(lambda x: split_heads(x, count))

    def after(self, past: Array | None) -> "Operand":
        """Appended to a cache."""
        if past is None:
            return self
        values = np.concatenate([past, self.values], axis=2)
        earlier = [(0, 0), (0, 0), (past.shape[2], 0), (0, 0)]
        return Operand(values, (lambda: np.pad(self.inherited(), earlier)) if self.spread else None)

    def as_result(self) -> Computed:
        return Computed([self.values], lambda: self.inherited() + np.abs(self.values))
