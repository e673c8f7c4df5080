"""Round tolerances under Polygraphy's rule, from measured errors."""

import math
import statistics
from collections.abc import Iterable

import numpy as np

from layerdiff.core.report import Tolerance
from layerdiff.numerics.formats import Array, Format
from layerdiff.numerics.stats import Tally, gap

MARGIN = 4
_CEILING = 10  # times the largest error, unless the samples' spread asks for more
_WIDEST = 100
_MAX_RTOL = 0.1


def _round_numbers(value: float) -> list[float]:
    exponent = math.floor(math.log10(value))
    return [float(f"{digit}e{power}") for power in range(exponent - 1, exponent + 2) for digit in (1, 2, 5)]


def round_up(value: float) -> float:
    return min(number for number in _round_numbers(value) if number >= value)


def round_down(value: float) -> float:
    return max(number for number in _round_numbers(value) if number <= value)


def suggest(tally: Tally, fmt: Format) -> Tolerance | None:
    """A tolerance that further samples of the same kind should meet, when `fmt` is the coarsest arithmetic."""
    largest = max(tally.peaks, default=0.0)
    if not tally.finite or (tally.exact and largest):
        return None
    if tally.exact:
        return Tolerance(0.0, 0.0)
    # A lucky sample says little: the next one may well cost a good part of one rounding.
    expected = max(largest, fmt.unit * tally.magnitude / 4) if largest else fmt.unit * tally.magnitude
    if not expected:
        return Tolerance(0.0, 0.0)
    needed = MARGIN * expected
    logs = [math.log(peak) for peak in tally.peaks if peak]
    if len(logs) > 1:  # four deviations of a log-normal fit
        tail = statistics.mean(logs) + 4 * statistics.stdev(logs)
        needed = max(needed, math.exp(min(tail, math.log(_WIDEST * expected))))
    atol = round_up(needed)
    reach = max(atol, _CEILING * expected)
    return Tolerance(atol, round_down(min(reach / tally.magnitude, _MAX_RTOL)) if tally.magnitude else 0.0)


def with_relative_rest(atol: float, pairs: Iterable[tuple[Array, Array]]) -> Tolerance | None:
    """This atol, and the rtol that gives the same margin to the errors above it. None if that would be too loose."""
    largest = 0.0
    for candidate, reference in pairs:
        error = np.abs(gap(candidate, reference))
        above = MARGIN * error > atol
        with np.errstate(all="ignore"):
            largest = max(largest, float((error[above] / np.abs(reference[above].astype(np.float64))).max(initial=0)))
    return Tolerance(atol, round_up(MARGIN * largest)) if 0 < MARGIN * largest <= _MAX_RTOL else None
