"""Whether an error fits an allowance: in size, at its worst element, and in shape."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.core.vocabulary import Check
from layerdiff.numerics.formats import Array, chunks
from layerdiff.numerics.stats import squares

# An allowance bounds a rounding, and errors that are even within their bound have a root mean square of 0.58 of it.
SIZE_LIMIT = 0.75
# The allowance of a sum is its deviation, not its bound. Of 1e9 normal errors at the size limit, none is this far out.
ELEMENT_LIMIT = 8.0
# A rounded constant moves all results one way: by up to one rounding, of the two or more that an allowance holds.
_DRIFT_LIMIT = 0.5
_CHANCE = 6  # deviations; 1e-9 of honest tensors lean this far
_LEAST_SCATTER = 0.3  # of an allowance, as honest errors have it; a few may lie closer together by luck
_EXEMPT_SIZE = 2.0  # what an exempt element counts for, so that a few do no harm and many still fail
_SAMPLE = 1 << 14  # elements that the shape is read from; chance is then a twentieth of the error's size
_HOPELESS = 100  # allowances; the shape of a larger error is not worth the time
_FLOOR = 2.0**-120  # kernels flush FP32 subnormals, and clamp exp a little above them


@dataclass(frozen=True)
class Allowance:
    """What honest rounding may do to each element of a result."""

    each: Array
    drift: Array | None = None  # the part that can lean one way throughout; None if all of it can
    exempt: Array | None = None  # what a lone element may reach all the same, as one behind a Relu does


@dataclass(frozen=True)
class Fit:
    """How many times over its limit an error is, in the check that it does worst in."""

    excess: float
    check: Check = Check.SIZE
    at: int = 0  # the flat index of the element that is furthest past its own allowance
    scale: float = 0.0  # the excess in that one check

    @property
    def holds(self) -> bool:
        return self.excess <= 1


def fit(error: Array, allowance: Allowance, exact: Array | None = None, terms: Sequence[Array] = ()) -> Fit:
    """With `exact`, the error must also be centred, and follow neither that result nor one of its `terms`."""
    size, worst, at = _measure(error, allowance)
    if not math.isfinite(size):
        return Fit(math.inf, Check.ELEMENT, at)
    # Errors that all stay within their bounds can be roundings, however unlucky.
    excesses = {Check.SIZE: min(size / _size_limit(error.size), worst), Check.ELEMENT: worst / ELEMENT_LIMIT}
    may_lean = allowance.drift is not None or size > _DRIFT_LIMIT
    if exact is not None and may_lean and 0 < size < _HOPELESS:
        picked = _sample(error.size)
        leaning = _leaning(error, allowance, exact, terms, picked)
        if max(excesses[Check.SIZE], *leaning.values()) > 1 and size <= _size_limit(1):
            # Equal values round alike, as the rows of padding do, so they are one draw and not many.
            picked = _distinct(error, exact, picked)
            again = _leaning(error, allowance, exact, terms, picked)
            leaning = {check: min(excess, again[check]) for check, excess in leaning.items()}
            if picked.size < min(error.size, _SAMPLE) / 2:
                excesses[Check.SIZE] = min(excesses[Check.SIZE], size / _size_limit(picked.size))
        excesses |= leaning
    check = max(excesses, key=excesses.__getitem__)
    return Fit(excesses[check], check, at, excesses.get(Check.SCALE, 0.0))


def _size_limit(count: int) -> float:
    """Few elements cannot average out. The margin is four deviations of a root mean square, and more for one."""
    return SIZE_LIMIT * (1 + 3 / math.sqrt(max(count, 1)))


def _measure(error: Array, allowance: Allowance) -> tuple[float, float, int]:
    """In allowances: the root mean square, and the worst element with its index."""
    limits = [np.broadcast_to(each, error.shape) for each in (allowance.each, allowance.exempt) if each is not None]
    total = worst = 0.0
    at = start = 0
    for part, bound, *exempt in chunks(error, *limits):
        scaled = np.abs(part)
        scaled /= bound + _FLOOR
        if exempt:
            np.minimum(scaled, _EXEMPT_SIZE, out=scaled, where=np.abs(part) <= exempt[0])
        if not math.isfinite(added := squares(scaled)):
            scaled[np.isnan(bound) | (part == 0)] = 0  # no allowance is a number where no value is defined
            if not math.isfinite(added := squares(scaled)):
                return math.inf, math.inf, start + int(np.nan_to_num(scaled, nan=np.inf).argmax())
        total += added
        if scaled[index := int(scaled.argmax())] > worst:
            worst, at = float(scaled[index]), start + index
        start += part.size
    return math.sqrt(total / max(error.size, 1)), worst, at


@functools.lru_cache(maxsize=64)
def _sample(count: int) -> Array:
    """Not at a stride, which could meet one channel only."""
    return np.arange(count) if count <= _SAMPLE else np.random.default_rng(0).integers(count, size=_SAMPLE)


def _take(values: Array, shape: tuple[int, ...], picked: Array) -> Array:
    if np.shape(values) == shape and values.flags.c_contiguous:
        return values.reshape(-1)[picked]
    return np.broadcast_to(values, shape).flat[picked]


def _distinct(error: Array, exact: Array, picked: Array) -> Array:
    pairs = _take(exact, error.shape, picked) + 1j * _take(error, error.shape, picked)
    return picked[np.unique(pairs, return_index=True)[1]]


def _as_numbers(values: Array, nan: float = 0.0, posinf: float | None = None) -> Array:
    """`np.nan_to_num` takes eight passes, and after each a thread waits for the interpreter's lock."""
    return values if math.isfinite(squares(values)) else np.nan_to_num(values, nan=nan, posinf=posinf)


def _leaning(
    error: Array, allowance: Allowance, exact: Array, terms: Sequence[Array], picked: Array
) -> dict[Check, float]:
    def sampled(values: Array) -> Array:
        return _take(values, error.shape, picked)

    bound = sampled(allowance.each) + _FLOOR
    scaled = np.clip(_as_numbers(sampled(error) / bound), -ELEMENT_LIMIT, ELEMENT_LIMIT)
    drift = 1.0 if allowance.drift is None else _as_numbers(sampled(allowance.drift) / bound, nan=1.0, posinf=1.0)

    def along(direction: Array) -> float:
        signs = _as_numbers(np.sign(direction))
        lean, count = float(np.vdot(scaled, signs)), np.count_nonzero(signs)
        if not count:
            return 0.0
        scatter = max(squares(scaled * signs) - lean**2 / count, _LEAST_SCATTER**2 * count)
        return abs(lean) / (_DRIFT_LIMIT * float(np.sum(drift * np.abs(signs))) + _CHANCE * math.sqrt(scatter))

    return {
        Check.SCALE: along(sampled(exact)),
        Check.OFFSET: along(np.ones(picked.size)),
        Check.TERM: max((along(sampled(term)) for term in terms), default=0.0),
    }


def beyond(error: Array, allowance: Array) -> Array:
    """The elements that no honest rounding reaches."""
    return ~(np.abs(error) <= ELEMENT_LIMIT / 2 * (np.nan_to_num(allowance, nan=np.inf) + _FLOOR))
