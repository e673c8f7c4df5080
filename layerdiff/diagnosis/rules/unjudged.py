"""What could not be judged or compared, and whether that leaves the verdict open."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.taken_over import taken_over
from layerdiff.graph.model import Node
from layerdiff.judge.judgement import Reason, Status
from layerdiff.numerics.formats import is_coarser


@dataclass(frozen=True)
class Unjudged(Fact):
    """Nodes that could not be judged, with the first one's reason or else the format that only its size suggests."""

    nodes: Sequence[str]
    reason: Reason | None
    guessed: Precision | None


@dataclass(frozen=True)
class Disputed(Fact):
    """The evaluators disagree on one of these, and an output depends on it."""

    unjudged: Unjudged


@dataclass(frozen=True)
class DiffersBelowUnjudged(Fact):
    """Outputs below these nodes differ by this much, and nothing else accounts for that."""

    unjudged: Unjudged
    error: float


@dataclass(frozen=True)
class Unverified(Fact):
    """Nodes that only the candidate's own runtime could evaluate, so that its agreement proves nothing."""

    nodes: Sequence[Node]


@dataclass(frozen=True)
class MissingOutputs(Fact):
    """One side lacks these or, if `only_plain`, the file of the unmarked model's outputs does."""

    outputs: Sequence[str]
    only_plain: bool = False


def find_unjudged(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    side, model = evidence.candidate, evidence.model
    names = [name for name in side.having() if _is_unsettled(evidence, name)]
    if not names:
        return Conclusions()
    nodes = list(dict.fromkeys(node for name in names for node in side.stretches[name].names))
    below = model.reach(set(names).difference(taken_over(evidence)))  # both sides go on from one value of those
    open_outputs = {name for name, tally in evidence.outputs.items() if tally.outside and name in below}
    counted = evidence.session.scope.outputs
    disputed = [
        name
        for name in names
        if side.judgements[name].status is Status.DISPUTED and not model.reach([name]).isdisjoint(counted)
    ]
    first = side.judgements[(disputed or names)[0]]
    unjudged, recorded = (
        Unjudged(nodes, first.reason, first.arithmetic),
        Conclusions(unjudged=nodes, open_outputs=open_outputs),
    )
    if disputed:
        return recorded + Conclusions(doubts=[Disputed(unjudged)])
    if unexplained := open_outputs.difference(so_far.accounted):
        return recorded + Conclusions(doubts=[DiffersBelowUnjudged(unjudged, _worst_error(evidence, unexplained))])
    return recorded + Conclusions(notes=[unjudged])


def _worst_error(evidence: Evidence, outputs: Collection[str]) -> float:
    """As the limit measures it. A state that is fed back has no limit, and stands in where nothing else differs."""
    errors = [gap.error for gap in evidence.overall.gaps if gap.output in outputs]
    return max(errors or [evidence.outputs[name].rel_l2 for name in outputs])


def _is_unsettled(evidence: Evidence, name: str) -> bool:
    side, declared = evidence.candidate, evidence.session.options.precision
    judgement = side.judgements[name]
    if judgement.status in (Status.UNJUDGED, Status.DISPUTED):
        return True
    # TF32 is TensorRT's default, so a stretch of its size needs no more proof. Other formats do.
    likely = judgement.arithmetic is Precision.TF32 and side.stretches[name].length > 1
    reported = declared is not None and is_coarser(judgement.arithmetic, declared)
    return judgement.presumed and not likely and not reported


def unverified_nodes(evidence: Evidence) -> list[str]:
    side = evidence.candidate
    return list(dict.fromkeys(node for name in side.having() for node in side.judgements[name].unverified))


def tell_of_unverified(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    nodes = [evidence.candidate.model.by_name[name] for name in unverified_nodes(evidence)]
    return Conclusions(notes=[Unverified(nodes)] if nodes else [])


def find_missing_outputs(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    missing = [name for name in evidence.session.scope.outputs if name not in evidence.outputs]
    plain = evidence.candidate.setup.saved_plain
    unchecked = [name for name in evidence.outputs if plain and name not in plain and name in evidence.model.producer]
    doubts = (MissingOutputs(missing), MissingOutputs(unchecked, only_plain=True))
    return Conclusions(doubts=[each for each in doubts if each.outputs])
