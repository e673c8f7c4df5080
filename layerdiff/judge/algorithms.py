"""Honest ways to compute that cost more than a format's rounding, and belong to no one operator.

Those of one operator are on its kernel in `numerics/ops`.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.operators import Trait
from layerdiff.judge.case import Case
from layerdiff.judge.hypothesis import TRUNCATED
from layerdiff.judge.variants import Rounding
from layerdiff.numerics.formats import (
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

FP16_ACCUMULATOR = "FP16 accumulator"
# A tensor core adds 16 products exactly (8 before Ampere), and rounds only their sum into its accumulator. It takes
# rows whose length is a multiple of this. Others, as in a first or a depthwise convolution, go term by term.
# TensorRT-RTX does both: the second in a vision transformer's patch embedding, which then errs by 5 units.
_TERMS_PER_STEP = 8
_TERM_BY_TERM_LEAN = 0.25  # such sums have few channels, and on a flat image each errs alike everywhere
_REDUCTION_STEPS = 16  # ONNX Runtime's FP16 pooling on ARM adds a window in FP16; longer sums are added in trees
_MOST_EQUAL_STEPS = 256  # as many as a thread adds in WebGPU's reductions; what more would lose is worth a finding


def of(case: Case, fmt: Format) -> Iterator[Algorithm]:
    """Those that this node may have been computed by, on this side, in this format."""
    if fmt is FP16 and case.computed.summed_sizes and case.assumed.fuses:  # no kernel has been seen to add in BF16
        yield fp16_accumulator(case)
    if fmt is FP16 and case.assumed.shader and case.computed.summed_sizes and case.computed.equal_terms:
        yield _equal_terms_in_fp16(case, case.computed.summed_sizes)
    for each in case.computed.algorithms:
        is_this_kernel = each.shader_in is None or (case.assumed.shader and each.shader_in is fmt)
        if is_this_kernel and (each.on_cpu or case.assumed.gpu):
            yield each
    if fmt is FP16 and case.assumed.fuses and case.replay.single and _has_subnormal_operands(case):
        yield Algorithm("subnormal operands unrounded", lambda _: case.bound(FP16) + _subnormal_response(case))
    if fmt is TF32 and case.opaque and case.has_product and case.assumed.gpu:
        yield Algorithm(TRUNCATED, lambda _: case.bound(FP32) + _truncation(case), leans=1.0)


def fp16_accumulator(case: Case) -> Algorithm:
    """Each step rounds a partial sum. Those grow as the root of their number, and their errors add in squares."""
    terms, node = case.computed.terms, case.replay.stretch.last
    steps, leans = float(min(terms, _REDUCTION_STEPS)), _TERM_BY_TERM_LEAN
    if node.has(Trait.PRODUCT):
        row = case.replay.values[node.inputs[1]].shape[1] if node.op == "Conv" else terms
        term_by_term = case.assumed.shader or row % _TERMS_PER_STEP
        steps, leans = (terms, leans) if term_by_term else (terms / _TERMS_PER_STEP, 0.0)
    growth = math.sqrt(1 + steps / 4)  # the mean square of the partial sums is half the last, and a spread is two
    return Algorithm(FP16_ACCUMULATOR, lambda _: growth * case.bound(FP16), leans=leans)


def _equal_terms_in_fp16(case: Case, summed_sizes: Callable[[], Array]) -> Algorithm:
    """They are all rounded the same way: on average by half a unit of half the sum, if they have one sign."""

    def allowance(u: float) -> Array:
        one_sided = np.nan_to_num(case.exact**2 / summed_sizes())
        lost = min(case.computed.terms, _MOST_EQUAL_STEPS) * u / 4 * one_sided
        return fp16_accumulator(case).allowance(u) + lost

    return Algorithm(f"{FP16_ACCUMULATOR}, equal terms", allowance, leans=1.0)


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
