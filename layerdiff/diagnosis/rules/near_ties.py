"""Decisions that fell the other way although each was sound on its own inputs. That is rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.diagnosis.evidence import LARGE_SHARE, Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.weigh import share
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status
from layerdiff.judge.replay import decides
from layerdiff.numerics import task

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
    after = evidence.model.reach(flipped)
    notes, excused = list[Fact](), []
    for name in so_far.past_limit(evidence):
        if name in so_far.accounted:
            continue
        if _only_reordered(evidence, name):
            notes.append(RowsReordered(name))
            excused.append(name)
        elif name in after and _follows_from(evidence, flipped, name):
            excused.append(name)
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
    stepped = tally.exact or (decides(stretch.last) and stretch.last.op != "TopK")
    return stepped and evidence.incoming(name) <= evidence.session.options.max_error


def _only_reordered(evidence: Evidence, output: str) -> bool:
    session = evidence.session
    return output in evidence.model.ranked and all(
        task.reordered(*evidence.shipped(output, sample), session.options.max_error) for sample in session.samples
    )


def _follows_from(evidence: Evidence, flipped: Sequence[str], output: str) -> bool:
    """Whether the candidate's decisions, put into the reference run, give this output its error, or may."""
    sample, trace = evidence.worst_sample(output), evidence.candidate.seen.trace
    effect = evidence.weigher.replacement({name: trace.get(name, sample) for name in flipped}, sample)
    if effect is None or output not in effect:
        return True
    return share(effect, {output: evidence.errors_in(sample)[output]}) >= LARGE_SHARE
