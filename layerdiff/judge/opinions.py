"""Second opinions on a replay. The consent of the runtime under test is never one."""

from dataclasses import replace

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.model import Node
from layerdiff.judge.against import judge_against
from layerdiff.judge.arithmetic import judge_float
from layerdiff.judge.case import Case
from layerdiff.judge.evaluate import Source
from layerdiff.judge.judgement import Assumptions, Judgement, Reason, Status, Why
from layerdiff.judge.replay import Replay
from layerdiff.numerics.formats import Array, is_unquantized_float, out_of_integer_range
from layerdiff.numerics.stats import distance

# Relative L2. Evaluators that take different algorithms differ by up to this in FP32, which is a fifth of one FP16
# rounding. Below it, it does not matter which of them is right.
_NEGLIGIBLE = 1e-4


def on_a_pass(replay: Replay, name: str, actual: Array, assumed: Assumptions, judgement: Judgement) -> Judgement:
    """Where the replay was itself made by the side's runtime, it has proved nothing."""
    if not assumed.is_evaluator or not replay.by_runtime:
        return judgement
    last = replay.stretch.last
    unverified = dict(replay.by_runtime)
    if last.index in unverified and (other := _opinion(Source.REFERENCE, replay, name)) is not None:
        by_reference = judge_against(replay, name, actual, assumed, other)
        if by_reference.status is not Status.FAULT or _is_negligible(by_reference, other):
            del unverified[last.index]
        elif replay.single:
            return _disputed(judgement)
    return replace(judgement, unverified=tuple(unverified.values()))


def on_a_fault(replay: Replay, name: str, actual: Array, assumed: Assumptions, fault: Judgement) -> Judgement:
    """The replay may be the one that is wrong, so the other evaluators are asked before a node is suspected."""
    if replay.source is Source.STAND_IN or casts_out_of_range(replay, name, actual):
        return fault
    by_reference, by_runtime = (_bears_out(each, replay, name, actual, assumed) for each in Source.others())
    if not by_runtime and not by_reference:
        return fault
    if not by_runtime and replay.source is Source.RUNTIME:
        return _disputed(fault) if assumed.is_evaluator else _sound()
    if not by_runtime:
        return _disputed(fault) if by_runtime is None else fault
    return _where_the_runtime_agrees(replay, name, fault, by_reference, is_independent=not assumed.is_evaluator)


def _where_the_runtime_agrees(
    replay: Replay, name: str, fault: Judgement, by_reference: bool | None, *, is_independent: bool
) -> Judgement:
    """Unless the side `is_independent` of ONNX Runtime, that only shows the same kernel to be off in the same way."""
    if _is_negligible(fault, replay.exact(name)) and not (is_independent and by_reference is False):
        return _sound()
    if replay.source is Source.REFERENCE:
        return _sound() if is_independent else _disputed(fault)
    if by_reference is not None:
        return _sound() if by_reference else fault
    # ONNX says what a standard operator means. Its own ones mean what ONNX Runtime makes of them.
    if all(node.standard for node in replay.met):
        return _disputed(fault) if is_independent else fault
    return _sound() if is_independent else _disputed(fault)


def casts_out_of_range(replay: Replay, name: str, actual: Array) -> bool:
    """Whether it differs only where a float does not fit the integer type. ONNX leaves those results undefined."""
    node, exact = replay.stretch.last, replay.exact(name)
    if not is_cast(node) or actual.shape != exact.shape:
        return False
    undefined = out_of_integer_range(replay.values[node.inputs[0]], exact.dtype)
    return bool(undefined.any()) and np.array_equal(actual[~undefined].astype(exact.dtype), exact[~undefined])


def is_cast(node: Node) -> bool:
    return node.standard and node.op in ("Cast", "CastLike")


def _sound() -> Judgement:
    return Judgement(value_squares=1.0)


def _disputed(judgement: Judgement) -> Judgement:
    return replace(judgement, status=Status.DISPUTED, reason=Reason(Why.EVALUATORS_DISAGREE))


def _is_negligible(judgement: Judgement, exact: Array) -> bool:
    error = judgement.own_error
    return is_unquantized_float(exact) and error is not None and error <= _NEGLIGIBLE


def _opinion(source: Source, replay: Replay, name: str) -> Array | None:
    node = replay.stretch.last
    results = replay.evaluator.opinion(source, node, replay.values)
    return None if results is None else as_array(results[node.outputs.index(name)])


def _bears_out(source: Source, replay: Replay, name: str, actual: Array, assumed: Assumptions) -> bool | None:
    """Whether another evaluator's result for the last node bears the observed one out; None if it has none."""
    if source is replay.source and replay.stretch.last in replay.met:
        return False
    other, exact = _opinion(source, replay, name), replay.exact(name)
    if other is None:
        return None
    # Some hypotheses are tested on the replay with rounded operands, whatever result is given as the exact one.
    if distance(actual, other) > distance(actual, exact):
        return False
    comparable = is_unquantized_float(other) and other.shape == exact.shape and replay.source is not Source.RUNTIME
    if comparable and not judge_float(Case(replay, name, other, Assumptions(gpu=False))).coarse:
        return False  # it is the replay again, within FP32 rounding
    return judge_against(replay, name, actual, assumed, other).status is Status.SOUND
