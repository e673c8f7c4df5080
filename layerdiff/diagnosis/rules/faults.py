"""Nodes whose result no arithmetic explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.core.report import Element, Inner
from layerdiff.core.vocabulary import Cause, Check, Role, Witness
from layerdiff.diagnosis.evidence import Evidence, SideEvidence, Testimony
from layerdiff.diagnosis.facts import Fact, FindingFact, Impact
from layerdiff.diagnosis.rules.conclusions import Conclusions, accounted_by
from layerdiff.diagnosis.rules.conventions import as_reading
from layerdiff.diagnosis.rules.remedies import changed_weights, remedy_for
from layerdiff.diagnosis.weigh import Effect, largest, most_affected
from layerdiff.diagnosis.why import Explanation, Within, explain
from layerdiff.graph.model import Node
from layerdiff.graph.nested import holders_of
from layerdiff.judge.as_if.changes import OtherAttributes, OtherOperator
from layerdiff.judge.as_if.search import AsIf
from layerdiff.judge.judgement import Reason, Status
from layerdiff.numerics.formats import is_unquantized_float
from layerdiff.numerics.locate import Concentration, concentrations
from layerdiff.numerics.stats import Tally, distance, gap
from layerdiff.session.placement import handed_to

_MOST_WITH_WEIGHTS_COMPARED = 16  # faults; comparing means reading both models' weights for each


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """How a result differs from the replay on the same operands."""

    own_error: float | None
    steps: float | None  # for a quantized result
    differing: tuple[int, int] | None  # for a result that is no float: how many values, of how many
    non_finite: bool  # one has NaN or an infinity where the other has a number
    places: Sequence[Concentration]
    breach: Element | None  # the element that is furthest past its allowance
    check: Check | None  # that the nearest hypothesis failed
    same_in_reference: bool


@dataclass(frozen=True, kw_only=True)
class WrongResult(FindingFact):
    """A stretch that is wrong on its own operands. `also_in` are the ends of others with the same root."""

    cause: Cause = Cause.FAULT
    stretch: Sequence[Node]
    symptom: Reason | Deviation
    remedy: Fact
    within: Within | None = None
    also_in: Sequence[str] = ()
    moved_by_marking: float | None = None  # so far that the unmarked model may not have the fault
    unshipped: bool = False  # it is wrong alone, but the unmarked outputs lack its effect
    or_other_inputs: bool = False  # it reads inputs that only the user vouches for; set on one finding at most
    handed_to: str | None = None  # the provider that ran it, if not the one that was named


@dataclass(frozen=True)
class DeadFault(Fact):
    """A wrong node that no output depends on or, if `left_out`, only outputs that do not count."""

    node: Node
    left_out: bool


@dataclass(frozen=True)
class Artifacts(Fact):
    """Nodes that look wrong only while tensors are returned. They are right alone, or else the outputs lack it."""

    nodes: Sequence[Node]
    right_alone: bool


@dataclass(frozen=True)
class EmulationUnexplained(Fact):
    """The emulator's result for this node fits no hypothesis. No user's runtime is to blame for that."""

    node: Node


def find_candidate_faults(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    return _find(evidence, evidence.candidate, so_far)


def find_reference_faults(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    return _find(evidence, evidence.reference, so_far)


def _find(evidence: Evidence, side: SideEvidence, so_far: Conclusions) -> Conclusions:
    notes, doubts = _artifacts(side), []
    by_node: dict[int, str] = {}
    for name in side.with_status(Status.FAULT):
        node = side.node(name)
        if (side.role, name) in so_far.excused:
            continue
        if node.index not in evidence.session.live(side.model):
            notes.append(DeadFault(node, node.index in side.model.live))
        elif _emulates_the_model(side) and not evidence.is_shared(name):
            doubts.append(EmulationUnexplained(node))
        elif side.role is Role.CANDIDATE or not evidence.is_shared(name):
            by_node.setdefault(node.index, name)
    faults = [
        _finding(evidence, side, group, explain(evidence, side, group[0]))
        for group in _grouped(side, list(by_node.values()))
    ]
    doubted = next((at for at, each in enumerate(faults) if _may_be_the_inputs(evidence, side, each)), None)
    if doubted is not None:
        faults[doubted] = replace(faults[doubted], or_other_inputs=True)
    found = Conclusions(notes=notes, doubts=doubts[:1])
    for fault in faults:
        found += as_reading(fault, shared=evidence.is_shared(fault.own_tensors[0])) or Conclusions(findings=[fault])
    accounted = {name for each in found.findings for name in accounted_by(evidence, each, each.own_tensors)}
    return found + Conclusions(accounted=accounted)


def _emulates_the_model(side: SideEvidence) -> bool:
    return side.setup.traits.rounds_once and side.setup.model is side.model and side.role is Role.CANDIDATE


def _artifacts(side: SideEvidence) -> list[Fact]:
    by_witness: dict[Witness | None, list[Node]] = {}
    for name in side.with_status(Status.CLEARED):
        by_witness.setdefault(side.testimony[name].cleared_by, []).append(side.node(name))
    return [Artifacts(list(dict.fromkeys(nodes)), witness is Witness.ALONE) for witness, nodes in by_witness.items()]


def _may_be_the_inputs(evidence: Evidence, side: SideEvidence, fault: WrongResult) -> bool:
    reads_one = any(name in evidence.session.inputs for node in fault.stretch for name in node.reads)
    is_explained = isinstance(fault.as_if, AsIf) and isinstance(fault.as_if.change, OtherAttributes | OtherOperator)
    return reads_one and side.setup.traits.inputs_unchecked and not is_explained


def _grouped(side: SideEvidence, names: list[str]) -> list[list[str]]:
    """Failing stretches have one root cause if they share an unobserved node, or a weight that was changed."""
    groups: list[tuple[set[str], list[str]]] = []
    for name in names:
        stretch = side.stretches[name]
        roots = {node.writes[0] for node in stretch.working}
        if side.setup.model is not side.model and len(names) <= _MOST_WITH_WEIGHTS_COMPARED:
            roots.update(changed_weights(side.model, side.setup.model, stretch))
        members = next((members for shared, members in groups if shared & roots), None)
        if members is None:
            groups.append((roots, [name]))
        else:
            members.append(name)
    return [members for _, members in groups]


def _finding(evidence: Evidence, side: SideEvidence, group: list[str], why: Explanation) -> WrongResult:
    name = group[0]
    stretch, judgement, testimony = side.stretches[name], side.judgements[name], side.testimony.get(name, Testimony())
    effect, moved = _effect(evidence, side, name, testimony) if len(group) == 1 else None, None
    if effect is not None and evidence.is_shared(name):
        impact: Impact | None = Impact(largest(effect), None)
    else:
        impact = Impact(0.0, 0.0) if testimony.unshipped else evidence.impact(effect, judgement.sample)
    if effect and side.role is Role.CANDIDATE and not {Witness.ALONE, Witness.EFFECT} & set(testimony.bore_out):
        moved = _moved_by_marking(evidence, effect, judgement.sample)
    blamed = list(dict.fromkeys(node for each in group for node in side.stretches[each].working))
    holders = holders_of(side.model, why.within.node, blamed) if why.within else []
    return WrongResult(
        nodes=[node.name for node in holders or blamed],
        side=side.role,
        tensor=name,
        own_tensors=[each for member in group for each in side.stretches[member].targets],
        sample=judgement.sample,
        impact=impact,
        share=impact.share if impact and not moved else None,
        evidence=testimony.bore_out,
        as_if=why.as_if,
        inner=Inner(why.within.node.name, why.within.iteration) if why.within else None,
        within=why.within,
        stretch=stretch.working,
        symptom=judgement.reason or _deviation(evidence, side, name),
        remedy=remedy_for(side, stretch),
        also_in=[side.node(each).name for each in group[1:]],
        moved_by_marking=moved,
        unshipped=testimony.unshipped,
        handed_to=handed_to(side.setup.source, stretch),
    )


def _effect(evidence: Evidence, side: SideEvidence, name: str, testimony: Testimony) -> Effect | None:
    """Of all of a node's wrong results together, as TopK's values and its indices."""
    wrong = [each for each in side.stretches[name].targets if each in side.judgements]
    wrong = [each for each in wrong if side.judgements[each].status is Status.FAULT]
    if len(wrong) == 1 or testimony.effect is None or evidence.is_shared(name):
        return testimony.effect
    sample = side.judgements[name].sample
    return evidence.weigher.replacement({each: side.observed(each, sample) for each in wrong}, sample)


def _deviation(evidence: Evidence, side: SideEvidence, name: str) -> Deviation:
    judgement = side.judgements[name]
    actual, exact = side.observed(name, judgement.sample), side.replay(name, judgement.sample).exact(name)
    tally = Tally(0, 0).add(actual, exact, judgement.sample)
    numbers = actual.shape == exact.shape and exact.dtype.kind not in "USc"
    breach = tally.worst
    if numbers and judgement.breach is not None:
        index = np.unravel_index(judgement.breach, exact.shape)
        breach = Element(judgement.sample, [int(at) for at in index], float(actual[index]), float(exact[index]))
    nearest = min(judgement.attempts, key=lambda attempt: attempt.excess, default=None)
    return Deviation(
        own_error=judgement.own_error,
        steps=judgement.steps,
        differing=None if is_unquantized_float(exact) else (tally.outside, tally.count),
        non_finite=not tally.finite,
        places=concentrations(gap(actual, exact)) if numbers else [],
        breach=breach,
        check=nearest.check if nearest else None,
        same_in_reference=side.role is Role.CANDIDATE and evidence.is_shared(name) and evidence.totals[name].count > 0,
    )


def _moved_by_marking(evidence: Evidence, effect: Effect, sample: int) -> float | None:
    """How far the marked run's output is from the plain one's, if this effect could be all of that."""
    seen, size = evidence.candidate.seen, largest(effect)
    if seen.plain is None or not 0 < size < math.inf:
        return None
    name = most_affected(effect)
    if name not in seen.plain or name not in seen.trace:
        return None
    moved = distance(seen.trace.get(name, sample), seen.plain.get(name, sample))
    return moved if moved > max(size / 2, evidence.session.options.max_error) else None
