"""What a narrow format loses beyond rounding: values past its range or below it, and large whole numbers."""

from typing import Any

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.model import Node
from layerdiff.judge.case import HUGE, Case
from layerdiff.judge.hypothesis import Hypothesis
from layerdiff.judge.judgement import Event
from layerdiff.judge.replay import Replay
from layerdiff.numerics.fit import beyond
from layerdiff.numerics.formats import FP16, Array, Format, is_unquantized_float, past_whole_numbers, round_to, widen
from layerdiff.numerics.ops.base import MASK

_NEAR_THE_END = 1 - 8 * FP16.unit  # of the largest value; the roundings on the way can carry such a one over
_EXPLAINED = 4  # times less error in an element, for a loss to be what explains it


def out_of_range(case: Case, fmt: Format) -> Array:
    """The elements that overflowed or were flushed to zero, as their exact values make them."""
    flushed = (case.actual == 0) & (np.abs(case.exact) < fmt.smallest)
    return flushed | _overflowing(case) if fmt is FP16 else flushed


def _overflowing(case: Case) -> Array:
    """The elements whose value, or some sum behind it, is past FP16's range, and that show it."""
    actual, computed = widen(case.actual), case.computed
    broken, limit = ~np.isfinite(actual), FP16.largest * _NEAR_THE_END
    found = (np.abs(case.exact) > limit) & (broken | (actual * np.sign(case.exact) >= HUGE))
    may_be_shader = case.assumed.shader or case.assumed.may_be_shader
    peak = computed.shader_peak if may_be_shader and computed.shader_peak else computed.peak
    if peak:
        if (fallback := computed.result_on_overflow) is not None:
            broken = broken | (np.abs(actual - fallback) <= 2 * FP16.unit * np.abs(fallback))
        found = found | (broken & (peak() > limit))
    return found


def loss_under(case: Case, hypothesis: Hypothesis, left: Array) -> tuple[Event, Array] | None:
    """The loss that an accepted hypothesis implies, with its elements. `left` is the error that it leaves."""
    fmt = hypothesis.format
    if left is not case.error:
        variant = case.variant(hypothesis.operands) if hypothesis.operands else None
        if variant and variant.whole_numbers_lost and not left.any():
            return Event.WHOLE_NUMBERS, case.error != 0
        explained = _EXPLAINED * np.abs(left) < np.nan_to_num(np.abs(case.error), nan=np.inf)
        lost = beyond(case.error, case.bound(fmt)) & explained
        if lost.any():
            if (variant and variant.range_left) or (fmt is FP16 and (lost & _overflowing(case)).any()):
                return Event.OVERFLOW, lost
            if fmt is FP16 and not case.opaque and _comes_of_tiny_values(case, lost):
                return Event.UNDERFLOW, lost
    return _loss_within_allowance(case, fmt)


def _comes_of_tiny_values(case: Case, lost: Array) -> bool:
    """Whether these elements are tiny, or tiny operands move them. Rounding a position moves a result far too."""
    if (np.abs(case.exact[lost]) < FP16.smallest).any():
        return True

    def underflowed(operands: dict[str, Any]) -> dict[str, Any]:
        floats = {name: widen(x) for name, x in operands.items() if is_unquantized_float(x)}
        return operands | {
            name: np.where(np.abs(x) < FP16.smallest, round_to(x, FP16), x) for name, x in floats.items()
        }

    moved = widen(as_array(case.replay.with_operands(underflowed)[case.name]))
    if moved.shape != case.exact.shape:
        return True
    return not (np.abs(moved - case.exact)[lost] < np.abs(case.error[lost]) / _EXPLAINED).all()


def _loss_within_allowance(case: Case, fmt: Format) -> tuple[Event, Array] | None:
    """A value's last digits below the range, or a count. A sum that errs its way out of that range has lost none."""
    if past_whole_numbers(case.exact, fmt):
        return Event.WHOLE_NUMBERS, case.error != 0
    size = np.abs(case.exact)
    if fmt is FP16 and (tiny := (size < fmt.smallest) & (size > 0)).any():
        tiny = np.asarray(tiny & (np.abs(widen(case.actual)) <= fmt.smallest))
        lost = np.zeros(tiny.shape, bool)
        lost[tiny] = beyond(case.error[tiny], 2 * fmt.unit * np.broadcast_to(case.spread, tiny.shape)[tiny])
        if lost.any():
            return Event.UNDERFLOW, lost
    return None


def first_past_range(replay: Replay, fmt: Format) -> InnerNode | None:
    """The first node to compute a value that is too large for the format, and is no mask, if that is inside a body."""
    past: list[Node] = []

    def step(node: Node, operands: dict[str, Any]) -> list[Any]:
        computed = replay.evaluator.compute(node, operands)[0]
        if computed.spread and not past:
            sizes = np.abs(widen(computed.values[0]))
            past.extend([node] if ((sizes > fmt.largest) & (sizes < MASK)).any() else [])
        return computed.values

    if any(isinstance(node, InnerNode) for node in replay.met):
        with np.errstate(all="ignore"):
            replay.walk(step)
    return past[0] if past and isinstance(past[0], InnerNode) else None
