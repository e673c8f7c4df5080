"""The nodes that a provider left to another."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.graph.model import graphs


@dataclass(frozen=True)
class HandedOver(Fact):
    """In the unmarked model, `provider` left these nodes to `other`. `ops` counts those that are the model's own."""

    role: Role
    provider: str
    other: str
    nodes: Sequence[str]
    ops: Mapping[str, int]


def handed_over(evidence: Evidence, role: Role) -> list[HandedOver]:
    placement = evidence.session.workspace.placements.get(evidence.side(role).setup.source)
    if placement is None:
        return []
    model = evidence.side(role).setup.model
    ops = {node.name: node.op_type for graph in graphs(model.proto.graph) for node in graph.node}
    order = {name: index for index, name in enumerate(ops)}
    found = []
    for other in dict.fromkeys(placement.elsewhere.values()):
        nodes = [name for name, provider in placement.elsewhere.items() if provider == other]
        nodes.sort(key=lambda name: order.get(name, len(order)))
        counted = Counter(ops[name] for name in nodes if name in ops)
        found.append(HandedOver(role, placement.provider, other, nodes, dict(counted.most_common())))
    return found


def tell_of_handed_over(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    return Conclusions(notes=[each for role in Role for each in handed_over(evidence, role)])
