"""Nodes whose result no arithmetic explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.report import Element
from layerdiff.core.vocabulary import Cause, Role
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.inputs import doubted_inputs
from layerdiff.diagnosis.rules.remedies import changed_weights, remedy_for
from layerdiff.diagnosis.weigh import MOST_WEIGHED, Effect, largest, most_affected
from layerdiff.graph.model import Node
from layerdiff.judge.judgement import Reason, Status
from layerdiff.numerics.formats import is_unquantized_float
from layerdiff.numerics.locate import Concentration, concentrations
from layerdiff.numerics.stats import Tally, distance, gap

_MOST_WITH_WEIGHTS_COMPARED = 16  # faults; comparing means reading both models' weights for each


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """How a result differs from the replay on the same operands."""

    own_error: float | None
    steps: float | None  # for a quantized result
    differing: tuple[int, int] | None  # for a result that is no float: how many values, of how many
    non_finite: bool  # one has NaN or an infinity where the other has a number
    places: Sequence[Concentration]
    worst: Element | None  # given only for a single node
    same_in_reference: bool


@dataclass(frozen=True, kw_only=True)
class WrongResult(FindingFact):
    """A stretch that is wrong on its own operands. `also_in` are the ends of others with the same root."""

    cause: Cause = Cause.FAULT
    stretch: Sequence[Node]
    symptom: Reason | Deviation
    remedy: Fact
    also_in: Sequence[str] = ()
    moved_by_marking: float | None = None  # so far that the unmarked model may not have the fault


@dataclass(frozen=True)
class DeadFault(Fact):
    """A wrong node that no output depends on."""

    node: Node


@dataclass(frozen=True)
class MarkingMadeFault(Fact):
    """A node that is wrong only while tensors are returned."""

    node: Node


def find_candidate_faults(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    return _find(evidence, evidence.candidate, so_far)


def find_reference_faults(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    return _find(evidence, evidence.reference, so_far)


def _find(evidence: Evidence, side: SideEvidence, so_far: Conclusions) -> Conclusions:
    excused = {name for doubt in doubted_inputs(so_far) if doubt.side is side.role for name in doubt.readers}
    is_candidate, notes = side.role is Role.CANDIDATE, list[Fact]()
    by_node: dict[int, str] = {}
    for name in side.with_status(Status.FAULT):
        node = side.node(name)
        if name in excused:
            continue
        if node.index not in side.model.live:
            notes.append(DeadFault(node))
        elif is_candidate or not _same_on_both_sides(evidence, name):
            by_node.setdefault(node.index, name)
    groups = _grouped(side, list(by_node.values()))
    effects = evidence.weigher.own_errors(side, [group[0] for group in groups[:MOST_WEIGHED] if len(group) == 1])
    findings, accounted = [], set[str]()
    for group in groups:
        name, effect = group[0], effects.get(group[0])
        if is_candidate and effect and evidence.absent_when_plain(effect, side.judgements[name].sample):
            notes.append(MarkingMadeFault(side.node(name)))
        else:
            findings.append(_finding(evidence, side, group, effect))
            accounted |= evidence.model.reach([name]) | side.model.reach(group)
    return Conclusions(findings=findings, notes=notes, accounted=accounted)


def _same_on_both_sides(evidence: Evidence, name: str) -> bool:
    """Whether the candidate is wrong here, with the very values that the reference has."""
    judgement, tally = evidence.candidate.judgements.get(name), evidence.totals.get(name)
    return bool(judgement and judgement.status is Status.FAULT and tally and not tally.outside)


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


def _finding(evidence: Evidence, side: SideEvidence, group: list[str], effect: Effect | None) -> WrongResult:
    name = group[0]
    stretch, judgement = side.stretches[name], side.judgements[name]
    impact = evidence.impact(effect, judgement.sample)
    moved = _moved_by_marking(evidence, effect, judgement.sample) if effect and side.role is Role.CANDIDATE else None
    return WrongResult(
        nodes=list(dict.fromkeys(node for each in group for node in side.stretches[each].names)),
        side=side.role,
        tensor=name,
        sample=judgement.sample,
        impact=impact,
        share=impact.share if impact and not moved else None,
        stretch=stretch.working,
        symptom=judgement.reason or _deviation(evidence, side, name),
        remedy=remedy_for(side, stretch),
        also_in=[side.node(each).name for each in group[1:]],
        moved_by_marking=moved,
    )


def _deviation(evidence: Evidence, side: SideEvidence, name: str) -> Deviation:
    judgement = side.judgements[name]
    actual, exact = side.observed(name, judgement.sample), side.replay(name, judgement.sample).exact(name)
    tally = Tally(0, 0).add(actual, exact)
    numbers = actual.shape == exact.shape and exact.dtype.kind not in "USc"
    shared = side.role is Role.CANDIDATE and _same_on_both_sides(evidence, name)
    return Deviation(
        own_error=judgement.own_error,
        steps=judgement.steps,
        differing=None if is_unquantized_float(exact) else (tally.outside, tally.count),
        non_finite=not tally.finite,
        places=concentrations(gap(actual, exact)) if numbers else [],
        worst=tally.worst if len(side.stretches[name].working) == 1 else None,
        same_in_reference=shared and evidence.totals[name].count > 0,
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
