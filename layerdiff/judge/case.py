"""One observed float tensor beside its replay: what can be read off the two, and what rounding may cost."""

import math
from functools import cached_property

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Assumptions
from layerdiff.judge.noise import Noise, noise_of
from layerdiff.judge.replay import Replay, multiplies
from layerdiff.judge.variants import Rounding, Variant, variant_of
from layerdiff.numerics.formats import (
    BF16,
    FLOAT32_MAX,
    FP16,
    FP16_STEP,
    FP32,
    Array,
    Format,
    is_unquantized_float,
    storage,
    widen,
)
from layerdiff.numerics.ops.base import FP32_UNIT, IEEE_UNIT, Computed, summing
from layerdiff.numerics.stats import gap, squares

HUGE = 1e4  # converters stop out-of-range constants anywhere from here up
_VARIANTS_KEPT = 3  # those of one format's hypotheses


class Case:
    """`error` is `actual` less `exact`. Where the exact result is no number, both `exact` and `error` are 0 or inf."""

    def __init__(
        self, replay: Replay, name: str, actual: Array, assumed: Assumptions, exact: Array | None = None
    ) -> None:
        self.replay, self.name, self.actual, self.assumed = replay, name, actual, assumed
        self.exact = widen(replay.exact(name) if exact is None else exact)
        self.error = np.asarray(np.subtract(actual, self.exact, dtype=np.float64))
        self._defined: Array | None = None
        self._variants: dict[Rounding, Variant] = {}
        self._noises: dict[tuple[Format, float], Noise] = {}
        self.error_squares = squares(self.error)
        if not self.error_squares < FLOAT32_MAX:
            self._drop_undefined()
        position = replay.stretch.last.outputs.index(name)
        self.computed = replay.computed.others.get(position, Computed([])) if position else replay.computed

    def _drop_undefined(self) -> None:
        """Where the exact result is NaN, runtimes may differ. Where it is infinite, anything huge will do."""
        largest = float(np.finfo(np.float64).max) if self.actual.itemsize == 8 else FLOAT32_MAX
        infinite = np.abs(self.exact) > largest
        self._defined = ~(infinite | np.isnan(self.exact))
        missed = infinite & (widen(self.actual) * np.sign(self.exact) < HUGE)
        self.error = np.where(self._defined, self.error, np.where(missed, np.inf, 0.0))
        self.exact = np.where(self._defined, self.exact, 0.0)
        self.error_squares = squares(self.error)

    @property
    def opaque(self) -> bool:
        """Whether its allowance has to be measured, for want of a formula."""
        return self.replay.computed.probe or not self.replay.single

    @cached_property
    def multiplies(self) -> bool:
        return any(map(multiplies, self.replay.stretch.nodes))

    @cached_property
    def has_product(self) -> bool:
        return any(node.has(Trait.PRODUCT, Trait.HOLDS_PRODUCTS) for node in self.replay.met)

    @cached_property
    def stored(self) -> list[Format]:
        """The 16-bit formats that hold all of the result."""
        return storage(self.actual)

    @cached_property
    def narrow_operands(self) -> list[Format]:
        """The permitted 16-bit formats that hold all of some observed operand."""
        floats = filter(is_unquantized_float, self.replay.feeds.values())
        found = {fmt for value in floats for fmt in storage(value)} if self.permitted else set()
        return [fmt for fmt in self.permitted if fmt in found]

    @cached_property
    def permitted(self) -> list[Format]:
        """The 16-bit formats that this node may have run in."""
        formats = self.assumed.formats_of(self.replay.stretch)
        return [fmt for fmt in (FP16, BF16) if fmt.name in formats]

    @cached_property
    def spread(self) -> Array:
        return np.asarray(self.computed.spread()) if self.computed.spread else np.abs(self.exact)

    @property
    def fp32_unit(self) -> float:
        """Only where all that came before is cheap can a stretch be held to the unit of its own operators."""
        replay = self.replay
        is_plain = all(node.has(Trait.CHEAP, Trait.EXACT) for node in replay.stretch.working[:-1])
        unit = replay.fp32_unit if replay.single else max(replay.fp32_unit, IEEE_UNIT)
        return (unit if is_plain else FP32_UNIT) + self.assumed.resolution

    def unit(self, fmt: Format) -> float:
        return self.fp32_unit if fmt is FP32 else fmt.unit

    def bound(self, fmt: Format) -> Array:
        """For each element: one rounding in `fmt` of whatever can have been rounded, over FP32's own."""
        terms = self.computed.terms
        bound = self.fp32_unit * summing(terms, FP32) * self.spread
        if fmt is FP32:
            return bound
        inner = self.computed.inner
        reads_what_was_seen = inner is not None and not self.replay.may_read_otherwise(fmt, self.assumed.fuses)
        bound += fmt.unit * (inner() if inner and reads_what_was_seen else self.spread)
        return bound + FP16_STEP * math.sqrt(terms) if fmt is FP16 else bound

    def variant(self, rounding: Rounding) -> Variant:
        """Only the latest few are kept, since each is as large as the result."""
        if rounding not in self._variants:
            self._variants = dict(list(self._variants.items())[1 - _VARIANTS_KEPT :])
            self._variants[rounding] = variant_of(self.replay, rounding)
        return self._variants[rounding]

    def noise(self, fmt: Format, boost: float) -> Noise:
        if (fmt, boost) not in self._noises:
            self._noises[fmt, boost] = noise_of(self.replay, fmt, boost)
        return self._noises[fmt, boost]

    def residual(self, rounding: Rounding | None) -> Array:
        """What is left of the error once the operands are rounded so."""
        if rounding is None:
            return self.error
        variant = as_array(self.variant(rounding).values[self.name])
        if variant.shape != self.exact.shape:
            return np.full(self.exact.shape, np.inf)
        residual = np.asarray(np.subtract(self.actual, variant, dtype=np.float64))
        if not math.isfinite(squares(residual)):
            residual = gap(self.actual, variant)
        return residual if self._defined is None else np.where(self._defined, residual, self.error)
