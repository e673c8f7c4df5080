"""Outputs past their limit although no node is wrong: rounding that grew."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.diagnosis.evidence import MOSTLY_GONE, Evidence
from layerdiff.diagnosis.facts import Excess, FindingFact, Limit
from layerdiff.diagnosis.limit import error_of
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.diagnosis.rules.finer import Finer, way_to_fp32
from layerdiff.diagnosis.rules.truncation import TruncationAddsUp
from layerdiff.diagnosis.weigh import MOST_WEIGHED, own_change
from layerdiff.graph.inject import Change
from layerdiff.graph.model import Node
from layerdiff.graph.quantizers import is_quantized
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import FP32, is_unquantized_float
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.session.numbering import Numbering

_MAGNIFIES = 3  # times the error that comes in; a node's own rounding and a plain product can double it
_LARGEST_COUNTED = 1e3  # relative error, so that infinite ones still rank by what came in
_NEARBY = 3  # nodes up; a variance from two means is the longest usual way to a cancellation


@dataclass(frozen=True)
class Magnifier:
    """A node that takes an error of `incoming`, or none but its operands' rounding, to `total`."""

    node: Node
    incoming: float
    total: float


@dataclass(frozen=True, kw_only=True)
class AmplifiedRounding(FindingFact):
    """The worst of the outputs that rounding alone takes past the limit, in its worst sample."""

    cause: Cause = Cause.AMPLIFIED
    output: str
    excess: Excess
    step_alone: float | None  # the error of one step from the same state, if that is under half of it
    magnitude: float
    limit: Limit
    limit_too_tight: bool  # the error is of the usual size, and only the given tolerance rejects it
    precision: Precision
    finer: Finer | None
    retyping_helps: bool
    quantized: bool
    magnifier: Magnifier | None
    truncation: bool  # a note says how it adds up
    node_by_node: bool  # else no node could have been seen to magnify it
    beside_allowed: bool
    numbering: Numbering


def find_amplified(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    if so_far.doubts:
        return Conclusions()
    # A given tolerance must hold whatever accounts for the error, so it fails alone if there is no finding to blame.
    strict = evidence.session.options.tolerance_given and all(is_allowed(evidence, each) for each in so_far.findings)
    if strict and so_far.findings:
        return Conclusions()
    past = {name: worst for name, worst in so_far.past_limit(evidence).items() if name not in so_far.open_outputs}
    past = {name: worst for name, worst in past.items() if strict or name not in so_far.accounted}
    if so_far.findings:  # a metric cannot be split between those and rounding
        past = {name: worst for name, worst in past.items() if not worst.unmet}
    findings: dict[str | None, AmplifiedRounding] = {}
    for name in sorted(past, key=lambda name: -past[name].error):
        finding = _finding(evidence, so_far, name, past[name])
        findings.setdefault(finding.tensor, finding)
        if not is_allowed(evidence, finding):  # an allowed node does not speak for the next output
            break
    return Conclusions(findings=list(findings.values()), accounted=past)


def _finding(evidence: Evidence, so_far: Conclusions, output: str, excess: Excess) -> AmplifiedRounding:
    side, totals, options = evidence.candidate, evidence.totals, evidence.session.options
    tally, sample = evidence.overall_outputs[output], excess.sample
    alone = error_of(evidence.ledger.layout, output, sample, *evidence.shipped(output, sample))
    drifts = bool(evidence.session.numbering.steps) and alone < excess.error / 2
    behind = [name for node in evidence.model.behind([output]) for name in node.writes]
    behind = [name for name in behind if name in totals and name in side.stretches]
    culprit = None if drifts else _culprit(evidence, behind, output, excess)
    return AmplifiedRounding(
        nodes=side.stretches[culprit].names if culprit else [],
        tensor=culprit or output,
        sample=sample,
        share=None if so_far.struck else 1.0,
        output=output,
        excess=excess,
        step_alone=alone if drifts else None,
        magnitude=tally.magnitude,
        limit=Limit.of(options),
        limit_too_tight=options.tolerance_given
        and excess.error <= options.max_error
        and not (tally.exact or excess.unmet),
        precision=evidence.format.name,
        finer=way_to_fp32(evidence),
        retyping_helps=not evidence.session.candidate.picks_own_formats,
        quantized=is_quantized(evidence.model),
        magnifier=Magnifier(side.node(culprit), evidence.incoming(culprit), totals[culprit].rel_l2)
        if culprit
        else None,
        truncation=any(isinstance(note, TruncationAddsUp) for note in so_far.notes),
        node_by_node=output in evidence.seen_node_by_node,
        beside_allowed=bool(so_far.struck),
        numbering=evidence.session.numbering,
    )


def _culprit(evidence: Evidence, behind: Sequence[str], output: str, excess: Excess) -> str | None:
    if excess.part is not None:
        above = {name for node in evidence.model.behind([excess.part]) for name in node.writes}
        behind = [name for name in behind if name in above]
    return _measured_culprit(evidence, _magnifying(evidence, behind), output, excess.sample)


def _magnifying(evidence: Evidence, names: Sequence[str]) -> list[str]:
    """The lone nodes whose error is several times that of their operands, the steepest first."""
    one_rounding = FP32_UNIT if evidence.format is FP32 else evidence.format.unit
    gains = {
        name: min(evidence.totals[name].rel_l2, _LARGEST_COUNTED) / max(evidence.incoming(name), one_rounding)
        for name in names
        if len(evidence.candidate.stretches[name].working) == 1
        and evidence.candidate.judgements[name].status is Status.SOUND
    }
    steep = [name for name in gains if gains[name] >= _MAGNIFIES]
    return sorted(steep, key=gains.__getitem__, reverse=True)[:MOST_WEIGHED]


def _measured_culprit(evidence: Evidence, ranked: Sequence[str], output: str, sample: int) -> str | None:
    """The first where the rounding just before it, put into a sound run, gives most of the output's error.

    A node's total error would prove nothing: on the one way to the output, any node's gives all of it.
    """
    side = evidence.candidate
    nearby = {name: _rounded_near(evidence, name, sample) for name in ranked}

    def roundings(name: str) -> dict[str, Change]:
        return {each: own_change(side, each, sample) for each in nearby[name]}

    tensors = list(dict.fromkeys(each for names in nearby.values() for each in names))
    effects = (
        evidence.weigher.changes(tensors, [partial(roundings, name) for name in ranked], sample) if tensors else []
    )
    layout, returned = evidence.ledger.layout, side.seen.trace
    ours, theirs = evidence.shipped(output, sample)
    marked = error_of(layout, output, sample, returned.get(output, sample), theirs) if output in returned else 0.0
    for name, effect in zip(ranked, effects or [], strict=False):
        # The roundings are the marked run's, so that is the run whose error they can give back.
        if output in effect and effect[output].cost_left_when_marked < MOSTLY_GONE * marked:
            is_what_ships = error_of(layout, output, sample, ours, theirs) <= _MAGNIFIES * marked
            return name if is_what_ships else None
    return None


def _rounded_near(evidence: Evidence, name: str, sample: int) -> list[str]:
    side, found, front = evidence.candidate, [], [name]
    for _ in range(_NEARBY + 1):
        front = [each for each in dict.fromkeys(front) if each in side.stretches and each not in found]
        found += front
        front = [source for each in front for source in side.stretches[each].sources]
    sound = [each for each in found if side.judgements[each].status is Status.SOUND and side.judgements[each].own_error]
    return [
        each for each in sound if each in evidence.model.producer and is_unquantized_float(side.observed(each, sample))
    ]
