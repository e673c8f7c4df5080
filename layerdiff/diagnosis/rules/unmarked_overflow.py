"""Overflows that marking cures. A weakly typed engine computes in FP32 what it has to return, and else in FP16.

The marked run then holds the values that the plain one has no room for.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact, Impact
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.diagnosis.rules.ranges import MOST_WEIGHED_LOSSES, NOTICEABLE
from layerdiff.diagnosis.weigh import Effect, cost_of
from layerdiff.graph.float_types import format_of
from layerdiff.graph.inject import Change
from layerdiff.graph.model import Node
from layerdiff.numerics.formats import FP16, Array, is_unquantized_float
from layerdiff.numerics.stats import Tally, distance

# Of the plain run's error. What an overflow leaves unexplained is rounding, which is far less than a lost value costs.
_MOST_LEFT = 0.2
Left = dict[str, float]  # for each output that is explained, how far the plain run still is from the explanation


@dataclass(frozen=True)
class Peak:
    """A tensor that passes FP16's range, where the values that it is made from do not."""

    node: Node
    tensor: str
    sample: int
    size: float


@dataclass(frozen=True, kw_only=True)
class UnmarkedOverflow(FindingFact):
    """With that tensor overflowing, a sound run gives the plain outputs."""

    cause: Cause = Cause.OVERFLOW
    peak: Peak


@dataclass(frozen=True)
class MayOverflowUnmarked(Fact):
    """No plain outputs were given. In FP16, these tensors would cost the outputs this much."""

    peaks: Sequence[Peak]
    cost: float


@dataclass(frozen=True)
class NoSignOfOverflow(Fact):
    """These tensors would spoil the outputs in FP16. The plain ones are sound, or else wrong in another way."""

    peaks: Sequence[Peak]
    plain_is_sound: bool


def find_unmarked_overflows(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    side, declared = evidence.candidate, evidence.session.options.precision
    plain, is_fp16 = side.seen.plain, Precision.FP16 in (*side.assumed.formats, evidence.format.name)
    if not side.setup.traits.marking_may_widen or any(plain is store for store in side.seen.trace.stores):
        return Conclusions()
    # Where nobody named a precision, or INT8 with which FP16 often comes, only a wrong plain run can speak for it.
    worse = _worse_unmarked(evidence, plain)
    if not is_fp16 and not (worse and declared in (None, Precision.INT8)):
        return Conclusions()
    for sample in _samples(evidence, worse):
        peaks = [each for each in _peaks(evidence, sample) if each.tensor not in so_far.accounted]
        if found := _weigh(evidence, peaks[:MOST_WEIGHED_LOSSES], worse):
            return found
    return Conclusions()


def _worse_unmarked(evidence: Evidence, plain: Store | None) -> list[str]:
    """The outputs in which the two runs differ by more than roundings do."""
    marked = evidence.candidate.seen.trace
    names = [name for name in evidence.outputs if plain is not None and name in plain and name in evidence.totals]
    return [
        name
        for name in names
        if plain is not None
        and evidence.outputs[name].rel_l2 > max(NOTICEABLE, evidence.totals[name].rel_l2 / _MOST_LEFT)
        and evidence.compare(name, plain, marked).rel_l2 > NOTICEABLE
    ]


def _samples(evidence: Evidence, worse: Sequence[str]) -> list[int]:
    """The one that is worst when unmarked; without such a lead, all."""
    samples = list(evidence.session.samples)
    if not worse:
        return samples
    return [max(samples, key=lambda sample: max(distance(*evidence.shipped(name, sample)) for name in worse))]


def _value(evidence: Evidence, name: str, sample: int) -> Array | None:
    """As the marked run had it. Between two marked tensors, the reference's stands in."""
    for holder in (evidence.candidate.seen.trace, evidence.reference.seen.trace, evidence.session.inputs):
        if name in holder:
            return holder.get(name, sample)
    return evidence.model.value(name)


def _size(value: Array | None) -> float:
    if value is None or not is_unquantized_float(value) or not value.size:
        return 0.0
    return max(float(value.max()), -float(value.min()))


def _peaks(evidence: Evidence, sample: int) -> Iterator[Peak]:
    """A constant past the range is clamped and does not overflow, so the masks that are made from one are left out."""
    model, live = evidence.model, evidence.session.live(evidence.model)
    for node in (each for each in model.nodes if each.index in live):
        for name in node.writes:
            if name in model.static or format_of(model, name) is not Precision.FP32:
                continue
            size = _size(_value(evidence, name, sample))
            if FP16.largest < size < np.inf and not _inherits(evidence, node, sample):
                yield Peak(node, name, sample, size)


def _inherits(evidence: Evidence, node: Node, sample: int) -> bool:
    """An input that is too large overflows in the node that reads it."""
    operands = (name for name in node.reads if name not in evidence.session.inputs)
    return any(not _size(_value(evidence, name, sample)) <= FP16.largest for name in operands)


def _overflowing(evidence: Evidence, peaks: Sequence[Peak]) -> dict[str, Change]:
    changes = {}
    for peak in peaks:
        value = np.asarray(_value(evidence, peak.tensor, peak.sample))
        lost = np.abs(value) > FP16.largest
        changes[peak.tensor] = Change(~lost, np.where(lost, np.copysign(np.inf, value), 0.0))
    return changes


def _weigh(evidence: Evidence, peaks: Sequence[Peak], worse: Sequence[str]) -> Conclusions | None:
    """None if they cost the outputs nothing."""
    if not peaks:
        return None
    sample, groups = peaks[0].sample, [*([each] for each in peaks), peaks]
    trials = [partial(_overflowing, evidence, group) for group in groups]
    *effects, together = evidence.weigher.changes([each.tensor for each in peaks], trials, sample) or [{}]
    harmful = {peak: effect for peak, effect in zip(peaks, effects, strict=False) if cost_of(effect) > NOTICEABLE}
    if not harmful:
        return None
    if evidence.candidate.seen.plain is None:
        cost = max(map(cost_of, harmful.values()))
        doubt = MayOverflowUnmarked(list(harmful), cost)
        return Conclusions(doubts=[doubt]) if cost > evidence.session.options.max_error else Conclusions(notes=[doubt])
    culprits, left = _culprits(evidence, harmful, together, worse)
    if not culprits:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), plain_is_sound=not worse)])
    findings = [_finding(evidence, peak, harmful[peak]) for peak in culprits]
    if any(is_allowed(evidence, each) for each in findings):  # that accepts its own error and no more, in any sample
        left = left if len(evidence.session.samples) == 1 else _left_by_emulation(evidence, list(left))
        left = {name: error for name, error in left.items() if error <= evidence.session.options.max_error}
    return Conclusions(findings=findings, accounted=list(left), explained_when_plain=list(left), coarse=True)


def _culprits(
    evidence: Evidence, harmful: Mapping[Peak, Effect], together: Effect, worse: Sequence[str]
) -> tuple[list[Peak], Left]:
    """All of them, or else one alone: the engine may have kept others in FP32 of its own accord."""
    sample = next(iter(harmful)).sample
    if left := _left_by(evidence, together, worse, sample) or _left_by_emulation(evidence, worse):
        return [peak for peak, effect in harmful.items() if not effect.keys().isdisjoint(left)], left
    for peak, effect in harmful.items():
        if left := _left_by(evidence, effect, worse, sample):
            return [peak], left
    return [], {}


def _left_by(evidence: Evidence, effect: Effect, outputs: Sequence[str], sample: int) -> Left:
    """A sound run with this effect, against the plain one. Kernels differ in where a NaN ends up."""

    def is_explained(name: str) -> bool:
        seen = Tally().add(*evidence.shipped(name, sample))
        if not seen.finite:
            return bool(seen.new_nan + seen.new_inf) and not effect[name].finite
        return effect[name].left <= _MOST_LEFT * seen.rel_l2

    return {name: effect[name].left for name in outputs if name in effect and is_explained(name)}


def _left_by_emulation(evidence: Evidence, outputs: Sequence[str]) -> Left:
    """With every tensor in FP16, what one overflow does to the next is there too."""
    emulated, plain = evidence.emulations.to_nearest(Precision.FP16) if outputs else None, evidence.candidate.seen.plain
    if emulated is None or plain is None:
        return {}
    apart = {name: evidence.compare(name, plain, emulated).rel_l2 for name in outputs}
    return {name: x for name, x in apart.items() if x <= _MOST_LEFT * min(evidence.outputs[name].rel_l2, 1.0)}


def _finding(evidence: Evidence, peak: Peak, effect: Effect) -> UnmarkedOverflow:
    impact = evidence.impact(effect, peak.sample) or Impact(np.inf, None)
    return UnmarkedOverflow(
        nodes=[peak.node.name], tensor=peak.tensor, sample=peak.sample, impact=impact, share=impact.share, peak=peak
    )
