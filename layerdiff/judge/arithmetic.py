"""Which arithmetic, if any, explains a float tensor's own error. docs/method.md states the rule.

A coarse format is never assumed from the error's size alone, since a small fault has that size too. The values must
be stored in it, or rounding the operands must reproduce the error, or the rest of the run must show it.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import as_array
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Assumptions, Event, Judgement, Status
from layerdiff.judge.replay import Replay, multiplies, summing
from layerdiff.numerics.fit import beyond, fit, is_noise
from layerdiff.numerics.formats import (
    BF16,
    FLOAT32_MAX,
    FORMATS,
    FP16,
    FP32,
    TF32,
    Array,
    Format,
    storage,
    varied,
    whole,
    widen,
)
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import gap, squares

_COLLAPSE = 3  # rounding the operands must take the error down this many times
_HUGE = 1e4  # converters stop out-of-range constants anywhere from here up
_FP16_STEP = 2.0**-24
_TF32_MODES = (("away", "away"), ("zero", "zero"), ("even", "even"), ("zero", "away"), ("away", "zero"))
_TIES = 8  # how much harder decisions are pushed before a stretch is called faulty


class Explanation:
    """The search for an arithmetic that explains one observed float tensor. `judge` gives its result."""

    def __init__(
        self, replay: Replay, name: str, actual: Array, assumed: Assumptions, exact: Array | None = None
    ) -> None:
        self.replay, self.name, self.actual, self.assumed = replay, name, actual, assumed
        self.unit32 = FP32_UNIT + assumed.resolution
        self.exact = widen(replay.exact(name) if exact is None else exact)
        self.error = np.asarray(np.subtract(actual, self.exact, dtype=np.float64))
        self.defined: Array | None = None
        self.error_squares = squares(self.error)
        if not self.error_squares < FLOAT32_MAX:
            self._drop_undefined()
        self.excess = math.inf

    def _drop_undefined(self) -> None:
        """Where the exact result is NaN, runtimes may differ. Where it is infinite, anything huge will do."""
        actual = widen(self.actual)
        infinite = np.abs(self.exact) > max(
            FLOAT32_MAX, np.finfo(self.actual.dtype).max if self.actual.itemsize == 8 else 0
        )
        self.defined = ~(infinite | np.isnan(self.exact))
        missed = infinite & (actual * np.sign(self.exact) < _HUGE)
        self.error = np.where(self.defined, self.error, np.where(missed, np.inf, 0.0))
        self.exact = np.where(self.defined, self.exact, 0.0)
        self.error_squares = squares(self.error)

    @cached_property
    def spread(self) -> Array:
        computed = self.replay.computed
        if computed.spread and self.name == self.replay.stretch.last.outputs[0]:
            return np.asarray(computed.spread())
        return np.abs(self.exact)

    @cached_property
    def stored(self) -> list[Format]:
        return storage(self.actual)

    @property
    def opaque(self) -> bool:
        return self.replay.computed.probe or not self.replay.single

    def _fits(self, error: Array, allowance: Array, worst: float = 0.0) -> bool:
        result = fit(error, allowance, worst)
        self.excess = min(self.excess, result.excess)
        return result.holds

    def allowance(self, fmt: Format) -> Array:
        terms = self.replay.computed.terms
        allowance = (self.unit32 * summing(terms, FP32) + (0 if fmt is FP32 else fmt.unit)) * self.spread
        return allowance + _FP16_STEP * math.sqrt(terms) if fmt is FP16 else allowance

    def _fits_one_rounding(self, fmt: Format, error: Array) -> bool:
        """One rounding of each operand and of the result."""
        if self._fits(error, self.allowance(fmt)):
            return True
        if not self.opaque:
            return False
        for boost in (1, _TIES) if self.replay.decided else (1,):
            noise = self.replay.noise(fmt, boost * (self.unit32 / FP32_UNIT if fmt is FP32 else 1))
            allowance = noise.allowance(self.name) + self.allowance(fmt)
            if (boost == 1 or noise.flipped) and self._fits(
                error, allowance, 2 * noise.moved[self.name].max(initial=0)
            ):
                return True
        return False

    def _looser(self, fmt: Format) -> Iterator[tuple[str, Array]]:
        computed = self.replay.computed
        if fmt in (FP16, BF16) and computed.terms > 1:
            # No tensor core adds in BF16, so only a short sum, as in a depthwise convolution, may.
            terms = computed.terms if fmt is FP16 else min(computed.terms, 128)
            yield f"{fmt.name.upper()} accumulator", self.allowance(fmt) * (1 + math.sqrt(terms) / 4)
        if self.name == self.replay.stretch.last.outputs[0]:
            for algorithm in computed.algorithms:
                if algorithm.on_cpu or self.assumed.gpu:
                    yield algorithm.name, algorithm.allowance(self.unit32 if fmt is FP32 else fmt.unit)

    def _loosely(self, fmt: Format, error: Array) -> str | None:
        product = self.replay.stretch.last.has(Trait.PRODUCT) and fmt is not FP32
        for name, allowance in self._looser(fmt):
            if self._fits(error, allowance) and (not product or is_noise(error, self.exact, fmt.unit)):
                return name
        return None

    def residual(self, fmt: Format, data: str = "even", weights: str | None = None) -> Array:
        """What is left of the error once the operands are rounded."""
        variant = as_array(self.replay.variant(fmt, data, weights)[self.name])
        if variant.shape != self.exact.shape:
            return np.full(self.exact.shape, np.inf)
        residual = np.asarray(np.subtract(self.actual, variant, dtype=np.float64))
        if not math.isfinite(squares(residual)):
            residual = gap(self.actual, variant)
        return residual if self.defined is None else np.where(self.defined, residual, self.error)

    def judge(self) -> Judgement:
        judgement = self._explain() or Judgement(Status.FAULT, coarse=True, excess=self.excess)
        judgement.error_squares, judgement.value_squares = self.error_squares, squares(self.exact)
        return judgement

    def _explain(self) -> Judgement | None:
        if not self.error_squares or fit(self.error, self.unit32 * np.abs(self.exact)).holds:
            return self._as_fp32()
        if self._fits(self.error, self.allowance(FP32)):
            return self._as_fp32()
        if self.opaque and not self.stored and self._fits_one_rounding(FP32, self.error):
            return self._as_fp32()
        if found := self._by_storage() or self._by_collapse():
            return found
        if self.stored and self._fits_one_rounding(FP32, self.error):
            return self._as_fp32()
        if algorithm := self._loosely(FP32, self.error):
            return Judgement(arithmetic=Precision.FP32, detail=algorithm, coarse=algorithm == "fast tanh")
        return self._by_assumption()

    def _as_fp32(self) -> Judgement:
        """Values that a 16-bit format also holds do not show that more bits were used."""
        stored = tuple(fmt.name for fmt in self.stored) if self.stored and varied(self.actual) else ()
        return Judgement(arithmetic=None if self.stored else Precision.FP32, stored=stored)

    def _by_storage(self) -> Judgement | None:
        if not self.stored:
            return None
        few = not varied(self.actual)
        proven = self.actual.itemsize == 2 or not (few or self._fits_anyway(self.stored[0]))
        known = [fmt for fmt in self.stored if fmt.name in self.assumed.formats]
        for fmt in self.stored if proven else known:
            if judgement := self._in_narrow(fmt):
                judgement.proven = proven
                return judgement
        if few and not proven and self.actual.any():  # a few values may fit a format by accident, so it gets no name
            for fmt in reversed(self.stored):
                if fmt not in known and self._fits(self.error, fmt.unit * self.spread):
                    return Judgement(coarse=True)
        return None

    def _fits_anyway(self, fmt: Format) -> bool:
        """Small whole numbers fit a narrow format in any arithmetic. So may a product of TF32-rounded operands."""
        if fmt in storage(self.exact):
            return True
        possible = fmt.name not in self.assumed.formats and any(map(multiplies, self.replay.stretch.nodes))
        variants = (as_array(self.replay.variant(TF32, mode)[self.name]) for mode in ("even", "zero"))
        return possible and any(fmt in storage(variant) for variant in variants)

    def _in_narrow(self, fmt: Format) -> Judgement | None:
        judgement = Judgement(arithmetic=fmt.name, coarse=True)
        if self._fits(self.error, self.allowance(fmt)):
            return self._with_small_losses(judgement, fmt)
        residual = self.residual(fmt)
        if self.replay.whole_numbers_lost and not residual.any():
            judgement.event, judgement.lost = Event.WHOLE_NUMBERS, self.error != 0
            return judgement
        overflowing = self._overflowing() if fmt is FP16 else np.False_
        flushed = (self.actual == 0) & (np.abs(self.exact) < fmt.smallest)
        trials = [self.error, residual]
        if operands_overflow := self.replay.range_left:
            trials.append(self.residual(fmt, "clamp"))
        for error in trials:
            error = np.where(overflowing | flushed, 0.0, error)
            if self._fits_one_rounding(fmt, error) or (detail := self._loosely(fmt, error)):
                judgement.detail = None if self._fits_one_rounding(fmt, error) else detail
                lost = beyond(self.error, self.allowance(fmt)) & (
                    np.abs(error) < np.nan_to_num(np.abs(self.error), nan=np.inf) / 4
                )
                if (lost & overflowing).any() or (operands_overflow and lost.any()):
                    judgement.event, judgement.lost = Event.OVERFLOW, lost
                elif fmt is FP16 and lost.any() and not self.opaque and self._has_tiny_values():
                    judgement.event, judgement.lost = Event.UNDERFLOW, lost
                return judgement if judgement.event else self._with_small_losses(judgement, fmt)
        return None

    def _overflowing(self) -> Array:
        """The elements whose value, or some sum behind it, is past FP16's range, and that show it."""
        actual, computed = widen(self.actual), self.replay.computed
        broken = ~np.isfinite(actual)
        limit = FP16.largest * (1 - 8 * FP16.unit)
        found = (np.abs(self.exact) > limit) & (broken | (actual * np.sign(self.exact) >= _HUGE))
        if computed.peak and self.name == self.replay.stretch.last.outputs[0]:
            if (fallback := computed.result_on_overflow) is not None:
                broken = broken | (np.abs(actual - fallback) <= 2 * FP16.unit * np.abs(fallback))
            found = found | (broken & (computed.peak() > limit))
        return found

    def _has_tiny_values(self) -> bool:
        arrays = (
            np.abs(widen(value))
            for value in self.replay.values.values()
            if getattr(value, "dtype", None) in (np.float32, np.float64)
        )
        return any(((values > 0) & (values < FP16.smallest)).any() for values in arrays)

    def _with_small_losses(self, judgement: Judgement, fmt: Format) -> Judgement:
        """Errors within the allowance that still lose something: a value's last digits below the range, or a count."""
        size = np.abs(self.exact)
        if 2.0**fmt.bits < size.max(initial=0) < 2.0**53 and whole(self.exact):
            judgement.event, judgement.lost = Event.WHOLE_NUMBERS, self.error != 0
        elif fmt is FP16 and (tiny := (size < fmt.smallest) & (size > 0)).any():
            lost = tiny & beyond(self.error, 2 * fmt.unit * self.spread)
            if lost.any():
                judgement.event, judgement.lost = Event.UNDERFLOW, lost
        return judgement

    def _by_collapse(self) -> Judgement | None:
        """The result is not rounded, but the operands may have been."""
        trials: list[tuple[Format, str, str | None]] = [(FP16, "clamp", None), (BF16, "even", None)]
        if any(node.has(Trait.PRODUCT) for node in self.replay.stretch.nodes):
            # TF32 and FP16 round alike, so the inputs' storage tells them apart.
            at = 1 if FP16 in self._narrow_inputs() else 0
            trials[at:at] = [(TF32, *modes) for modes in _TF32_MODES]
        if not math.isfinite(self.error_squares):
            return None
        for fmt, data, weights in sorted(trials, key=lambda trial: trial[0] not in self._narrow_inputs()):
            residual = self.residual(fmt, data, weights)
            reproduced = self._fits(residual, self.allowance(FP32))
            collapsed = self.error.size >= 16 and squares(residual) * _COLLAPSE**2 <= self.error_squares
            if (reproduced or (collapsed and self._fits_one_rounding(fmt, residual))) and not self._left_range(fmt):
                detail = ("truncated" if "zero" in (data, weights) else "rounded") if fmt is TF32 else "operands only"
                return Judgement(arithmetic=fmt.name, detail=detail, coarse=True, proven=collapsed)
        return None

    def _left_range(self, fmt: Format) -> bool:
        """Rounded operands that moved the result far did more than round; `_in_narrow` names that."""
        if fmt is TF32 or not (self.replay.range_left or self.replay.whole_numbers_lost):
            return False
        return not self._fits_one_rounding(fmt, self.error)

    def _narrow_inputs(self) -> list[Format]:
        floats = [value for value in self.replay.feeds.values() if getattr(value, "dtype", None) is not None]
        found = {
            fmt for value in floats if "float" in value.dtype.name and value.itemsize > 1 for fmt in storage(value)
        }
        return [fmt for fmt in (FP16, BF16) if fmt in found and fmt.name in self.assumed.formats]

    def _by_assumption(self) -> Judgement | None:
        """Formats that the settings permit or other nodes show; last, those that merely are not ruled out."""
        stretch = self.replay.stretch
        narrow = [fmt for fmt in (FP16, BF16) if fmt.name in self.assumed.formats]
        product = any(map(multiplies, stretch.nodes))
        # An operand that is also an output of the model may be returned unrounded, and rounded for its reader.
        if not self.opaque and all(name in stretch.store for name in stretch.sources) and not product:
            narrow = self._narrow_inputs()
        tf32 = [TF32] if product and Precision.TF32 in self.assumed.formats else []
        for fmt in narrow + tf32 if self._narrow_inputs() else tf32 + narrow:
            if fmt is not TF32:
                if judgement := self._in_narrow(fmt):
                    return judgement
            elif self._fits_one_rounding(fmt, self.error):
                return Judgement(arithmetic=Precision.TF32, coarse=True)
            elif detail := self._loosely(fmt, self.error):
                return Judgement(arithmetic=Precision.TF32, detail=detail, coarse=True)
        for fmt in map(FORMATS.__getitem__, self.assumed.presumed):
            possible = product if fmt is TF32 else len(stretch.working) > 1
            if (
                possible
                and self._fits_one_rounding(fmt, self.error)
                and is_noise(self.error, self.exact, 2 * fmt.unit * len(stretch.working))
            ):
                return Judgement(arithmetic=fmt.name, coarse=True, presumed=True)
        if FP16.name in self.assumed.presumed and len(stretch.working) > 1:
            self.replay.variant(FP16)
            if self.replay.range_left and (judgement := self._in_narrow(FP16)):
                return judgement
        return None
