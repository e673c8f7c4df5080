"""Where a session's samples stand among those that the user gave."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Numbering:
    """Of `total` samples, which are sequences of `steps` if that is set, the session holds those `chosen`, or all."""

    total: int
    steps: int | None = None
    chosen: Sequence[int] | None = None

    def number_of(self, sample: int) -> int:
        """The user's number for one of the session's samples."""
        return sample if self.chosen is None else self.chosen[sample]

    def nearest(self, number: int) -> int:
        """The session's sample that has this number or, if it was not chosen, the last one before it."""
        if self.chosen is None:
            return number
        return max((sample for sample, each in enumerate(self.chosen) if each <= number), default=0)
