"""A hypothesis is one named way to compute a node honestly."""

from dataclasses import dataclass
from enum import Enum, auto

from layerdiff.judge.variants import Rounding
from layerdiff.numerics.formats import Format
from layerdiff.numerics.ops.base import Algorithm

TRUNCATED = "truncated"


class Ground(Enum):
    """Why a format is tried for a node. Size alone is no ground, since a small fault has the size of a rounding."""

    ALWAYS = auto()  # FP32
    STORED = auto()  # the result's values are in it, and the exact ones are not
    PERMITTED = auto()  # by the node's types, the side's settings, or what its other nodes show
    REPRODUCED = auto()  # none beforehand: rounding the operands has to give the very error
    ACCIDENT = auto()  # a few values are in it, which may be chance, so it gets no name
    PRESUMED = auto()  # nothing rules it out, and the stretch is too long to show it


@dataclass(frozen=True)
class Hypothesis:
    """The operands are rounded as `operands` says, or else taken as they are, and then all rounds in `format`.

    On the ground `REPRODUCED` only the operands are rounded, and the rest is FP32.
    """

    format: Format
    ground: Ground
    operands: Rounding | None = None
    algorithm: Algorithm | None = None

    @property
    def detail(self) -> str | None:
        """As the report's `arithmetic_detail` has it."""
        if self.algorithm:
            return self.algorithm.name
        if self.ground is not Ground.REPRODUCED or self.operands is None:
            return None
        if self.operands.only_factors:
            return TRUNCATED if self.operands.truncates else "rounded"
        return "operands only"

    @property
    def name(self) -> str:
        parts = [self.format.name.upper(), self.operands.name if self.operands else ""]
        if self.ground is Ground.REPRODUCED and self.operands and not self.operands.only_factors:
            parts.append("the rest in FP32")
        if self.ground is Ground.ACCIDENT:
            parts.append("by a few values")
        return ", ".join(filter(None, [*parts, self.algorithm.name if self.algorithm else ""]))
