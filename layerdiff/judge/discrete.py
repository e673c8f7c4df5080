"""Integers, booleans and quantized values are judged by margins: is the answer one that a near-tie allows?"""

from typing import Any

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.operators import Trait
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.judgement import Assumptions, Event, Judgement, Status
from layerdiff.judge.replay import Replay, decides
from layerdiff.numerics.formats import BF16, FP16, FP32, Array, Format, coarsest, is_unquantized_float, whole, widen
from layerdiff.numerics.ops import decisions
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import Tally, gap

_TIE_SHARE = 0.05  # of a fused quantized operator's results, whose float values cannot be seen


def judge_discrete(
    replay: Replay, name: str, actual: Array, assumed: Assumptions, exact: Array | None = None
) -> Judgement:
    exact = replay.exact(name) if exact is None else exact
    node = replay.stretch.last
    tally = Tally(0, 0).add(actual, exact)
    judgement = Judgement(
        error_squares=tally.error_squares if tally.finite else np.inf, value_squares=tally.reference_squares
    )
    if node.has(Trait.QUANTIZED) and not node.op.endswith("Integer"):
        judgement.steps = max(tally.peaks) if exact.dtype.kind != "f" and "float" not in exact.dtype.name else None
    if not tally.outside:
        return judgement
    judgement.coarse = True
    narrow = [fmt for fmt in (FP16, BF16) if fmt.name in assumed.formats]
    for fmt in narrow:
        variant = as_array(replay.variant(fmt)[name])
        if replay.whole_numbers_lost and np.array_equal(variant, actual) and actual.shape == exact.shape:
            judgement.arithmetic, judgement.event, judgement.lost = fmt.name, Event.WHOLE_NUMBERS, actual != exact
            return judgement
    fmt = coarsest(assumed.formats if replay.single else (*assumed.formats, *assumed.presumed[:1]))
    if _within_margins(replay, name, actual, exact, fmt, assumed):
        judgement.detail = "near-tie"
    else:
        judgement.status = Status.FAULT
    return judgement


def _slack(replay: Replay, name: str, fmt: Format, assumed: Assumptions) -> Array:
    """How far the value that the node saw may lie from the replayed one."""
    value = replay.values[name]
    if not is_unquantized_float(value):
        return np.zeros(())
    relative = 2 * fmt.unit if fmt in (FP16, BF16) else assumed.resolution
    if "Quant" in replay.stretch.last.op:  # x * (1 / scale) is not x / scale
        relative += 2 * FP32_UNIT
    slack = np.zeros(value.shape) if whole(value) else relative * np.nan_to_num(np.abs(widen(value)), posinf=0)
    return slack if replay.single else slack + 4 * replay.noise(fmt).allowance(name)


def _within_margins(replay: Replay, name: str, actual: Array, exact: Array, fmt: Format, assumed: Assumptions) -> bool:
    node = replay.stretch.last
    if not decides(node):
        if replay.single or actual.shape != exact.shape or exact.dtype.kind in "USc":
            return False
        moved = replay.noise(fmt, 8).moved[name]
        return bool((np.abs(gap(actual, exact)) <= moved).all())
    call = replay.evaluator.call(node, replay.values)
    slack = [_slack(replay, each, fmt, assumed) if each else np.zeros(()) for each in node.inputs]
    if node.op == "NonMaxSuppression":
        return decisions.suppression_holds(call, [each + FP32.unit for each in slack], actual)
    if actual.shape != exact.shape:
        return False
    if node.has(Trait.RANKS):
        return decisions.ranking_holds(call, slack[0], actual, exact)
    if node.has(Trait.QUANTIZED) and node.op != "QuantizeLinear":
        off = np.abs(gap(actual, exact))
        return bool(off.max() <= 1 and np.count_nonzero(off) <= 2 + _TIE_SHARE * off.size)
    if node.op == "Equal":
        return bool(
            ((actual == exact) | (np.abs(gap(*call.inputs)) <= slack[0] + slack[1]) & (slack[0] + slack[1] > 0)).all()
        )
    try:
        low, high = (_corner(replay, name, slack, sign) for sign in (-1, 1))
    except CannotReplay:
        return False
    values = actual.astype(np.float64)
    undefined = np.isnan(call.inputs[0]) if is_unquantized_float(call.inputs[0]) else False
    return bool(
        ((values >= np.minimum(low, high)) & (values <= np.maximum(low, high)) | (actual == exact) | undefined).all()
    )


def _corner(replay: Replay, name: str, slack: list[Array], sign: int) -> Array:
    """The result with the first operand at one end of its slack, and a comparison's second at the other."""
    node = replay.stretch.last
    values: dict[str, Any] = dict(replay.values)
    for position, operand in enumerate(node.inputs[: 1 if node.op == "QuantizeLinear" else 2]):
        if is_unquantized_float(values[operand]):
            values[operand] = widen(values[operand]) + (-sign if position else sign) * slack[position]
    return replay.evaluator.compute(node, values)[0].values[node.outputs.index(name)].astype(np.float64)
