"""Outputs past their limit although no node is wrong: rounding that grew."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.diagnosis.evidence import LARGE_SHARE, Evidence
from layerdiff.diagnosis.facts import FindingFact, Limit
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.diagnosis.weigh import MOST_WEIGHED, change_towards, share
from layerdiff.graph.inject import Change
from layerdiff.graph.model import Node
from layerdiff.numerics.formats import FP32, is_unquantized_float
from layerdiff.numerics.ops.base import FP32_UNIT

_MAGNIFIES = 3  # times the error that comes in; a node's own rounding and a plain product can double it
_LARGEST_COUNTED = 1e3  # relative error, so that infinite ones still rank by what came in


@dataclass(frozen=True)
class Magnifier:
    """A node that takes an error of `incoming`, or none but its operands' rounding, to `total`."""

    node: Node
    incoming: float
    total: float


@dataclass(frozen=True, kw_only=True)
class AmplifiedRounding(FindingFact):
    """The worst of the outputs that rounding alone takes past the limit."""

    cause: Cause = Cause.AMPLIFIED
    output: str
    error: float
    magnitude: float
    limit: Limit
    limit_too_tight: bool  # the error is of the usual size, and only the given tolerance rejects it
    precision: Precision
    retyping_helps: bool
    magnifier: Magnifier | None
    grows_most_at: Node | None  # where no node magnifies it


def find_amplified(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    if so_far.doubts:
        return Conclusions()
    # A given tolerance must hold whatever accounts for the error, so it fails alone if there is no finding to blame.
    strict = evidence.session.options.tolerance_given and all(is_allowed(evidence, each) for each in so_far.findings)
    if strict and so_far.findings:
        return Conclusions()
    past = [name for name in so_far.past_limit(evidence) if name not in so_far.open_outputs]
    past = [name for name in past if strict or name not in so_far.accounted]
    if not past:
        return Conclusions()
    worst = max(past, key=lambda name: evidence.outputs[name].rel_l2)
    return Conclusions(findings=[_finding(evidence, worst)], accounted=past)


def _finding(evidence: Evidence, output: str) -> AmplifiedRounding:
    side, totals, options = evidence.candidate, evidence.totals, evidence.session.options
    tally, sample = evidence.outputs[output], evidence.worst_sample(output)
    behind = [name for node in evidence.model.behind([output]) for name in node.writes]
    behind = [name for name in behind if name in totals and name in side.stretches]
    magnifier = grows_most_at = None
    if culprit := _first_reaching(evidence, _magnifying(evidence, behind), output, sample):
        magnifier = Magnifier(side.node(culprit), evidence.incoming(culprit), totals[culprit].rel_l2)
    else:
        culprit = max(behind, key=lambda name: totals[name].rel_l2 - evidence.incoming(name), default=output)
        grows_most_at = side.node(culprit) if len(behind) > 1 else None
    return AmplifiedRounding(
        nodes=side.stretches[culprit].names if culprit in side.stretches else [],
        tensor=culprit,
        sample=sample,
        share=1.0,
        output=output,
        error=tally.rel_l2,
        magnitude=tally.magnitude,
        limit=Limit.of(options),
        limit_too_tight=options.tolerance_given and tally.rel_l2 <= options.max_error and not tally.exact,
        precision=evidence.format.name,
        retyping_helps=not evidence.session.candidate.picks_own_formats,
        magnifier=magnifier,
        grows_most_at=grows_most_at,
    )


def _magnifying(evidence: Evidence, names: Sequence[str]) -> list[str]:
    """The tensors whose error is several times that of their operands, the steepest first."""
    one_rounding = FP32_UNIT if evidence.format is FP32 else evidence.format.unit
    gains = {
        name: min(evidence.totals[name].rel_l2, _LARGEST_COUNTED) / max(evidence.incoming(name), one_rounding)
        for name in names
    }
    return [name for name in sorted(gains, key=gains.__getitem__, reverse=True) if gains[name] >= _MAGNIFIES][
        :MOST_WEIGHED
    ]


def _first_reaching(evidence: Evidence, ranked: Sequence[str], output: str, sample: int) -> str | None:
    """The first whose error is what arrives, or cannot be weighed. A mean near zero errs hugely, and harmlessly."""
    ours, theirs = evidence.candidate.seen.trace, evidence.reference.seen.trace

    def total_error(name: str) -> dict[str, Change]:
        return {name: change_towards(ours.get(name, sample), theirs.get(name, sample))}

    floats = [name for name in ranked if is_unquantized_float(ours.get(name, sample))]
    usable = [name for name in floats if evidence.totals[name].reference_shape is None]
    trials = [partial(total_error, name) for name in usable]
    effects = evidence.weigher.changes(usable, trials, sample) if usable else None
    observed = {output: evidence.errors_in(sample)[output]}
    shares = {name: share(effect, observed) for name, effect in zip(usable, effects or [], strict=False)}
    return next((name for name in ranked if shares.get(name, 1.0) >= LARGE_SHARE), None)
