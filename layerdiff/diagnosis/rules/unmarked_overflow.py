"""Overflows that marking cures. A weakly typed engine computes in FP32 what it has to return, and else in FP16.

The marked run then holds the values that the plain one has no room for.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from layerdiff.core.report import Layer
from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.peak_search import PeakSearch
from layerdiff.diagnosis.peaks import Overflows, Peak, peaks_in
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.diagnosis.rules.ranges import MOST_WEIGHED_LOSSES, NOTICEABLE
from layerdiff.diagnosis.weigh import Effect, cost_of
from layerdiff.numerics.formats import FP16
from layerdiff.numerics.stats import Tally, distance

# Of the plain run's error. What an overflow leaves unexplained is rounding, which is far less than a lost value costs.
_MOST_LEFT = 0.2
# To say which of several it was. A wrong choice among GPT-2's 21 squares still came within an eighth of the error.
_MOST_LEFT_TO_CHOOSE = 0.05


@dataclass(frozen=True, kw_only=True)
class UnmarkedOverflow(FindingFact):
    """With this overflow and so many `others`, a sound run gives the plain outputs; without an impact, their NaN."""

    cause: Cause = Cause.OVERFLOW
    peak: Peak
    others: int


@dataclass(frozen=True, kw_only=True)
class SomeOverflow(FindingFact):
    """Overflows among these come within `left` of the plain outputs, which is too far to say which of them."""

    cause: Cause = Cause.OVERFLOW
    peaks: Sequence[Peak]
    left: float
    error: float


@dataclass(frozen=True)
class MayOverflowUnmarked(Fact):
    """No plain outputs were given. In FP16, these tensors would cost the outputs this much."""

    peaks: Sequence[Peak]
    cost: float | None  # None if the model below them cannot be run


class Plain(Enum):
    """What the plain outputs are like."""

    SOUND = auto()
    WRONG_OTHERWISE = auto()
    EXPLAINED = auto()  # by other overflows, which may hide these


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
    noted = None
    for sample in _samples(evidence, worse):
        peaks = [each for each in peaks_in(evidence, sample) if each.tensor not in so_far.accounted]
        found = _weigh(evidence, peaks, worse) if peaks else None
        if found and (found.doubts or plain is not None):
            return found
        noted = noted or found  # a later sample may cost more
    return noted or Conclusions()


def _worse_unmarked(evidence: Evidence, plain: Store | None) -> list[str]:
    """The outputs in which the two runs differ by more than roundings do."""
    if plain is None:
        return []
    marked = evidence.candidate.seen.trace
    names = [name for name in evidence.outputs if name in plain and name in evidence.totals]
    return [
        name
        for name in names
        if evidence.outputs[name].rel_l2 > max(NOTICEABLE, evidence.totals[name].rel_l2 / _MOST_LEFT)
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
    overflows, has_plain = Overflows(evidence, peaks, peaks[0].sample), evidence.candidate.seen.plain is not None
    weighed, rest = peaks[:MOST_WEIGHED_LOSSES], peaks[MOST_WEIGHED_LOSSES:]
    effects = overflows.effects([[each] for each in weighed])
    if not any(effects):  # the trials did not run; plain outputs are judged without them
        matter = [peak for peak in peaks if not evidence.model.reach([peak.tensor]).isdisjoint(evidence.outputs)]
        return Conclusions(doubts=[MayOverflowUnmarked(matter, None)]) if matter and not has_plain else None
    cost, limit = max(map(cost_of, effects)), NOTICEABLE if has_plain else evidence.session.options.max_error
    if rest and cost <= limit < cost_of(overflows.effects([rest])[0]):
        return _weigh(evidence, rest, worse)
    harmful = {peak: effect for peak, effect in zip(weighed, effects, strict=True) if cost_of(effect) > NOTICEABLE}
    if not harmful:
        return None
    if not has_plain:
        doubt = MayOverflowUnmarked(list(harmful), cost)
        return Conclusions(doubts=[doubt]) if cost > limit else Conclusions(notes=[doubt])
    seen = {name: Tally().add(*evidence.shipped(name, peaks[0].sample)) for name in worse}
    if broken := [name for name, tally in seen.items() if tally.new_nan or tally.new_inf]:
        return _explain_broken(evidence, harmful, broken, worse)
    if not worse:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), Plain.SOUND)])
    errors = {name: tally.rel_l2 for name, tally in seen.items()}
    fit = PeakSearch(overflows, harmful, rest, errors).nearest()
    chosen, effect = fit.peaks, fit.effect
    explained = [x for x in worse if x in effect and effect[x].left <= _MOST_LEFT * min(seen[x].rel_l2, 1.0)]
    left, error = max(((effect[x].left, seen[x].rel_l2) for x in explained), default=(0.0, 0.0))
    if len(harmful) > 1 and left > max(_MOST_LEFT_TO_CHOOSE * min(error, 1.0), NOTICEABLE):
        return _explain_roughly(evidence, list(harmful), explained, left, error)
    return _explain_by_values(evidence, harmful, chosen, explained, len(chosen) + len(rest))


def _explain_broken(
    evidence: Evidence, harmful: Mapping[Peak, Effect], broken: Sequence[str], worse: Sequence[str]
) -> Conclusions:
    """Kernels differ in where a NaN ends up, and it hides what else went wrong."""
    culprits = [peak for peak, effect in harmful.items() if any(x in effect and not effect[x].finite for x in broken)]
    if not culprits:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), Plain.WRONG_OTHERWISE)])
    findings = [_finding(evidence, peak, None, len(culprits)) for peak in culprits]
    reached = [name for name in worse if any(name in harmful[peak] for peak in culprits)]
    return _with(findings, [] if all(is_allowed(evidence, each) for each in findings) else reached, harmful)


def _explain_roughly(
    evidence: Evidence, peaks: Sequence[Peak], explained: Sequence[str], left: float, error: float
) -> Conclusions:
    nodes, first = [peak.node.name for peak in peaks], peaks[0]
    finding = SomeOverflow(nodes=nodes, tensor=first.tensor, sample=first.sample, peaks=peaks, left=left, error=error)
    return _with([finding], [] if is_allowed(evidence, finding) else explained)


def _with(findings: Sequence[FindingFact], explained: Sequence[str], peaks: Iterable[Peak] = ()) -> Conclusions:
    """With a note on those of the `peaks` that no finding has."""
    others = [peak for peak in peaks if all(peak.tensor != each.tensor for each in findings)]
    notes = [NoSignOfOverflow(others, Plain.EXPLAINED)] if others else []
    return Conclusions(findings=findings, notes=notes, accounted=explained, explained_when_plain=explained, coarse=True)


def _explain_by_values(
    evidence: Evidence, harmful: Mapping[Peak, Effect], chosen: Sequence[Peak], explained: Sequence[str], among: int
) -> Conclusions:
    culprits = [peak for peak in chosen if not harmful[peak].keys().isdisjoint(explained)]
    if not culprits:
        return Conclusions(notes=[NoSignOfOverflow(list(harmful), Plain.WRONG_OTHERWISE)])
    findings = [_finding(evidence, peak, harmful[peak], among) for peak in culprits]
    if all(is_allowed(evidence, each) for each in findings):  # that accepts their own error and no more, in any sample
        effects = [Overflows(evidence, culprits, each).effects([culprits])[0] for each in evidence.session.samples]
        limit = evidence.session.options.max_error
        explained = [name for name in explained if all(name in each and each[name].left <= limit for each in effects)]
    return _with(findings, explained, harmful)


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


def hold_against_fp16(rows: Sequence[Layer], findings: Sequence[FindingFact]) -> None:
    """Marking can move a node to FP32, and then only a finding knows that it ships in FP16."""
    tensors = {each.peak.tensor for each in findings if isinstance(each, UnmarkedOverflow)}
    tensors |= {peak.tensor for each in findings if isinstance(each, SomeOverflow) for peak in each.peaks}
    for row in (each for each in rows if each.tensor in tensors and each.peak is not None):
        row.format_limit = FP16.largest
