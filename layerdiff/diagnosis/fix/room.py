"""How far the error on other inputs may lie above that on the samples."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_ORDINARY_MARGIN = 1.25
_RARE = 2.5  # standard deviations of the error's logarithm, which about one input in 150 passes
_WIDEST_MARGIN = 8  # samples of two kinds, such as prompts and steps, are far apart and yet have no tail


@dataclass(frozen=True)
class Caution:
    """An error of up to `ordinary` roundings is the mean of many, and much the same on any input.

    A larger one has been magnified, and has a long tail. If one sample is all that is known, it gets this `margin`.
    """

    ordinary: float
    margin: float


USUAL = Caution(ordinary=8, margin=4)  # DETR's worst of 20 pictures is 3.2 times its worst of 4 others
# Of many mixes, some suit the samples by luck. One of a Piper voice's was 6 times worse on other inputs.
AMONG_MANY = Caution(ordinary=4, margin=13)


def likely_worst(errors: Sequence[float], unit: float, caution: Caution = USUAL) -> float:
    """From each sample's error. `unit` is what one rounding costs. More samples need less margin."""
    worst, count = max(errors, default=0.0), len(errors)
    if worst <= caution.ordinary * unit or math.isinf(worst):
        return _ORDINARY_MARGIN * worst
    margin = 1 + (caution.margin - 1) / math.sqrt(count)
    if count > 1:
        # So many deviations above their median is where the worst of so many samples lies, by Blom's formula.
        seen = statistics.NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
        spread = worst / max(statistics.median(errors), unit)
        margin = max(margin, min(spread ** (_RARE / seen - 1), _WIDEST_MARGIN))
    return margin * worst
