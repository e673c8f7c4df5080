"""What to do about a node that computes a wrong result."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import SideEvidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.graph.model import Model
from layerdiff.judge.stretch import Stretch
from layerdiff.numerics.stats import Tally


@dataclass(frozen=True)
class ChooseAnotherReference(Fact):
    """The reference is the wrong one."""


@dataclass(frozen=True)
class RestoreOperator(Fact):
    """The candidate's own model has another operator there."""

    model: str
    op: str


@dataclass(frozen=True)
class RestoreAttributes(Fact):
    """The candidate's own model has other values for these attributes."""

    model: str
    attributes: Sequence[str]


@dataclass(frozen=True)
class RestoreWeights(Fact):
    """The candidate's own model has other values for these weights."""

    model: str
    weights: Sequence[str]


@dataclass(frozen=True)
class CompareModels(Fact):
    """The candidate runs another model, but no single difference was found."""

    model: str
    original: str


@dataclass(frozen=True)
class MarkNarrower(Fact):
    """A recording shows only the ends of this stretch, so another is needed with its inside marked."""

    model: str
    first: str
    last: str


@dataclass(frozen=True)
class RewriteNode(Fact):
    """The runtime itself is wrong. For a recording, that holds only if it was made from this model."""

    recorded: bool


def remedy_for(side: SideEvidence, stretch: Stretch) -> Fact:
    if side.role is Role.REFERENCE:
        return ChooseAnotherReference()
    if side.setup.model is not side.model:
        return _difference(side.model, side.setup.model, stretch)
    return narrower_marking(side, stretch) or RewriteNode(recorded=not side.setup.live)


def narrower_marking(side: SideEvidence, stretch: Stretch) -> MarkNarrower | None:
    if len(stretch.working) == 1 or side.setup.live:
        return None
    return MarkNarrower(side.setup.file or "model.onnx", stretch.working[0].name, stretch.last.name)


def changed_weights(model: Model, other: Model, stretch: Stretch) -> list[str]:
    """The weights of this stretch that the other model holds with other values."""
    read = [name for node in stretch.nodes for name in node.reads]
    shared = [name for name in read if name in model.initializers and name in other.initializers]
    return [name for name in shared if Tally().add(other.weight(name), model.weight(name)).outside]


def _difference(model: Model, other: Model, stretch: Stretch) -> Fact:
    node, twin = stretch.last, other.producer.get(stretch.targets[0])
    if twin and len(stretch.working) == 1:
        if twin.op != node.op:
            return RestoreOperator(other.label, twin.op)
        keys = {**twin.attributes, **node.attributes}
        if differing := [key for key in keys if twin.attributes.get(key) != node.attributes.get(key)]:
            return RestoreAttributes(other.label, differing)
    if changed := changed_weights(model, other, stretch):
        return RestoreWeights(other.label, changed)
    return CompareModels(other.label, model.label)
