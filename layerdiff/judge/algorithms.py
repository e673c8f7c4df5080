"""Honest ways to compute that cost more than a format's rounding, and belong to no one operator.

Those of one operator are on its kernel in `numerics/ops`.
"""

import math
from collections.abc import Iterator

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.operators import Trait
from layerdiff.judge.case import Case
from layerdiff.judge.hypothesis import TRUNCATED
from layerdiff.judge.replay import Rounding
from layerdiff.numerics.formats import (
    BF16,
    FP16,
    FP16_STEP,
    FP32,
    TF32,
    Array,
    Format,
    Mode,
    is_unquantized_float,
    widen,
)
from layerdiff.numerics.ops.base import Algorithm
from layerdiff.numerics.peers import among_peers
from layerdiff.numerics.stats import gap

# A tensor core adds 16 products exactly (8 before Ampere), and rounds only their sum into its accumulator. It takes
# rows whose length is a multiple of this. Others, as in a first or a depthwise convolution, go term by term.
_TERMS_PER_STEP = 8
_LONGEST_IN_BF16 = 128  # terms; no tensor core adds in BF16, and a longer sum would keep no digit
_REDUCTION_STEPS = 16  # each thread adds a few terms, and a tree adds the threads


def of(case: Case, fmt: Format) -> Iterator[Algorithm]:
    """Those that this node may have been computed by, on this side, in this format."""
    if fmt in (FP16, BF16) and case.computed.is_sum and case.assumed.fuses:
        yield from _accumulator(case, fmt)
    yield from (each for each in case.computed.algorithms if each.on_cpu or case.assumed.gpu)
    if fmt is FP16 and case.assumed.fuses and case.replay.single and _has_subnormal_operands(case):
        yield Algorithm("subnormal operands unrounded", lambda _: case.bound(FP16) + _subnormal_response(case))
    if fmt is TF32 and case.opaque and case.has_product and case.assumed.gpu:
        yield Algorithm(TRUNCATED, lambda _: case.bound(FP32) + _truncation(case), leans=True)


def _accumulator(case: Case, fmt: Format) -> Iterator[Algorithm]:
    """Each step rounds a partial sum. Those grow as the root of their number, and their errors add in squares."""
    terms, node = case.computed.terms, case.replay.stretch.last
    if not node.has(Trait.PRODUCT):
        steps = float(min(terms, _REDUCTION_STEPS))
    else:
        row = case.replay.values[node.inputs[1]].shape[1] if node.op == "Conv" else terms
        by_tensor_core = row % _TERMS_PER_STEP == 0
        if fmt is BF16 and (by_tensor_core or terms > _LONGEST_IN_BF16):
            return
        steps = terms / _TERMS_PER_STEP if by_tensor_core else terms
    growth = math.sqrt(1 + steps / 4)  # the mean square of the partial sums is half the last, and a spread is two
    yield Algorithm(f"{fmt.name.upper()} accumulator", lambda _: growth * case.bound(fmt))


def _subnormal(values: Array) -> Array:
    return np.abs(values) < FP16.smallest


def _has_subnormal_operands(case: Case) -> bool:
    return any(_subnormal(value).any() for value in filter(is_unquantized_float, case.replay.feeds.values()))


def _subnormal_response(case: Case) -> Array:
    """A fused reader gets the digits that a returned subnormal has lost, and may magnify them."""

    def nudged(operands: dict[str, Array]) -> dict[str, Array]:
        floats = {name: widen(x) for name, x in operands.items() if is_unquantized_float(x)}
        return operands | {name: x + np.copysign(FP16_STEP, x) * _subnormal(x) for name, x in floats.items()}

    moved = as_array(case.replay.with_operands(nudged)[case.name])
    return np.nan_to_num(np.abs(gap(moved, case.exact)), posinf=0) if moved.shape == case.exact.shape else np.zeros(())


def _truncation(case: Case) -> Array:
    """Truncation shrinks each product, so along a stretch it adds up. Any share of its products may truncate."""
    moved = np.nan_to_num(np.abs(case.error - case.residual(Rounding(TF32, Mode.ZERO, Mode.ZERO))), posinf=0)
    return moved + among_peers(moved, case.exact)[0]
