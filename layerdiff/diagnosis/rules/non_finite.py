"""NaN and infinities in an output are said even where both sides have them."""

from dataclasses import dataclass

import numpy as np

from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.numerics.formats import is_float


@dataclass(frozen=True)
class BrokenOnBothSides(Fact):
    """Of this output's values, so many are NaN on both sides, and so many the same infinity."""

    output: str
    nans: int
    infinities: int
    values: int


def find_non_finite(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    found = Conclusions()
    for name in evidence.outputs:
        counts = [_shared(*evidence.shipped(name, sample)) for sample in evidence.session.samples]
        broken = BrokenOnBothSides(name, *(sum(column) for column in zip(*counts, strict=True)))
        if any(0 < nans == values for nans, _, values in counts):  # then nothing was compared
            found += Conclusions(doubts=[broken])
        elif broken.nans or broken.infinities:
            found += Conclusions(notes=[broken])
    return found


def _shared(ours: np.ndarray, theirs: np.ndarray) -> tuple[int, int, int]:
    if not (is_float(ours) and is_float(theirs)) or ours.shape != theirs.shape or np.isfinite(theirs).all():
        return 0, 0, theirs.size
    infinite = np.isinf(ours) & (ours.astype(np.float64) == theirs.astype(np.float64))
    return int(np.count_nonzero(np.isnan(ours) & np.isnan(theirs))), int(np.count_nonzero(infinite)), theirs.size
