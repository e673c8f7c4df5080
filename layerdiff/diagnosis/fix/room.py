"""How far the error on other inputs may lie above that on the samples."""

import math
import statistics
from collections.abc import Sequence

_ORDINARY = 8  # units of the format. Up to there an error is the mean of many roundings, and much the same on any input
_ORDINARY_MARGIN = 1.25
# A magnified error has a long tail. DETR's worst of 20 pictures is 3.2 times its worst of 4 others.
_MARGIN_OF_ONE = 4
_RARE = 2.5  # standard deviations of the error's logarithm, which about one input in 150 passes
_WIDEST_MARGIN = 8  # samples of two kinds, such as prompts and steps, are far apart and yet have no tail


def likely_worst(errors: Sequence[float], unit: float) -> float:
    """From each sample's error. `unit` is what one rounding costs. More samples need less margin."""
    worst, count = max(errors, default=0.0), len(errors)
    if worst <= _ORDINARY * unit or math.isinf(worst):
        return _ORDINARY_MARGIN * worst
    margin = 1 + (_MARGIN_OF_ONE - 1) / math.sqrt(count)
    if count > 1:
        # So many deviations above their median is where the worst of so many samples lies, by Blom's formula.
        seen = statistics.NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
        spread = worst / max(statistics.median(errors), unit)
        margin = max(margin, min(spread ** (_RARE / seen - 1), _WIDEST_MARGIN))
    return margin * worst
