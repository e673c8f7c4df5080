"""The judgement of one stretch: its replay, held against what was observed, with second opinions before any blame."""

from dataclasses import replace

import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store, as_array
from layerdiff.graph.model import subgraphs
from layerdiff.graph.operators import Trait
from layerdiff.judge import further_up
from layerdiff.judge.arithmetic import judge_float
from layerdiff.judge.calibrated import judge_calibrated
from layerdiff.judge.case import Case
from layerdiff.judge.discrete import judge_discrete
from layerdiff.judge.evaluate import CannotReplay, Evaluator
from layerdiff.judge.integers import SATURATED, bias_step, unsigned_weights
from layerdiff.judge.judgement import Assumptions, Judgement, Reason, Status, Why
from layerdiff.judge.noise import TIES, noise_of
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import LONG_STRETCH, Stretch
from layerdiff.numerics.formats import FP32, Array, coarsest, is_unquantized_float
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
    with np.errstate(all="ignore"):
        try:
            replay = Replay(evaluator, stretch, inputs, sample)
            judgements = {
                name: _judge(replay, name, stretch.store.get(name, sample), assumed) for name in stretch.targets
            }
            if judgements[first := stretch.targets[0]].status is Status.FAULT:
                judgements[first] = _as_integer_kernel(replay, inputs, sample, assumed) or judgements[first]
            for name in [name for name, each in judgements.items() if each.status is not Status.SOUND]:
                its_own = replace(stretch, targets=[name])
                judgements[name] = _from_further_up(evaluator, its_own, inputs, sample, assumed, judgements[name])
            if len(stretch.working) >= LONG_STRETCH and not replay.single:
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
    elif unsigned_weights(node, replay.values) and (
        signed := replay.evaluator.opinion("runtime", node, replay.values, as_given=True)
    ):
        judgement, detail = _against(replay, name, actual, assumed, signed[0]), SATURATED
    else:
        return None
    judgement.arithmetic, judgement.detail, judgement.coarse = Precision.INT8, detail, True
    if actual.shape == replay.exact(name).shape:
        judgement.error_squares = squares(gap(actual, replay.exact(name)))
    return judgement if judgement.status != Status.FAULT else None


def _from_further_up(
    evaluator: Evaluator, stretch: Stretch, inputs: Store, sample: int, assumed: Assumptions, unsound: Judgement
) -> Judgement:
    """What was returned as an operand need not be what was read. Each way to set it aside has to win its test."""
    [name] = stretch.targets
    for label, longer in further_up.stretches(evaluator.model, stretch, inputs, sample, assumed, unsound):
        try:
            again = Replay(evaluator, longer, inputs, sample)
        except CannotReplay:
            break
        strictly = replace(assumed, presumed=())
        judgement = _against(again, name, stretch.store.get(name, sample), strictly, again.exact(name))
        if judgement.status is Status.SOUND and not judgement.breaks_values:
            renamed = [replace(each, hypothesis=f"{each.hypothesis}, {label}") for each in judgement.attempts[-1:]]
            error_squares = unsound.error_squares if unsound.status is Status.FAULT else judgement.error_squares
            return replace(judgement, error_squares=error_squares, proven=False, attempts=(*unsound.attempts, *renamed))
    return unsound


def _against(replay: Replay, name: str, actual: Array, assumed: Assumptions, exact: Array) -> Judgement:
    node = replay.stretch.last
    if actual.shape != exact.shape and node.op != "NonMaxSuppression":
        reason = Reason(Why.WRONG_SHAPE, shapes=(actual.shape, exact.shape))
        return Judgement(Status.FAULT, reason, coarse=True, error_squares=np.inf)
    if exact.dtype.kind == "c":
        close = np.abs(actual - exact).max(initial=0) <= 1e-5 * np.abs(exact).max(initial=0)
        return Judgement() if close else Judgement(Status.UNJUDGED, Reason(Why.COMPLEX))
    if actual.dtype.kind in "US" and exact.dtype.kind not in "US":
        return Judgement(Status.FAULT, Reason(Why.TEXT), error_squares=np.inf)
    if not is_unquantized_float(exact) or node.has(Trait.STEPS):
        return judge_discrete(replay, name, actual, assumed, exact)
    if node.op == "TopK" and not node.attributes.get("sorted", 1):
        actual, exact = (np.sort(x, node.attributes.get("axis", -1)) for x in (actual, exact))
    case = Case(replay, name, actual if is_unquantized_float(actual) else actual.astype(np.float32), assumed, exact)
    judgement = judge_float(case)
    if judgement.status == Status.FAULT and Precision.INT8 in assumed.formats:
        return judge_calibrated(case, judgement)
    if node.op == "DequantizeLinear":
        _count_steps(replay, case, judgement)
    return judgement


def _count_steps(replay: Replay, case: Case, judgement: Judgement) -> None:
    node = replay.stretch.last
    codes, scale = replay.values[node.inputs[0]], np.abs(replay.values[node.inputs[1]].astype(np.float64))
    judgement.arithmetic = None
    judgement.stored = ()
    if "float" in codes.dtype.name or not codes.size:
        return
    if scale.size > 1 and scale.ndim == 1 and codes.ndim > 1:
        scale = scale.reshape([-1] + [1] * (codes.ndim - 1 - node.attributes.get("axis", 1) % codes.ndim))
    judgement.steps = float(np.max(np.abs(case.error) / (scale.max() if node.attributes.get("block_size") else scale)))
    if judgement.status == Status.SOUND and judgement.steps > 0.5:
        judgement.coarse, judgement.detail = True, "near-tie"


def _judge(replay: Replay, name: str, actual: Array, assumed: Assumptions) -> Judgement:
    judgement = _against(replay, name, actual, assumed, replay.exact(name))
    node = replay.stretch.last
    if judgement.status != Status.FAULT:
        # ONNX Runtime agreeing with itself proves nothing.
        checkable = (
            replay.source == "runtime" and assumed.is_evaluator and node.standard and not any(subgraphs(node.proto))
        )
        if checkable and replay.single and _agrees("reference", replay, name, actual, assumed) is False:
            return _disputed(judgement)
        return judgement
    on_a_ranking = replay.decided and _hangs_on_a_ranking(replay, assumed)
    if on_a_ranking or (replay.folded and _hangs_on_constant_ties(replay, name, judgement)):
        return Judgement(Status.UNJUDGED, Reason(Why.UNSEEN_TIE))
    if _only_where_inputs_are_broken(replay, name, actual, assumed):
        return Judgement(Status.UNJUDGED, Reason(Why.BROKEN_INPUTS))
    if replay.source == "kernel":
        if (by_reference := _agrees("reference", replay, name, actual, assumed)) is False:
            return judgement  # two evaluators against it
        if not (by_runtime := _agrees("runtime", replay, name, actual, assumed)) and not by_reference:
            return judgement
        if by_runtime and (by_reference or not assumed.is_evaluator):
            return Judgement(arithmetic=None, value_squares=1.0)  # two evaluators for it
        return judgement if by_runtime is False else _disputed(judgement)
    if _agrees("runtime" if replay.source == "reference" else "reference", replay, name, actual, assumed):
        return _disputed(judgement) if assumed.is_evaluator else Judgement(value_squares=1.0)
    return judgement


def _disputed(judgement: Judgement) -> Judgement:
    judgement.status, judgement.reason = Status.DISPUTED, Reason(Why.EVALUATORS_DISAGREE)
    return judgement


def _agrees(source: str, replay: Replay, name: str, actual: Array, assumed: Assumptions) -> bool | None:
    """Whether another evaluator's result for the last node bears the observed one out; None if it has none."""
    node = replay.stretch.last
    results = replay.evaluator.opinion(source, node, replay.values)
    if results is None:
        return None
    other, exact = as_array(results[node.outputs.index(name)]), replay.exact(name)
    comparable = is_unquantized_float(other) and other.shape == exact.shape and replay.source != "runtime"
    if comparable and not judge_float(Case(replay, name, other, Assumptions(gpu=False))).coarse:
        return False  # it is the replay again, within FP32 rounding
    return _against(replay, name, actual, assumed, other).status == Status.SOUND


def _hangs_on_a_ranking(replay: Replay, assumed: Assumptions) -> bool:
    """After a flipped ranking or branch, rows move as wholes, and no allowance can describe that."""
    stretch = replay.stretch
    after = replay.model.reach(
        name for node in stretch.nodes[:-1] if node.index in replay.decided for name in node.writes
    )
    if not any(node.has(Trait.SELECTS) and not after.isdisjoint(node.writes) for node in stretch.nodes):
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
    return _against(replay, name, actual, assumed, np.where(touched, np.nan, exact)).status == Status.SOUND
