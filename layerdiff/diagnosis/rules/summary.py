"""The facts behind the last line of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerdiff.core.report import Metric
from layerdiff.core.vocabulary import Cause, Precision, Role
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.rules.finer import Finer, way_to_fp32
from layerdiff.judge.judgement import Status
from layerdiff.judge.stretch import LONG_STRETCH

Method = tuple[Precision, str | None]  # an arithmetic and, for FP32, the algorithm that made it coarse


@dataclass(frozen=True)
class Arithmetic(Fact):
    """The operators that ran coarsely on one side, by how they did."""

    side: Role
    ops: Mapping[Method, Sequence[str]]
    by_size_alone: bool  # some stretch is too long to say which of its nodes ran so
    tf32_default_of: str | None  # the runtime whose default that is, if the user chose no precision


@dataclass(frozen=True)
class Findings(Fact):
    """The findings that were not allowed."""

    findings: Sequence[FindingFact]


@dataclass(frozen=True)
class OnlyAmplified(Fact):
    """The one finding is that rounding costs too much."""

    arithmetic: Sequence[Arithmetic]


@dataclass(frozen=True)
class OutsideTolerance(Fact):
    """These outputs fail the given tolerance, and there is no finding to blame."""

    outputs: Sequence[str]


@dataclass(frozen=True)
class Unmet(Fact):
    """These requirements fail, and there is no finding to blame."""

    metrics: Sequence[Metric]
    unreachable: bool  # the reference fails one of them too
    beside_allowed: bool


@dataclass(frozen=True)
class Doubts(Fact):
    """Why the run cannot be called sound."""

    doubts: Sequence[Fact]


@dataclass(frozen=True)
class Cost(Fact):
    """The error of the worst output, sample and part. The table of outputs counts padding, and this may not."""

    error: float
    without_padding: bool = False


@dataclass(frozen=True, kw_only=True)
class Rounding(Fact):
    """Coarse arithmetic explains every difference, but for any findings that were allowed."""

    cost: Cost
    arithmetic: Sequence[Arithmetic]
    finer: Finer | None
    quantized: bool
    beside_allowed: bool
    tolerance_given: bool
    required: bool  # there are requirements, and they hold
    magnitude: float | None  # of the float outputs that leave the default tolerance, if any do


@dataclass(frozen=True)
class Match(Fact):
    """Nothing but FP32 rounding, which costs the outputs this much."""

    cost: Cost
    of_judged_only: bool = False  # some result was taken over from the candidate, so the outputs prove little


def of_findings(evidence: Evidence, findings: Sequence[FindingFact]) -> Fact:
    if [finding.cause for finding in findings] == [Cause.AMPLIFIED]:
        return OnlyAmplified([_arithmetic(side) for side in evidence.sides])
    return Findings(findings)


def of_rounding(evidence: Evidence, cost: Cost, *, beside_allowed: bool) -> Rounding:
    tallies = [tally for name, tally in evidence.overall_outputs.items() if name not in evidence.session.scope.state]
    outside = [tally for tally in tallies if tally.outside and not tally.exact and tally.finite]
    return Rounding(
        cost=cost,
        arithmetic=[_arithmetic(side) for side in evidence.sides],
        finer=way_to_fp32(evidence),
        quantized=evidence.session.quantized,
        beside_allowed=beside_allowed,
        tolerance_given=evidence.session.options.tolerance_given,
        required=bool(evidence.overall.metrics),
        magnitude=max((tally.magnitude for tally in outside), default=None),
    )


def _arithmetic(side: SideEvidence) -> Arithmetic:
    ops: dict[Method, list[str]] = {}
    by_size_alone, traits = False, side.setup.traits
    for name in side.having(lambda judgement: judgement.coarse and judgement.arithmetic):
        judgement, nodes = side.judgements[name], side.stretches[name].working
        by_size_alone |= len(nodes) >= LONG_STRETCH
        if judgement.status is Status.SOUND and judgement.arithmetic:
            algorithm = judgement.detail if judgement.arithmetic is Precision.FP32 else None
            ops.setdefault((judgement.arithmetic, algorithm), []).extend(node.op for node in nodes)
    return Arithmetic(side.role, ops, by_size_alone, traits.tf32_default_of if traits.side.precision is None else None)
