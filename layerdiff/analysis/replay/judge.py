"""The judgement of one unit: its replay, held against what was observed, with second opinions before any blame."""

from dataclasses import replace

import numpy as np

from layerdiff.analysis.replay.arithmetic import Explanation
from layerdiff.analysis.replay.calibrated import judge_calibrated
from layerdiff.analysis.replay.discrete import judge_discrete
from layerdiff.analysis.replay.evaluate import CannotReplay, Evaluator
from layerdiff.analysis.replay.integers import SATURATED, bias_step, unsigned_weights
from layerdiff.analysis.replay.judgement import Assumptions, Judgement
from layerdiff.analysis.replay.unit import Replay, Unit
from layerdiff.core.text import dims
from layerdiff.data.store import Store, as_array
from layerdiff.graph.model import subgraphs
from layerdiff.graph.operators import Trait
from layerdiff.numerics.formats import Array, coarsest, is_unquantized_float
from layerdiff.numerics.stats import gap, squares

_RECOMPUTED_DEPTH = 3


def judge_unit(evaluator: Evaluator, unit: Unit, inputs: Store, assumed: Assumptions) -> dict[str, Judgement]:
    """Each target over all samples."""
    merged: dict[str, Judgement] = {}
    for sample in range(len(inputs)):
        for name, judgement in judge_sample(evaluator, unit, inputs, assumed, sample).items():
            judgement.lost = None  # as large as the tensor, and rarely needed
            merged[name] = merged[name].merge(judgement) if name in merged else judgement
    return merged


def judge_sample(
    evaluator: Evaluator, unit: Unit, inputs: Store, assumed: Assumptions, sample: int
) -> dict[str, Judgement]:
    with np.errstate(all="ignore"):
        try:
            replay = Replay(evaluator, unit, inputs, sample)
            judgements = {name: _judge(replay, name, unit.store.get(name, sample), assumed) for name in unit.targets}
            if judgements[name := unit.targets[0]].status == "fault":
                judgements[name] = (
                    _as_integer_kernel(replay, inputs, sample, assumed)
                    or _as_recomputed(replay, inputs, sample, assumed, judgements[name])
                    or judgements[name]
                )
        except CannotReplay as error:
            judgements = {name: Judgement("unjudged", str(error)) for name in unit.targets}
    for judgement in judgements.values():
        judgement.sample = sample
    return judgements


def _as_integer_kernel(replay: Replay, inputs: Store, sample: int, assumed: Assumptions) -> Judgement | None:
    unit, name = replay.unit, replay.unit.targets[0]
    actual, node = unit.store.get(name, sample), unit.last
    if any(bias_step(replay.model, each) is not None for each in unit.nodes):
        judgement = _judge(Replay(replay.evaluator, unit, inputs, sample, integer_bias=True), name, actual, assumed)
        detail = "INT32 bias"
    elif unsigned_weights(node, replay.values) and (
        signed := replay.evaluator.opinion("runtime", node, replay.values, as_given=True)
    ):
        judgement, detail = _against(replay, name, actual, assumed, signed[0]), SATURATED
    else:
        return None
    judgement.arithmetic, judgement.detail, judgement.coarse = "int8", detail, True
    if actual.shape == replay.exact(name).shape:
        judgement.error_squares = squares(gap(actual, replay.exact(name)))
    return judgement if judgement.status != "fault" else None


def _as_recomputed(
    replay: Replay, inputs: Store, sample: int, assumed: Assumptions, fault: Judgement
) -> Judgement | None:
    """A GPU compiler may compute a cheap operand twice, to return it and to use it, and round the two differently.

    That shows only where a sum behind it cancelled. The node is then judged from the terms of that sum.
    """
    model, unit, name = replay.model, replay.unit, replay.unit.targets[0]
    twice, front = set[str](), unit.sources
    for _ in range(_RECOMPUTED_DEPTH if assumed.gpu and not fault.reason else 0):
        cheap = [
            model.producer[each] for each in front if each in model.producer and model.producer[each].has(Trait.CHEAP)
        ]
        twice.update(each for node in cheap for each in node.writes)
        front = [each for node in cheap if not node.has(Trait.SUM) for each in node.reads]
    if not any(model.producer[each].has(Trait.SUM) for each in twice):
        return None
    longer = Unit.of(model, [name], unit.store, {*inputs.names, *unit.store.names} - twice)
    if any(not node.has(Trait.CHEAP) for node in longer.working if node not in unit.nodes):
        return None
    try:
        again = Replay(replay.evaluator, longer, inputs, sample)
    except CannotReplay:
        return None
    judgement = _against(again, name, unit.store.get(name, sample), replace(assumed, presumed=()), again.exact(name))
    judgement.error_squares, judgement.proven = fault.error_squares, False
    return judgement if judgement.status == "sound" and not judgement.event else None


def _against(replay: Replay, name: str, actual: Array, assumed: Assumptions, exact: Array) -> Judgement:
    node = replay.unit.last
    if actual.shape != exact.shape and node.op != "NonMaxSuppression":
        reason = f"has the shape {dims(actual.shape)} where its inputs give {dims(exact.shape)}"
        return Judgement("fault", reason, coarse=True, error_squares=np.inf)
    if exact.dtype.kind == "c":
        close = np.abs(actual - exact).max(initial=0) <= 1e-5 * np.abs(exact).max(initial=0)
        return Judgement() if close else Judgement("unjudged", "its values are complex")
    if actual.dtype.kind in "US" and exact.dtype.kind not in "US":
        return Judgement("fault", "holds text where numbers belong", error_squares=np.inf)
    if not is_unquantized_float(exact) or node.has(Trait.STEPS):
        return judge_discrete(replay, name, actual, assumed, exact)
    if node.op == "TopK" and not node.attributes.get("sorted", 1):
        actual, exact = (np.sort(x, node.attributes.get("axis", -1)) for x in (actual, exact))
    explanation = Explanation(
        replay, name, actual if is_unquantized_float(actual) else actual.astype(np.float32), assumed, exact
    )
    judgement = explanation.judge()
    if judgement.status == "fault" and "int8" in assumed.formats:
        return judge_calibrated(explanation, judgement)
    if node.op == "DequantizeLinear":
        _count_steps(replay, explanation, judgement)
    return judgement


def _count_steps(replay: Replay, explanation: Explanation, judgement: Judgement) -> None:
    node = replay.unit.last
    codes, scale = replay.values[node.inputs[0]], np.abs(replay.values[node.inputs[1]].astype(np.float64))
    judgement.arithmetic = None
    judgement.stored = ()
    if "float" in codes.dtype.name or not codes.size:
        return
    if scale.size > 1 and scale.ndim == 1 and codes.ndim > 1:
        scale = scale.reshape([-1] + [1] * (codes.ndim - 1 - node.attributes.get("axis", 1) % codes.ndim))
    judgement.steps = float(
        np.max(np.abs(explanation.error) / (scale.max() if node.attributes.get("block_size") else scale))
    )
    if judgement.status == "sound" and judgement.steps > 0.5:
        judgement.coarse, judgement.detail = True, "near-tie"


def _judge(replay: Replay, name: str, actual: Array, assumed: Assumptions) -> Judgement:
    judgement = _against(replay, name, actual, assumed, replay.exact(name))
    node = replay.unit.last
    if judgement.status != "fault":
        # ONNX Runtime agreeing with itself proves nothing.
        checkable = (
            replay.source == "runtime" and assumed.is_runtime and node.standard and not any(subgraphs(node.proto))
        )
        if checkable and replay.single and _agrees("reference", replay, name, actual, assumed) is False:
            return _disputed(judgement)
        return judgement
    if replay.decided and _hangs_on_a_ranking(replay, assumed):
        return Judgement("unjudged", "it follows a near-tie that was not observed")
    if _only_where_inputs_are_broken(replay, name, actual, assumed):
        return Judgement("unjudged", "its inputs hold NaN or infinities, which runtimes treat differently")
    if replay.source == "kernel":
        if (by_reference := _agrees("reference", replay, name, actual, assumed)) is False:
            return judgement  # two evaluators against it
        if not (by_runtime := _agrees("runtime", replay, name, actual, assumed)) and not by_reference:
            return judgement
        if by_runtime and (by_reference or not assumed.is_runtime):
            return Judgement(arithmetic=None, value_squares=1.0)  # two evaluators for it
        return judgement if by_runtime is False else _disputed(judgement)
    if _agrees("runtime" if replay.source == "reference" else "reference", replay, name, actual, assumed):
        return _disputed(judgement) if assumed.is_runtime else Judgement(value_squares=1.0)
    return judgement


def _disputed(judgement: Judgement) -> Judgement:
    judgement.status, judgement.reason = "disputed", "ONNX Runtime and an independent evaluator disagree on its result"
    return judgement


def _agrees(source: str, replay: Replay, name: str, actual: Array, assumed: Assumptions) -> bool | None:
    """Whether another evaluator's result for the last node bears the observed one out; None if it has none."""
    node = replay.unit.last
    results = replay.evaluator.opinion(source, node, replay.values)
    if results is None:
        return None
    other, exact = as_array(results[node.outputs.index(name)]), replay.exact(name)
    comparable = is_unquantized_float(other) and other.shape == exact.shape and replay.source != "runtime"
    if comparable and Explanation(replay, name, other, Assumptions()).judge().status == "sound":
        return False  # it is the replay again, within FP32 rounding
    return _against(replay, name, actual, assumed, other).status == "sound"


def _hangs_on_a_ranking(replay: Replay, assumed: Assumptions) -> bool:
    """After a flipped ranking or branch, rows move as wholes, and no allowance can describe that."""
    unit = replay.unit
    after = replay.model.reach(name for node in unit.nodes[:-1] if node.index in replay.decided for name in node.writes)
    if not any(node.has(Trait.SELECTS) and not after.isdisjoint(node.writes) for node in unit.nodes):
        return False
    return replay.noise(coarsest((*assumed.formats, *assumed.presumed[:1])), 8).flipped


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
        last = replay.unit.last
        deciding = last.has(Trait.RANKS, Trait.STEPS) or last.op in ("Cast", "NonMaxSuppression")
        return deciding or not replay.single
    if tainted.shape != actual.shape:
        return True
    touched, exact = np.isnan(tainted), replay.exact(name)
    masking = all((x[~np.isfinite(x)] < 0).all() for x in broken.values()) and np.isfinite(actual).all()
    if masking and replay.unit.last.op == "Softmax":  # minus infinity is how masks are written
        return False
    return _against(replay, name, actual, assumed, np.where(touched, np.nan, exact)).status == "sound"
