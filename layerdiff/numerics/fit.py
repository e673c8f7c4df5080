"""Whether an error fits an allowance, in the norm and at its worst element."""

import math
from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.stats import chunks, squares

NORM_LIMIT = 1.5  # on the root mean square of error / allowance; honest rounding gives about 0.3
ELEMENT_LIMIT = 8.0
_FLOOR = 2.0**-120  # kernels flush FP32 subnormals, and clamp exp a little above them


@dataclass(frozen=True)
class Fit:
    """An error measured in allowances: its root mean square, and its worst of `count` elements."""

    norm: float
    worst: float
    count: int

    @property
    def excess(self) -> float:
        """How many times over its limit the error is. Few elements cannot average out, so they get more room."""
        return max(self.norm / (NORM_LIMIT * (1 + 2 / math.sqrt(max(self.count, 1)))), self.worst / ELEMENT_LIMIT)

    @property
    def holds(self) -> bool:
        return self.excess <= 1


def fit(error: Array, allowance: Array, worst_allowance: float = 0.0) -> Fit:
    """`worst_allowance` is an error that any single element may reach, whatever its own allowance."""
    total = worst = 0.0
    for e, a in chunks(error, np.broadcast_to(allowance, error.shape)):
        scaled = np.abs(e)
        scaled /= a + _FLOOR
        part = squares(scaled)
        if not math.isfinite(part):  # an allowance that is no number belongs to an element with no defined value
            scaled[np.isnan(a) | (e == 0)] = 0
            if not math.isfinite(part := squares(scaled)):
                return Fit(math.inf, math.inf, error.size)
        total += part
        worst = max(worst, float((scaled[np.abs(e) > worst_allowance] if worst_allowance else scaled).max(initial=0)))
    return Fit(math.sqrt(total / max(error.size, 1)), worst, error.size)


def beyond(error: Array, allowance: Array) -> Array:
    """The elements that no honest rounding reaches."""
    return ~(np.abs(error) <= ELEMENT_LIMIT / 2 * (np.nan_to_num(allowance, nan=np.inf) + _FLOOR))


def is_noise(error: Array, exact: Array, unit: float) -> bool:
    """Rounding scatters. An error that follows the values is a wrong factor, however small."""
    energy = squares(exact)
    if not 0 < energy < math.inf:
        return True
    chance = 6 * math.sqrt(squares(error * exact)) / energy
    return abs(float(np.vdot(error, exact))) / energy <= 4 * unit + chance
