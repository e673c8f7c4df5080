"""The hypotheses that are permitted for one node, in the order in which they name its arithmetic."""

from collections.abc import Iterator, Sequence

import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import as_array
from layerdiff.judge import algorithms
from layerdiff.judge.case import Case
from layerdiff.judge.hypothesis import Ground, Hypothesis
from layerdiff.judge.variants import Rounding
from layerdiff.numerics.formats import (
    BF16,
    CONVERTED_SIZES,
    FORMATS,
    FP16,
    FP32,
    TF32,
    Format,
    Mode,
    is_unquantized_float,
    storage,
    varied,
)
from layerdiff.numerics.stats import squares

# How the two factors are rounded. Tensor cores truncate whatever they are given, and some kernels round first.
_TF32_MODES = (
    (Mode.AWAY, Mode.AWAY),
    (Mode.ZERO, Mode.ZERO),
    (Mode.EVEN, Mode.EVEN),
    (Mode.ZERO, Mode.AWAY),
    (Mode.AWAY, Mode.ZERO),
)
_SHRINKING = TF32.unit / 4  # of the result; truncating one factor takes 0.7 units off it, and rounding takes none
_ENOUGH_TO_LEAN = 1 << 15  # elements; rounding seldom shrinks so many by chance, and fewer are quick in any order


def hypotheses(case: Case) -> Iterator[Hypothesis]:
    """They are made as they are asked for, since the first mostly holds. One may come twice."""
    if case.opaque and case.stored:  # a measured allowance is too rough to overrule what the values show
        yield from _by_storage(case)
    yield Hypothesis(FP32, Ground.ALWAYS)
    yield from _by_storage(case)
    in_fp32 = [Hypothesis(FP32, Ground.ALWAYS, algorithm=each) for each in algorithms.of(case, FP32)]
    yield from (each for each in in_fp32 if each.algorithm and not each.algorithm.coarse)
    yield from _by_reproduction(case)
    yield from in_fp32
    yield from _by_permission(case)
    yield from _by_presumption(case)


def _by_storage(case: Case) -> Iterator[Hypothesis]:
    if not case.stored:
        return
    few = not varied(case.actual)
    shown = case.actual.itemsize == 2 or not (few or _fits_anyway(case, case.stored[0]))
    for fmt in (FP16, BF16) if _may_have_cancelled(case) else case.stored:
        if shown or fmt in case.permitted:
            yield from _in_narrow(case, fmt, Ground.STORED if shown else Ground.PERMITTED)
    if few and not shown and case.actual.any():
        yield from (Hypothesis(fmt, Ground.ACCIDENT) for fmt in reversed(case.stored) if fmt not in case.permitted)


def _may_have_cancelled(case: Case) -> bool:
    """A difference of close FP16 values has so few digits that BF16 holds it too. Its operands show which it was."""
    if case.stored != [BF16, FP16] or case.permitted != [FP16]:
        return False
    return not any(BF16 in storage(value) for value in filter(is_unquantized_float, case.replay.feeds.values()))


def _fits_anyway(case: Case, fmt: Format) -> bool:
    """Small whole numbers fit a narrow format in any arithmetic. So may a product of TF32-rounded operands."""
    if fmt in storage(case.exact):
        return True
    if fmt in case.permitted or not case.multiplies:
        return False
    variants = (case.variant(Rounding(TF32, mode, mode)) for mode in (Mode.EVEN, Mode.ZERO))
    return any(fmt in storage(as_array(variant.values[case.name])) for variant in variants)


def _in_narrow(case: Case, fmt: Format, ground: Ground) -> Iterator[Hypothesis]:
    """A weight is what the candidate holds, and converters differ in what they do at the ends of FP16's range.

    Each way of theirs takes a pass over the weights, so they come last where no converter is known of.
    """
    yield Hypothesis(fmt, ground)
    yield Hypothesis(fmt, ground, nearest := Rounding(fmt))
    variant = case.variant(nearest)
    clamped = [Rounding(fmt, Mode.CLAMP, Mode.CLAMP)] if variant.range_left else []
    modes = CONVERTED_SIZES if fmt is FP16 and variant.extreme_constants else ()
    converted = [Rounding(fmt, constants=mode) for mode in modes]
    early, late = (clamped, converted) if case.assumed.same_model else (clamped + converted, [])
    yield from (Hypothesis(fmt, ground, each) for each in early)
    yield from _with_algorithms(case, fmt, ground, [None, nearest, *early])
    if late:
        yield from (Hypothesis(fmt, ground, each) for each in late)
        yield from _with_algorithms(case, fmt, ground, late)


def _with_algorithms(
    case: Case, fmt: Format, ground: Ground, roundings: Sequence[Rounding | None]
) -> Iterator[Hypothesis]:
    for algorithm in algorithms.of(case, fmt):
        yield from (Hypothesis(fmt, ground, each, algorithm) for each in roundings)


def _by_reproduction(case: Case) -> Iterator[Hypothesis]:
    """The result is not rounded, but the operands may have been."""
    roundings = [Rounding(FP16, Mode.CLAMP, Mode.CLAMP), Rounding(BF16, Mode.CLAMP, Mode.CLAMP)]
    if case.has_product:
        roundings[:0] = [Rounding(TF32, *modes) for modes in _TF32_MODES]
        if _has_shrunk(case):  # each try takes a product
            roundings.sort(key=lambda each: not each.truncates)
    # TF32 and FP16 round alike, so the operands' storage tells them apart.
    for rounding in sorted(roundings, key=lambda each: each.format not in case.narrow_operands):
        yield Hypothesis(rounding.format, Ground.REPRODUCED, rounding)


def _has_shrunk(case: Case) -> bool:
    if case.error.size < _ENOUGH_TO_LEAN:
        return False
    return bool(np.vdot(case.error, case.exact) < -_SHRINKING * squares(case.exact))


def _by_permission(case: Case) -> Iterator[Hypothesis]:
    stretch = case.replay.stretch
    # A lone node with FP32 values on both sides has shown that it is not narrow. But a model's input is seen before
    # it is rounded, and OpenVINO adds an FP32 bias to a narrow product.
    all_seen = not case.opaque and all(name in stretch.store for name in stretch.sources)
    narrow = case.narrow_operands if all_seen and not (case.multiplies and case.assumed.fuses) else case.permitted
    tf32 = [TF32] if case.multiplies and Precision.TF32 in case.assumed.formats else []
    for fmt in narrow + tf32 if case.narrow_operands else tf32 + narrow:
        yield from _in_tf32(case, Ground.PERMITTED) if fmt is TF32 else _in_narrow(case, fmt, Ground.PERMITTED)


def _in_tf32(case: Case, ground: Ground) -> Iterator[Hypothesis]:
    yield Hypothesis(TF32, ground)
    yield from (Hypothesis(TF32, ground, algorithm=each) for each in algorithms.of(case, TF32))


def _by_presumption(case: Case) -> Iterator[Hypothesis]:
    several = case.replay.stretch.length > 1
    for fmt in map(FORMATS.__getitem__, case.assumed.presumed):
        if fmt is TF32 and case.multiplies:
            yield from _in_tf32(case, Ground.PRESUMED)
        # A result that is stored in one 16-bit format is no ground for the other.
        elif fmt is not TF32 and several and (fmt in case.stored or not case.stored):
            yield Hypothesis(fmt, Ground.PRESUMED)
    if several and Precision.FP16 in case.assumed.presumed and case.variant(Rounding(FP16)).range_left:
        yield from _in_narrow(case, FP16, Ground.PERMITTED)
