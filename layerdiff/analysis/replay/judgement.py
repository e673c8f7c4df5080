"""What the replay concludes about one tensor, and what it may assume on the way."""

import math
from dataclasses import dataclass, field

from layerdiff.numerics.formats import COARSENESS, Array
from layerdiff.numerics.stats import ratio


@dataclass(frozen=True)
class Assumptions:
    formats: frozenset[str] = frozenset()  # permitted by the side's settings, or seen elsewhere in this run
    presumed: tuple[str, ...] = ()  # neither shown nor ruled out
    gpu: bool = True
    resolution: float = 0.0
    is_runtime: bool = False  # the side is ONNX Runtime on the CPU, whose opinion of itself is worth nothing
    scales: dict[str, float] = field(default_factory=dict)  # of a calibrated INT8 engine's tensors


@dataclass
class Judgement:
    status: str = "sound"  # or fault, unjudged, disputed
    reason: str = ""
    sample: int = 0
    arithmetic: str | None = None
    detail: str | None = None
    coarse: bool = False  # the own error is above FP32 rounding
    proven: bool = False  # these numbers alone show the arithmetic
    presumed: bool = False  # only the error's size suggests it
    stored: tuple[str, ...] = ()  # the 16-bit formats that hold all of its values
    event: str | None = None  # overflow, underflow, or whole: integers past the format's last exact one
    lost: Array | None = None  # the elements of that event
    excess: float = 0.0  # a fault's size, in limits of the most lenient arithmetic
    steps: float | None = None
    error_squares: float = 0.0
    value_squares: float = 0.0

    @property
    def own_error(self) -> float | None:
        if self.status == "unjudged" and not self.presumed:
            return None
        return ratio(self.error_squares, self.value_squares) if math.isfinite(self.error_squares) else math.inf

    @property
    def settled(self) -> bool:
        """Whether knowing more about the rest of the run could not change it."""
        return self.status == "sound" and (self.proven or not self.coarse)

    def merge(self, other: "Judgement") -> "Judgement":
        """Over two samples: the graver of the two, with the errors of both."""

        def gravity(each: Judgement) -> tuple[int, bool, bool, int]:
            rank = ("sound", "unjudged", "disputed", "fault").index(each.status)
            return (
                rank,
                each.event in ("overflow", "whole"),
                bool(each.event),
                COARSENESS.get(each.arithmetic or "", -1),
            )

        kept = max(self, other, key=gravity)
        totals = self.error_squares + other.error_squares, self.value_squares + other.value_squares
        kept.error_squares, kept.value_squares = totals
        kept.coarse = self.coarse or other.coarse
        if self.steps is not None and other.steps is not None:
            kept.steps = max(self.steps, other.steps)
        return kept
