"""Decisions that fell the other way although each was sound on its own inputs. That is rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status
from layerdiff.judge.replay import decides

_OTHER_CODES = 1e-6  # relative L2: the same codes, times the same scale, agree within a few FP32 roundings


@dataclass(frozen=True)
class RowsReordered(Fact):
    """This output holds the reference's rows in another order."""

    output: str


@dataclass(frozen=True)
class NearTies(Fact):
    """These nodes decided otherwise than the reference's, which is why these outputs are past their limit."""

    nodes: Sequence[str]
    outputs: Sequence[str]


def explain_near_ties(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    side = evidence.candidate
    flipped = [name for name in side.with_status(Status.SOUND) if _flipped(evidence, name)]
    flipped = [name for name in flipped if name not in so_far.accounted]
    # No near-tie excuses a requirement that fails.
    past = [
        name for name, each in so_far.past_limit(evidence).items() if name not in so_far.accounted and not each.unmet
    ]
    reordered = [name for name in _only_reordered(evidence) if name not in so_far.accounted]
    below = evidence.model.reach(flipped)
    excused = reordered + _explained(evidence, so_far, flipped, [n for n in past if n in below and n not in reordered])
    notes: list[Fact] = [RowsReordered(name) for name in reordered]
    if flipped:
        notes.append(NearTies(list(dict.fromkeys(side.node(name).name for name in flipped)), excused))
    accounted = [] if evidence.session.options.tolerance_given else excused
    return Conclusions(notes=notes, accounted=accounted, stepped=bool(flipped or accounted))


def _flipped(evidence: Evidence, name: str) -> bool:
    """Whether this is the result of a decision, and differs from the reference's."""
    stretch, tally = evidence.candidate.stretches[name], evidence.totals.get(name)
    if tally is None or not tally.outside:
        return False
    if stretch.last.op == "DequantizeLinear" and evidence.reference.seen.paired:
        return tally.rel_l2 > _OTHER_CODES  # the codes themselves were not seen on both sides
    if not any(map(decides, stretch.working)):
        return False
    if any(node.has(Trait.QUANTIZED) for node in stretch.working):
        return not evidence.session.quantized
    if stretch.last.op == "EfficientNMS_TRT" and not tally.exact:  # its boxes and scores also carry plain rounding
        return evidence.incoming(name) <= evidence.session.options.max_error < tally.rel_l2
    stepped = tally.exact or (decides(stretch.last) and stretch.last.op != "TopK")
    return stepped and evidence.incoming(name) <= evidence.session.options.max_error


def _only_reordered(evidence: Evidence) -> list[str]:
    """The outputs that would be past their limit in some sample, but are in none once their rows are in order."""
    standing = evidence.ledger.standing
    otherwise_past = {gap.output for gap in standing.gaps if gap.past and not gap.reordered} | standing.freed
    return list(
        dict.fromkeys(gap.output for gap in standing.gaps if gap.reordered and gap.output not in otherwise_past)
    )


def _explained(evidence: Evidence, so_far: Conclusions, flipped: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """The outputs that are within their limit of a sound run that decides as the candidate did."""
    ledger = evidence.ledger_without(so_far.struck, flipped) if outputs else None
    if ledger is None:
        return []
    # The decisions are the marked run's. The unmarked one may have met other ties, and has been held against it.
    marked = evidence.candidate.seen.trace
    still_past = [standing.misses(coarse=True) for standing in (ledger.standing, replace(ledger.standing, run=marked))]
    return [name for name in outputs if name in marked and not all(name in each for each in still_past)]
