"""The judgement of one stretch: its replay, held against what was observed, with second opinions before any blame."""

from dataclasses import replace

import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store, as_array
from layerdiff.graph.operators import Trait
from layerdiff.judge import further_up, opinions
from layerdiff.judge.against import judge_against
from layerdiff.judge.detections import judge_detections
from layerdiff.judge.evaluate import CannotReplay, Evaluator
from layerdiff.judge.integers import SATURATED, bias_step, saturation_reproduces
from layerdiff.judge.judgement import Assumptions, Judgement, Reason, Status, Why
from layerdiff.judge.noise import TIES, noise_of
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import LONG_STRETCH, Stretch
from layerdiff.numerics.formats import FP16, FP32, Array, coarsest, is_unquantized_float
from layerdiff.numerics.stats import gap, squares

_BORDERLINE = 2  # times its limit; a long stretch's allowance comes from two draws of noise, and may be that far out


def judge_stretch(evaluator: Evaluator, stretch: Stretch, inputs: Store, assumed: Assumptions) -> dict[str, Judgement]:
    """Each target over all samples."""
    merged: dict[str, Judgement] = {}
    for sample in range(len(inputs)):
        for name, judgement in judge_sample(evaluator, stretch, inputs, assumed, sample).items():
            judgement.lost = None  # as large as the tensor, and rarely needed
            merged[name] = merged[name].merge(judgement) if name in merged else judgement
    return merged


def judge_sample(
    evaluator: Evaluator, stretch: Stretch, inputs: Store, assumed: Assumptions, sample: int
) -> dict[str, Judgement]:
    assumed = assumed.at(stretch)
    with np.errstate(all="ignore"):
        try:
            replay = Replay(evaluator, stretch, inputs, sample)
            if detections := judge_detections(replay, sample, assumed):
                return {name: replace(each, sample=sample) for name, each in detections.items()}
            judgements = {
                name: _judge(replay, name, stretch.store.get(name, sample), assumed) for name in stretch.targets
            }
            if judgements[first := stretch.targets[0]].status is Status.FAULT:
                judgements[first] = _as_integer_kernel(replay, inputs, sample, assumed) or judgements[first]
            for name in [name for name, each in judgements.items() if each.status is not Status.SOUND]:
                judgements[name] = _from_further_up(replay, name, inputs, sample, assumed, judgements[name])
            if stretch.length >= LONG_STRETCH and not replay.single:
                judgements = {name: _unless_borderline(each) for name, each in judgements.items()}
        except CannotReplay as error:
            judgements = {name: Judgement(Status.UNJUDGED, error.reason) for name in stretch.targets}
    for judgement in judgements.values():
        judgement.sample = sample
    return judgements


def _unless_borderline(judgement: Judgement) -> Judgement:
    if judgement.status is Status.FAULT and 0 < judgement.excess <= _BORDERLINE:
        return replace(judgement, status=Status.UNJUDGED, reason=Reason(Why.BORDERLINE))
    return judgement


def _as_integer_kernel(replay: Replay, inputs: Store, sample: int, assumed: Assumptions) -> Judgement | None:
    stretch, name = replay.stretch, replay.stretch.targets[0]
    actual, node = stretch.store.get(name, sample), stretch.last
    if any(bias_step(replay.model, each) is not None for each in stretch.nodes):
        judgement = _judge(Replay(replay.evaluator, stretch, inputs, sample, integer_bias=True), name, actual, assumed)
        detail = "INT32 bias"
    elif saturation_reproduces(node, replay.values, actual):
        judgement, detail = Judgement(), SATURATED
    else:
        return None
    judgement.arithmetic, judgement.detail, judgement.coarse = Precision.INT8, detail, True
    if actual.shape == replay.exact(name).shape:
        judgement.error_squares = squares(gap(actual, replay.exact(name)))
    return judgement if judgement.status != Status.FAULT else None


def _from_further_up(
    replay: Replay, name: str, inputs: Store, sample: int, assumed: Assumptions, unsound: Judgement
) -> Judgement:
    """What was returned as an operand need not be what was read. Each way to set it aside has to win its test."""
    evaluator, stretch = replay.evaluator, replace(replay.stretch, targets=[name])
    actual = stretch.store.get(name, sample)
    for label, longer in further_up.stretches(evaluator.model, stretch, inputs, sample, assumed, unsound):
        try:
            again = Replay(evaluator, longer, inputs, sample)
        except CannotReplay:
            break
        exact = _with_inherited_overflow(again.exact(name), replay.exact(name), actual)
        judgement = judge_against(again, name, actual, replace(assumed, presumed=()), exact)
        if judgement.status is Status.SOUND and not judgement.breaks_values:
            renamed = [replace(each, hypothesis=f"{each.hypothesis}, {label}") for each in judgement.attempts[-1:]]
            error_squares = unsound.error_squares if unsound.status is Status.FAULT else judgement.error_squares
            return replace(judgement, error_squares=error_squares, proven=False, attempts=(*unsound.attempts, *renamed))
    return unsound


def _with_inherited_overflow(exact: Array, from_returned: Array, actual: Array) -> Array:
    """An element that is too large is no new overflow if the operands, as they were returned, break it too."""
    if not exact.shape == from_returned.shape == actual.shape or not all(map(is_unquantized_float, (exact, actual))):
        return exact
    inherited = (np.abs(exact) > FP16.largest) & ~np.isfinite(from_returned) & ~np.isfinite(actual)
    return np.where(inherited, from_returned, exact)


def _judge(replay: Replay, name: str, actual: Array, assumed: Assumptions) -> Judgement:
    judgement = judge_against(replay, name, actual, assumed, replay.exact(name))
    if judgement.status != Status.FAULT:
        return opinions.on_a_pass(replay, name, actual, assumed, judgement)
    on_a_ranking = replay.decided and _hangs_on_a_ranking(replay, assumed)
    if on_a_ranking or (replay.folded and _hangs_on_constant_ties(replay, name, judgement)):
        return Judgement(Status.UNJUDGED, Reason(Why.UNSEEN_TIE))
    if _only_where_inputs_are_broken(replay, name, actual, assumed):
        return Judgement(Status.UNJUDGED, Reason(Why.BROKEN_INPUTS))
    return opinions.on_a_fault(replay, name, actual, assumed, judgement)


def _hangs_on_a_ranking(replay: Replay, assumed: Assumptions) -> bool:
    """After a flipped ranking or branch, rows move as wholes, and no allowance can describe that."""
    stretch = replay.stretch
    after = replay.model.reach(
        name for node in stretch.nodes[:-1] if node.index in replay.decided for name in node.writes
    )
    selects = any(node.has(Trait.SELECTS) and not after.isdisjoint(node.writes) for node in stretch.nodes)
    if not selects and min(replay.decided) >= 0:  # any decision inside a body may end a loop, or pick a branch
        return False
    return noise_of(replay, coarsest((*assumed.formats_of(stretch), *assumed.presumed[:1])), TIES).flipped


def _hangs_on_constant_ties(replay: Replay, name: str, judgement: Judgement) -> bool:
    """Whether the error is no more than it would be had the build broken the ties among its constants otherwise."""
    moved = noise_of(replay, FP32, TIES, in_constants=True).moved[name]
    return judgement.error_squares <= _BORDERLINE**2 * squares(moved)


def _only_where_inputs_are_broken(replay: Replay, name: str, actual: Array, assumed: Assumptions) -> bool:
    """A runtime may store an infinity, yet hand the next node the finite value that it came from."""
    broken = {
        key: value
        for key, value in replay.feeds.items()
        if is_unquantized_float(value) and not np.isfinite(value).all()
    }
    if not broken or actual.shape != replay.exact(name).shape:
        return False
    poisoned = {key: np.where(np.isfinite(x), x, np.nan) for key, x in broken.items()}
    tainted = as_array(
        replay.with_operands(lambda operands: {key: poisoned.get(key, x) for key, x in operands.items()})[name]
    )
    if not is_unquantized_float(tainted):
        last = replay.stretch.last
        deciding = last.has(Trait.RANKS, Trait.STEPS) or last.op in ("Cast", "NonMaxSuppression")
        return deciding or not replay.single
    if tainted.shape != actual.shape:
        return True
    touched, exact = np.isnan(tainted), replay.exact(name)
    masking = all((x[~np.isfinite(x)] < 0).all() for x in broken.values()) and np.isfinite(actual).all()
    if masking and replay.stretch.last.op == "Softmax":  # minus infinity is how masks are written
        return False
    return judge_against(replay, name, actual, assumed, np.where(touched, np.nan, exact)).status == Status.SOUND
