"""Saved outputs that were probably made from other inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.input_search import read_inputs
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.remedies import MarkNarrower, narrower_marking
from layerdiff.diagnosis.why import explain
from layerdiff.judge.judgement import Status

_MOST_EXPLAINED = 2  # readers; with other inputs, each search is in vain
_UNRELATED = 0.25  # own error; another image or another sentence is off by about 1, and one with a like background less


@dataclass(frozen=True)
class OtherInputs(Fact):
    """Every reader of this input is wrong, and `sound` nodes below are right. Else `nodes` are to blame."""

    input: str
    side: Role
    readers: Sequence[str]  # their tensors, which no other rule may blame
    sound: int
    nodes: Sequence[str]
    narrowing: MarkNarrower | None


def find_other_inputs(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    doubts = []
    for side in (each for each in evidence.sides if each.setup.traits.inputs_unchecked):
        readers = {name: _readers(side, name) for name in evidence.session.inputs.names}
        wrong = {name: tensors for name, tensors in readers.items() if _all_look_wrong(side, tensors)}
        wrong = {name: tensors for name, tensors in wrong.items() if not _have_own_causes(evidence, side, tensors)}
        explained = {tensor for tensors in wrong.values() for tensor in tensors}
        sound = side.model.reach(explained).intersection(side.with_status(Status.SOUND))
        if explained.isdisjoint(side.model.outputs):  # a wrong output with nothing seen before it shows no cause
            for name, tensors in wrong.items():
                first = side.stretches[tensors[0]]
                narrowing = narrower_marking(side, first)
                doubts.append(OtherInputs(name, side.role, tensors, len(sound), first.names, narrowing))
    return Conclusions(doubts=doubts[:1], excused=[(each.side, name) for each in doubts for name in each.readers])


def _all_look_wrong(side: SideEvidence, readers: Sequence[str]) -> bool:
    """Either several that share no node are wrong, or the result has nothing to do with this input."""
    if not readers or any(side.judgements[name].status is not Status.FAULT for name in readers):
        return False
    nodes = [
        node for name in {side.node(name): name for name in readers}.values() for node in side.stretches[name].names
    ]
    several = len(set(map(side.node, readers))) > 1 and len(nodes) == len(set(nodes))
    return several or all(not (side.judgements[name].own_error or 0) < _UNRELATED for name in readers)


def _have_own_causes(evidence: Evidence, side: SideEvidence, readers: Sequence[str]) -> bool:
    """A reader whose result follows from the given input, once the node is changed, did get that input."""
    return any(explain(evidence, side, name).is_the_nodes_own for name in readers[:_MOST_EXPLAINED])


def _readers(side: SideEvidence, name: str) -> list[str]:
    """The judged tensors whose stretch reads this input's values."""
    return [
        target
        for target, stretch in side.stretches.items()
        if target not in side.model.static and name in read_inputs(stretch, side.inputs)
    ]


def doubted_inputs(so_far: Conclusions) -> bool:
    return bool(so_far.excused)
