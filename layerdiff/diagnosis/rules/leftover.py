"""Error that is left over: no finding explains it, and an honest run costs far less. That is never a pass."""

from dataclasses import dataclass

from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.honest import honest_cost
from layerdiff.diagnosis.ledger import Ledger, Row
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.rules.remedies import remedy_for
from layerdiff.graph.float_types import format_of
from layerdiff.judge.judgement import Reason, Status, Why
from layerdiff.judge.replay import decides
from layerdiff.judge.stretch import LONG_STRETCH

# Times the most that an honest run may cost. The replay has not blamed this output, so one emulation must be sure.
_FAR_PAST = 3


@dataclass(frozen=True)
class Leftover(Fact):
    """An output, or the part of it that is named, is off by `error`, where emulating its arithmetic costs `honest`."""

    output: str
    part: str | None
    error: float
    honest: float


@dataclass(frozen=True, kw_only=True)
class CostlyLeftover(FindingFact):
    """It is past the limit too. The `nodes` are those that were judged only as a whole."""

    cause: Cause = Cause.FAULT
    leftover: Leftover
    inputs_unchecked: bool
    remedy: Fact


def find_leftover(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    ledger, side = so_far.ledger or evidence.ledger, evidence.candidate
    rows = [row for row in ledger.rows if row.output in side.stretches and row.output not in so_far.accounted]
    measured = [(row, found) for row in rows if (found := _left_over(evidence, ledger, row))]
    # Where the replay was only unsure, the emulation may settle it. Below any other doubt, neither can tell.
    unsure = [side.judgements[name].reason for name in side.with_status(Status.UNJUDGED, Status.DISPUTED)]
    if not measured or (so_far.doubts and set(unsure) != {Reason(Why.BORDERLINE)}):
        return Conclusions()
    row, leftover = max(measured, key=lambda each: each[1].error)
    if leftover.error <= evidence.session.options.max_error:
        return Conclusions(doubts=[] if so_far.doubts else [leftover])
    stretch = side.stretches[row.output]
    finding = CostlyLeftover(
        nodes=stretch.names if len(stretch.working) >= LONG_STRETCH else [],
        tensor=row.output,
        sample=row.sample,
        leftover=leftover,
        inputs_unchecked=side.setup.traits.inputs_unchecked,
        remedy=remedy_for(side, stretch),
    )
    return Conclusions(findings=[finding], accounted=[each.output for each, _ in measured])


def _left_over(evidence: Evidence, ledger: Ledger, row: Row) -> Leftover | None:
    if ledger.is_fp32_noise(row) or not row.left.outside:
        return None
    if row.output in evidence.seen_node_by_node and ledger.is_as_marked(row, evidence.candidate.seen.trace):
        return None
    honest = None if _follows_a_decision(evidence, row.output) else honest_cost(evidence, ledger, row)
    if honest is None or honest.times <= _FAR_PAST:
        return None
    return Leftover(row.output, row.part.name if row.part else None, row.left.rel_l2, honest.error)


def _follows_a_decision(evidence: Evidence, output: str) -> bool:
    """One emulation need not meet the near-tie that the candidate met."""
    model = evidence.model
    deciding = [node for node in model.behind([output]) if decides(node) and not model.static.issuperset(node.writes)]
    return any(format_of(model, name) for node in deciding for name in node.reads[:1])
