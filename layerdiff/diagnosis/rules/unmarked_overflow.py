"""Overflows that marking cures. A weakly typed engine computes in FP32 what it has to return, and else in FP16.

The marked run then holds the values that the plain one has no room for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.peaks import Peak, effects_of, nearest_to_plain, peaks_in
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.diagnosis.rules.ranges import MOST_WEIGHED_LOSSES, NOTICEABLE
from layerdiff.diagnosis.weigh import Effect, cost_of
from layerdiff.numerics.stats import Tally, distance

# Of the plain run's error. What an overflow leaves unexplained is rounding, which is far less than a lost value costs.
_MOST_LEFT = 0.2


@dataclass(frozen=True, kw_only=True)
class UnmarkedOverflow(FindingFact):
    """With this overflow and so many `others`, a sound run gives the plain outputs; without an impact, their NaN."""

    cause: Cause = Cause.OVERFLOW
    peak: Peak
    others: int


@dataclass(frozen=True)
class MayOverflowUnmarked(Fact):
    """No plain outputs were given. In FP16, these tensors would cost the outputs this much."""

    peaks: Sequence[Peak]
    cost: float


class Plain(Enum):
    """What the plain outputs are like."""

    SOUND = auto()
    WRONG_OTHERWISE = auto()
    BROKEN = auto()  # by other overflows, whose NaN hides these


@dataclass(frozen=True)
class NoSignOfOverflow(Fact):
    """These tensors would spoil the outputs in FP16, and the plain ones do not show that."""

    peaks: Sequence[Peak]
    plain: Plain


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
        peaks = [each for each in peaks_in(evidence, sample) if each.tensor not in so_far.accounted]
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


def _weigh(evidence: Evidence, peaks: Sequence[Peak], worse: Sequence[str]) -> Conclusions | None:
    """None if they cost the outputs nothing."""
    effects = zip(peaks, effects_of(evidence, [[each] for each in peaks]), strict=True)
    harmful = {peak: effect for peak, effect in effects if cost_of(effect) > NOTICEABLE}
    if not harmful:
        return None
    if evidence.candidate.seen.plain is None:
        cost = max(map(cost_of, harmful.values()))
        doubt = MayOverflowUnmarked(list(harmful), cost)
        return Conclusions(doubts=[doubt]) if cost > evidence.session.options.max_error else Conclusions(notes=[doubt])
    seen = {name: Tally().add(*evidence.shipped(name, peaks[0].sample)) for name in worse}
    if broken := [name for name, tally in seen.items() if tally.new_nan or tally.new_inf]:
        return _explain_broken(evidence, harmful, broken, worse)
    return _explain_by_values(evidence, harmful, seen)


def _explain_broken(
    evidence: Evidence, harmful: Mapping[Peak, Effect], broken: Sequence[str], worse: Sequence[str]
) -> Conclusions:
    """Kernels differ in where a NaN ends up, and it hides what else went wrong."""
    culprits = [peak for peak, effect in harmful.items() if any(x in effect and not effect[x].finite for x in broken)]
    if not culprits:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), Plain.WRONG_OTHERWISE)])
    findings = [_finding(evidence, peak, None, len(culprits)) for peak in culprits]
    reached = [name for name in worse if any(name in harmful[peak] for peak in culprits)]
    others = [peak for peak in harmful if peak not in culprits]
    notes = [NoSignOfOverflow(others, Plain.BROKEN)] if others else []
    explained = [] if all(is_allowed(evidence, each) for each in findings) else reached
    return Conclusions(findings=findings, notes=notes, accounted=explained, explained_when_plain=explained, coarse=True)


def _explain_by_values(evidence: Evidence, harmful: Mapping[Peak, Effect], seen: Mapping[str, Tally]) -> Conclusions:
    if not seen:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), Plain.SOUND)])
    culprits, effect = nearest_to_plain(evidence, list(harmful), list(seen))
    left = {name: effect[name].left for name in seen if name in effect}
    emulated = _left_by_emulation(evidence, list(seen))
    if emulated and sum(emulated.values()) < sum(left.get(name, tally.rel_l2) for name, tally in seen.items()):
        culprits, left = list(harmful), emulated
    left = {name: error for name, error in left.items() if error <= _MOST_LEFT * min(seen[name].rel_l2, 1.0)}
    culprits = [peak for peak in culprits if not harmful[peak].keys().isdisjoint(left)]
    if not culprits:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), Plain.WRONG_OTHERWISE)])
    findings = [_finding(evidence, peak, harmful[peak], len(culprits)) for peak in culprits]
    if all(is_allowed(evidence, each) for each in findings):  # that accepts their own error and no more, in any sample
        left = left if len(evidence.session.samples) == 1 else emulated
        left = {name: error for name, error in left.items() if error <= evidence.session.options.max_error}
    return Conclusions(findings=findings, accounted=list(left), explained_when_plain=list(left), coarse=True)


def _left_by_emulation(evidence: Evidence, outputs: Sequence[str]) -> dict[str, float]:
    """How far the plain outputs are from a run all in FP16, which has what one overflow does to the next."""
    emulated, plain = evidence.emulations.to_nearest(Precision.FP16), evidence.candidate.seen.plain
    if emulated is None or plain is None:
        return {}
    return {name: evidence.compare(name, plain, emulated).rel_l2 for name in outputs}


def _finding(evidence: Evidence, peak: Peak, effect: Effect | None, among: int) -> UnmarkedOverflow:
    """Without an `effect`, it is one that leaves NaN or infinities."""
    impact = evidence.impact(effect, peak.sample)
    return UnmarkedOverflow(
        nodes=[peak.node.name],
        tensor=peak.tensor,
        sample=peak.sample,
        impact=impact,
        share=impact.share if impact else None,
        peak=peak,
        others=among - 1,
    )
