"""A quantized form against its float model: which quantizer costs the outputs most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Quantizer
from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Excess, Fact, FindingFact, Limit
from layerdiff.diagnosis.quantizers.ranking import MOST_SAMPLES, Ranking, rank
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.graph.float_types import narrow_formats
from layerdiff.numerics.formats import coarsest
from layerdiff.session.numbering import Numbering

_NEGLIGIBLE = 1e-3  # the two float graphs may order their sums differently
_ROUNDINGS = 8  # what it costs a deep model, in units of the format, that its other weights have 16 bits
_CLIPPING = 0.005  # of the values; calibrators clip a far smaller tail on purpose
_UNDERUSED = 0.25  # of the range, which wastes two of the bits


@dataclass(frozen=True, kw_only=True)
class CostlyQuantizer(FindingFact):
    """Quantization takes the outputs past their limit, and `top` costs most. A `rival` costs over half as much."""

    cause: Cause = Cause.QUANTIZATION
    excess: Excess
    numbering: Numbering
    limit: Limit
    top: Quantizer
    rival: Quantizer | None
    too_narrow: bool
    too_coarse: bool


@dataclass(frozen=True)
class WeighingFailed(Fact):
    """The quantized model does not run with its quantizers taken out. These are the runtime's words."""

    words: str


@dataclass(frozen=True)
class WeighedOnFewSamples(Fact):
    """Only so many samples or steps were used, half of them the worst."""

    samples: int
    are_steps: bool


@dataclass(frozen=True)
class UnweighedQuantizers(Fact):
    """The float model does not hold the values that these codes stand for."""

    codes: Sequence[str]
    model: str


@dataclass(frozen=True)
class OtherDifference(Fact):
    """With every weighed quantizer taken out, the quantized model is still off by this much."""

    error: float
    quantized: str
    model: str


@dataclass(frozen=True)
class NoKnownQuantizer(Fact):
    """The outputs are past their limit, and there is no quantizer to rank."""


def rank_quantizers(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    session = evidence.session
    found = Conclusions(coarse=True, accounted=evidence.model.outputs)
    try:
        ranking = rank(evidence.overall)
    except RunFailure as error:
        return found + Conclusions(doubts=[WeighingFailed(error.words)])
    rows, errors = [row for _, row in ranking.rows], _errors_past_limit(evidence, so_far)
    found += Conclusions(quantizers=rows, notes=_limits(evidence, ranking))
    rounding = _ROUNDINGS * coarsest(narrow_formats(session.candidate.model)).unit
    if ranking.residue > max(_NEGLIGIBLE, rounding):
        other = [OtherDifference(ranking.residue, session.candidate.model.label, session.model.label)]
        if ranking.residue > max((row.worst_cost or 0 for row in rows), default=0):
            return found + (Conclusions(doubts=other) if errors else Conclusions(notes=other))
        found += Conclusions(notes=other)
    if not errors:
        return found
    if not rows:
        return found + Conclusions(doubts=[NoKnownQuantizer()])
    return found + Conclusions(
        findings=[_finding(evidence, rows, max(errors, key=lambda each: (bool(each.unmet), each.error)))]
    )


def _errors_past_limit(evidence: Evidence, so_far: Conclusions) -> list[Excess]:
    """Below another finding an output counts only if it is past the limit without that too, as when it is marked."""
    limit, errors = evidence.session.options.max_error, []
    for name, excess in (so_far + Conclusions(coarse=True)).past_limit(evidence).items():
        marked = evidence.totals[name].rel_l2 if name in evidence.totals else 0.0
        if so_far.has(Cause.OPTIMIZATION) and marked > limit:
            errors.append(replace(excess, error=marked))
        elif name not in so_far.accounted:
            errors.append(excess)
    return errors


def _limits(evidence: Evidence, ranking: Ranking) -> list[Fact]:
    notes: list[Fact] = []
    numbering = evidence.session.numbering
    if numbering.total > MOST_SAMPLES:
        notes.append(WeighedOnFewSamples(MOST_SAMPLES, bool(numbering.steps)))
    if ranking.unknown:
        notes.append(UnweighedQuantizers([site.codes for site in ranking.unknown], evidence.model.label))
    return notes


def _finding(evidence: Evidence, rows: Sequence[Quantizer], excess: Excess) -> CostlyQuantizer:
    """The limit is for each sample, so it names the quantizer that costs most in any."""
    rows = sorted(rows, key=lambda row: -(row.worst_cost or 0))
    top, cost, error = rows[0], rows[0].worst_cost or 0.0, excess.error
    return CostlyQuantizer(
        nodes=[top.node],
        tensor=top.tensor,
        share=min(cost / error, 1.0) if error else None,
        sample=excess.sample,
        excess=excess,
        numbering=evidence.session.numbering,
        limit=Limit.of(evidence.session.options),
        top=top,
        rival=next((row for row in rows[1:2] if cost < 2 * (row.worst_cost or 0)), None),
        too_narrow=top.clipped > _CLIPPING,
        too_coarse=top.range_used < _UNDERUSED,
    )
