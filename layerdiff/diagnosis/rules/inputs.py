"""Saved outputs that were probably made from other inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.remedies import MarkNarrower, narrower_marking
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status


@dataclass(frozen=True)
class OtherInputs(Fact):
    """Every reader of this input looks faulty. `nodes` are to blame if the inputs are the same after all."""

    input: str
    side: Role
    readers: Sequence[str]  # their tensors, which no other rule may blame
    nodes: Sequence[str]
    narrowing: MarkNarrower | None


def find_other_inputs(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    doubts = []
    for side in evidence.sides:
        if not side.setup.traits.inputs_unchecked:
            continue
        for name in evidence.session.inputs.names:
            readers = _readers(side, name)
            if readers and all(side.judgements[each].status is Status.FAULT for each in readers):
                first = side.stretches[readers[0]]
                doubts.append(OtherInputs(name, side.role, readers, first.names, narrower_marking(side, first)))
    return Conclusions(doubts=doubts)


def _readers(side: SideEvidence, name: str) -> list[str]:
    """The judged tensors whose stretch reads this input's values."""
    return [
        target
        for target, stretch in side.stretches.items()
        if target not in side.model.static
        and any(name in node.reads and not node.has(Trait.READS_SHAPE) for node in stretch.working)
    ]


def doubted_inputs(so_far: Conclusions) -> list[OtherInputs]:
    return [doubt for doubt in so_far.doubts if isinstance(doubt, OtherInputs)]
