"""Values that left a narrow format's range. They are findings only where that reaches an output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.core.report import Inner
from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.diagnosis.evidence import LARGE_SHARE, Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact, Impact
from layerdiff.diagnosis.limit import error_of
from layerdiff.diagnosis.rules.conclusions import Conclusions, accounted_by
from layerdiff.diagnosis.rules.finer import Finer, way_to_fp32
from layerdiff.diagnosis.rules.taken_over import closed_nodes, spoiled_operands
from layerdiff.diagnosis.weigh import Effect, cost_of, fraction
from layerdiff.graph.bodies import InnerNode
from layerdiff.graph.inject import Change
from layerdiff.graph.model import Model, Node
from layerdiff.judge.judgement import Event, Status
from layerdiff.judge.losses import first_past_range
from layerdiff.numerics.formats import (
    FORMATS,
    FP16,
    Array,
    Format,
    is_unquantized_float,
    past_whole_numbers,
    whole,
    widen,
)

MOST_WEIGHED_LOSSES = 32  # more than of faults, since each layer's mask overflows harmlessly before the one that counts
NOTICEABLE = 8 * FP16.unit  # an effect of fewer roundings cannot be told from them
_AS_MUCH = 0.5  # of an underflow's effect; where both have lost the output altogether, either may be the larger
_MANY = 4  # underflows; to weigh them together takes two runs, which fewer would hardly win back
_FAR_FROM_THE_LIMIT = 0.5  # of it; independent errors add in squares, and this leaves room for some that cancel
_AT_THE_LIMIT = 0.99  # of the largest value; the roundings before may carry such a value over


@dataclass(frozen=True, kw_only=True)
class RangeLoss(FindingFact):
    """An overflow, an underflow or rounded whole numbers in this stretch, which reach an output."""

    stretch: Sequence[Node]
    event: Event
    format: Format
    lost: int  # values
    peak: float  # the largest of them, had they been exact
    in_result: bool  # else it is an operand or a value inside that is too large
    retyping_helps: bool
    finer: Finer | None
    within: InnerNode | None = None  # of a body: the first node whose result is too large


@dataclass(frozen=True)
class UnweighedOverflow(Fact):
    """An overflow above an output that is past its limit, whose effect could not be measured."""

    node: Node


@dataclass(frozen=True)
class HarmlessOverflows(Fact):
    """Overflows that reach no output."""

    nodes: Sequence[str]


@dataclass(frozen=True)
class LesserOverflows(Fact):
    """Overflows that do reach an output, each by too little to be a finding: by `cost` at most."""

    nodes: Sequence[str]
    cost: float


def find_range_losses(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    side = evidence.candidate
    errors = [*(row.left.rel_l2 for row in evidence.ledger.rows), *(gap.error for gap in evidence.ledger.standing.gaps)]
    worst = max(errors, default=0.0)
    events = side.having(lambda judgement: judgement.event and judgement.status is Status.SOUND)
    # An event is weighed only if the outputs err by as much as it would take to make it a finding.
    worth_weighing = {
        Event.WHOLE_NUMBERS: True,
        Event.OVERFLOW: worst > NOTICEABLE,
        Event.UNDERFLOW: worst > evidence.session.options.max_error,
    }
    ranked = [name for name in _gravest_first(evidence, events) if worth_weighing[_event(evidence, name)]]
    weighed = _without_idle_underflows(evidence, ranked[:MOST_WEIGHED_LOSSES])
    effects = evidence.weigher.own_errors(side, weighed, event_only=True)
    findings, doubts, harmless, accounted = [], [], [], set(so_far.accounted)
    past_limit = so_far.past_limit(evidence)
    below_faults = evidence.model.reach(name for each in so_far.findings for name in each.own_tensors) | accounted
    spoiled = spoiled_operands(evidence, closed_nodes(evidence))
    lesser: dict[str, float] = {}
    inherited: set[str] = set()  # below a loss that was found here
    for name in events:
        is_heir = name in inherited and not (_event(evidence, name) is Event.OVERFLOW and _anyway(evidence, name))
        if is_heir or (name in below_faults and not _anyway(evidence, name)):
            continue
        reaches = name in effects and _reaches(evidence, name, effects[name])
        if reaches or (name not in inherited and _breaks_both_sides(evidence, name)):
            findings.append(finding := _finding(evidence, name, effects[name] if reaches else None))
            accounted |= accounted_by(evidence, finding, [name])
            inherited |= evidence.model.reach([name])
        elif _event(evidence, name) is not Event.OVERFLOW or name in accounted or name in inherited:
            continue
        elif spoiled and not evidence.model.reach([name]).isdisjoint(spoiled):
            doubts.append(UnweighedOverflow(side.node(name)))
        elif name in effects and _is_felt(evidence, name, effects[name]):
            lesser[side.node(name).name] = cost_of(effects[name])
        elif name in effects or not worth_weighing[Event.OVERFLOW] or not past_limit:
            harmless.append(side.node(name).name)
        elif not evidence.model.reach([name]).isdisjoint(past_limit):
            doubts.append(UnweighedOverflow(side.node(name)))
    # Where FP16 is widened, no overflow reaches an output, and another note says what a GPU would make of them.
    notes: list[Fact] = []
    if lesser and not side.setup.traits.widens_fp16:
        notes.append(LesserOverflows(list(lesser), max(lesser.values())))
    if harmless and not side.setup.traits.widens_fp16:
        notes.append(HarmlessOverflows(harmless))
    return Conclusions(findings=findings, doubts=doubts, notes=notes, accounted=accounted)


def _without_idle_underflows(evidence: Evidence, names: list[str]) -> list[str]:
    """Each would take a run. One run with all of them mostly shows that none comes near the limit."""
    underflows = [name for name in names if _event(evidence, name) is Event.UNDERFLOW]
    if len(underflows) < _MANY:
        return names
    together = evidence.weigher.joint_cost(evidence.candidate, underflows)
    is_idle = together < _FAR_FROM_THE_LIMIT * evidence.session.options.max_error
    return [name for name in names if not is_idle or name not in underflows]


def _is_felt(evidence: Evidence, name: str, effect: Effect) -> bool:
    """Whether it costs the outputs that ship more than one rounding does."""
    sample = evidence.candidate.judgements[name].sample
    return cost_of(effect) > FP16.unit and not evidence.absent_when_plain(effect, sample)


def _event(evidence: Evidence, name: str) -> Event:
    event = evidence.candidate.judgements[name].event
    assert event is not None
    return event


def _gravest_first(evidence: Evidence, names: list[str]) -> list[str]:
    """Underflows come last, the largest first: tails of a softmax underflow all the time."""
    underflows = [name for name in names if _event(evidence, name) is Event.UNDERFLOW]
    underflows.sort(key=lambda name: -(evidence.candidate.judgements[name].own_error or 0))
    return [name for name in names if _event(evidence, name) is not Event.UNDERFLOW] + underflows


def _anyway(evidence: Evidence, name: str) -> bool:
    """Below an earlier finding, a loss is a cause of its own only if the reference's values would suffer it too."""
    side, reference = evidence.candidate, evidence.reference.seen.trace
    sample, event = side.judgements[name].sample, _event(evidence, name)
    if name not in reference or not is_unquantized_float(right := reference.get(name, sample)):
        return False
    lost = side.on_sample(name, sample).lost
    if lost is None or lost.shape != right.shape:
        return False
    if event is Event.WHOLE_NUMBERS:
        return past_whole_numbers(widen(right), FORMATS[side.judgements[name].arithmetic or Precision.FP16])
    sizes = np.abs(widen(right)[lost])
    beyond_range = sizes > FP16.largest if event is Event.OVERFLOW else sizes < FP16.smallest
    return bool(2 * np.count_nonzero(beyond_range) > sizes.size)


def _breaks_both_sides(evidence: Evidence, name: str) -> bool:
    """Whether an overflow's infinities go on to an output in which the reference has them too. A mask's end earlier."""
    side, sample = evidence.candidate, evidence.candidate.judgements[name].sample

    def is_broken(value: Array) -> bool:
        return is_unquantized_float(value) and not np.isfinite(value).all()

    if _event(evidence, name) is not Event.OVERFLOW or not is_broken(side.observed(name, sample)):
        return False
    broken = {each for each in evidence.outputs if all(map(is_broken, evidence.shipped(each, sample)))}
    tainted = {name}
    for later in side.having() if broken else ():
        if not tainted.isdisjoint(side.stretches[later].sources) and is_broken(side.observed(later, sample)):
            tainted.add(later)
    return not tainted.isdisjoint(broken)


def _reaches(evidence: Evidence, name: str, effect: Effect) -> bool:
    event, sample = _event(evidence, name), evidence.candidate.judgements[name].sample
    if event is Event.UNDERFLOW:  # it is lost precision, which a requirement that holds accepts
        freed = evidence.overall.freed if all(each.holds for each in evidence.overall.metrics) else ()
        effect = {output: shift for output, shift in effect.items() if output not in freed}
    size, limit = cost_of(effect), evidence.session.options.max_error
    if not size or evidence.absent_when_plain(effect, sample):
        return False
    if event is Event.WHOLE_NUMBERS:
        return size > limit or _changes_a_count(evidence, effect, sample)
    part = _share_of_error(evidence, effect, sample)
    if event is Event.UNDERFLOW:
        matters = size > limit and (part >= LARGE_SHARE or math.isinf(size))
        return matters and not _any_rounding_would(evidence, name, size)
    return size > limit or (size > NOTICEABLE and part >= 0.5)


def _share_of_error(evidence: Evidence, effect: Effect, sample: int) -> float:
    """At the output that it costs most."""
    name = max((each for each in effect if each in evidence.outputs), key=lambda each: effect[each].cost, default=None)
    if name is None:
        return 0.0
    seen = error_of(evidence.ledger.layout, name, sample, *evidence.shipped(name, sample))
    return fraction(effect[name].cost, seen)


def _any_rounding_would(evidence: Evidence, name: str, size: float) -> bool:
    """Whether one ordinary rounding of this tensor costs about as much. Then the model magnifies whatever it gets."""
    sample = evidence.candidate.judgements[name].sample
    shape = evidence.candidate.observed(name, sample).shape
    rounding = Change(np.asarray(np.random.default_rng(0).uniform(1 - FP16.unit, 1 + FP16.unit, shape)), np.zeros(()))
    effects = evidence.weigher.changes([name], [lambda: {name: rounding}], sample)
    return effects is not None and cost_of(effects[0]) >= _AS_MUCH * size


def _changes_a_count(evidence: Evidence, effect: Effect, sample: int) -> bool:
    """In an output that holds counts or indices, any change matters."""
    for name, tally in effect.items():
        if tally.rel_l2 and name in evidence.outputs and evidence.outputs[name].rel_l2:
            values = evidence.reference.seen.shipped.get(name, sample)
            if not is_unquantized_float(values) or (whole(values) and _made_of_integers(evidence.model, name)):
                return True
    return False


def _made_of_integers(model: Model, name: str) -> bool:
    """Whole numbers are counts if they were integers once. Pixels in a float input are not."""
    cast_from = [model.specs[node.inputs[0]].dtype for node in model.behind([name]) if node.op == "Cast"]
    return any(dtype is not None and dtype.kind == "i" and dtype.itemsize > 2 for dtype in cast_from)


def _finding(evidence: Evidence, name: str, effect: Effect | None) -> RangeLoss:
    """Without an `effect`, it is one that both sides have, and that leaves NaN or infinities in an output."""
    side, event = evidence.candidate, _event(evidence, name)
    stretch, judgement = side.stretches[name], side.judgements[name]
    sample, fmt = judgement.sample, FORMATS[judgement.arithmetic or Precision.FP16]
    replay = side.replay(name, sample)
    exact = widen(replay.exact(name))
    lost = np.abs(exact[side.on_sample(name, sample).lost].astype(np.float64))
    impact = Impact(math.inf, None) if effect is None else evidence.impact(effect, sample)
    peak = float(lost.max(initial=0))
    within = first_past_range(replay, fmt) if event is Event.OVERFLOW else None
    return RangeLoss(
        cause=Cause.UNDERFLOW if event is Event.UNDERFLOW else Cause.OVERFLOW,
        nodes=stretch.names,
        tensor=name,
        own_tensors=[name],
        sample=sample,
        impact=impact,
        share=impact.share if impact else None,
        inner=Inner(within.name, within.iteration) if within else None,
        within=within,
        stretch=stretch.working,
        event=event,
        format=fmt,
        lost=lost.size,
        peak=peak,
        in_result=peak > fmt.largest * _AT_THE_LIMIT,
        finer=way_to_fp32(evidence),
        retyping_helps=not evidence.session.candidate.picks_own_formats,
    )
