"""A candidate that computed in less than it was said to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import FindingFact
from layerdiff.diagnosis.rules.conclusions import Conclusions, accounted_by
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Node
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import is_coarser


@dataclass(frozen=True, kw_only=True)
class DescribedLower(FindingFact):
    """The engine itself says so: of its `layers` that compute, these many are in each coarser precision."""

    cause: Cause = Cause.LOWER_PRECISION
    declared: Precision
    lower: Mapping[str, int]
    layers: int


@dataclass(frozen=True, kw_only=True)
class ComputedLower(FindingFact):
    """The numbers say so, first in this stretch. If it is only `presumed`, nothing but the error's size does."""

    cause: Cause = Cause.LOWER_PRECISION
    declared: Precision
    found: Precision
    presumed: bool
    stretch: Sequence[Node]
    counts: Sequence[tuple[Precision, int]]  # tensors by their arithmetic, the commonest first


def find_lower_precision(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    declared = evidence.session.options.precision
    if declared is None:
        return Conclusions()
    return _by_description(evidence, declared) or _by_numbers(evidence, declared) or Conclusions()


def _is_lower(evidence: Evidence, found: str | None, declared: Precision) -> bool:
    """A trtexec command may name several precisions, and leaves the model's own types as they are."""
    command = evidence.session.options.trtexec
    if command is None or command.precision is not declared:
        return is_coarser(found, declared)
    named = (*command.build.precisions, *command.build.layer_precisions.values())
    return is_coarser(found, declared) and found not in (*named, *narrow_formats(evidence.candidate.setup.model))


def _by_description(evidence: Evidence, declared: Precision) -> Conclusions | None:
    described = evidence.candidate.setup.traits.layer_precisions or {}
    lower = {name: layers for name, layers in described.items() if _is_lower(evidence, name, declared)}
    if not lower:
        return None
    finding = DescribedLower(declared=declared, lower=lower, layers=sum(described.values()))
    return Conclusions(findings=[finding], accounted=evidence.model.outputs)


def _by_numbers(evidence: Evidence, declared: Precision) -> Conclusions | None:
    side = evidence.candidate
    lower = side.having(
        lambda each: each.status is Status.SOUND and each.coarse and _is_lower(evidence, each.arithmetic, declared)
    )
    judgements = [side.judgements[name] for name in lower]
    if not any(each.proven or each.presumed for each in judgements):
        return None
    first = next((name for name in lower if side.judgements[name].proven), lower[0])
    stretch, judgement = side.stretches[first], side.judgements[first]
    assert judgement.arithmetic is not None
    finding = ComputedLower(
        nodes=stretch.names,
        tensor=first,
        sample=judgement.sample,
        declared=declared,
        found=judgement.arithmetic,
        presumed=judgement.presumed,
        stretch=stretch.working,
        counts=Counter(each.arithmetic for each in judgements if each.arithmetic).most_common(),
    )
    return Conclusions(findings=[finding], accounted=accounted_by(evidence, finding, lower))
