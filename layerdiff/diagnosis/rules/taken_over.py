"""Nodes that nothing here can compute: custom operators without a function, and noise that was drawn elsewhere.

The other side takes their results over, where there are any. That hides from the outputs all that happened above them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.core.text import near_miss
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.graph.draws import ignores_values
from layerdiff.graph.model import Node
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import is_unquantized_float


@dataclass(frozen=True)
class CustomOperators(Fact):
    """No function computes these `operators`. `missing` are the results of theirs that the candidate did not give."""

    operators: Sequence[str]
    taken_over: bool
    missing: Sequence[str]
    hint: str  # at a function of --ops with nearly such a name


@dataclass(frozen=True)
class NoiseTakenOver(Fact):
    """One side drew this noise elsewhere, and the other was given it."""

    nodes: Sequence[str]


@dataclass(frozen=True)
class OwnNoise(Fact):
    """The sides drew different noise for these tensors. `recordable` says that saving them would help."""

    tensors: Sequence[str]
    recordable: bool


@dataclass(frozen=True)
class UnseenAbove(Fact):
    """The node's result was taken over, and these operands were not observed, so nothing checks what leads to them."""

    node: Node
    operands: Sequence[str]


@dataclass(frozen=True)
class WrongOperand(Fact):
    """The node's result was taken over, so the outputs do not show that this operand is past the limit."""

    node: Node
    operand: str
    error: float


@dataclass(frozen=True)
class BrokenResult(Fact):
    """The result that was taken over has NaN or infinities, though the node's operands have none."""

    node: Node


@dataclass(frozen=True)
class NotMeasured(Fact):
    """Findings above this node have no measured effect on the outputs."""

    node: Node


def taken_over(evidence: Evidence) -> list[str]:
    """The tensors that both sides have from one of them."""
    return [name for side in evidence.sides for name in side.seen.borrowed]


def closed_nodes(evidence: Evidence) -> list[Node]:
    """The nodes whose results were taken over, though they depend on their operands' values."""
    model = evidence.model
    nodes = dict.fromkeys(model.producer[name] for name in taken_over(evidence))
    live = evidence.session.live(model)
    return [node for node in nodes if node.index in live and not ignores_values(node)]


def operand_errors(evidence: Evidence, nodes: Sequence[Node]) -> dict[str, float]:
    """Of those operands of these nodes that both sides showed."""
    return {name: evidence.totals[name].rel_l2 for node in nodes for name in node.reads if name in evidence.totals}


def spoiled_operands(evidence: Evidence, nodes: Sequence[Node]) -> dict[str, float]:
    """Those that are past the limit. The outputs do not show that."""
    limit, errors = evidence.session.options.max_error, operand_errors(evidence, nodes)
    return {name: error for name, error in errors.items() if not error <= limit and evidence.totals[name].outside}


def explain_taken_over(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    found = _custom_operators(evidence) + _noise(evidence)
    closed = closed_nodes(evidence)
    below_findings = evidence.model.reach(name for each in so_far.findings for name in each.own_tensors)
    hiding = [node for node in closed if not below_findings.isdisjoint(node.reads)]
    doubts = [each for node in closed if (each := _doubt_above(evidence, node, below_findings))]
    return found + Conclusions(notes=[NotMeasured(node) for node in hiding[:1]], doubts=doubts[:1])


def _custom_operators(evidence: Evidence) -> Conclusions:
    session, model, stand_ins = evidence.session, evidence.model, evidence.session.stand_ins
    nodes = [node for node in stand_ins.opaque(model) if node.index in model.live]
    inner = [each for node in nodes for each in stand_ins.custom_operators(model, node)]
    operators = list(dict.fromkeys(each.op for each in inner if not stand_ins.function_for(each)))
    used = [name for node in nodes for name in node.writes if name in model.consumers or name in model.outputs]
    judgements, lent = evidence.candidate.judgements, taken_over(evidence)
    missing = [name for name in used if name not in lent] if session.reference_lacks_operators else []
    if not missing and all(name in judgements and judgements[name].status is not Status.UNJUDGED for name in used):
        return Conclusions()
    spare = set(stand_ins.offered).difference(node.op for node in model.nodes)
    hint = next(filter(None, (near_miss(op, sorted(spare)) for op in operators)), "")
    fact = CustomOperators(operators or [node.op for node in nodes], not set(used).isdisjoint(lent), missing, hint)
    is_all_there_is = evidence.complete and not evidence.candidate.with_status(Status.SOUND, Status.FAULT)
    return Conclusions(doubts=[fact]) if missing or is_all_there_is else Conclusions(notes=[fact])


def _noise(evidence: Evidence) -> Conclusions:
    stand_ins, lent = evidence.session.stand_ins, taken_over(evidence)
    nodes = [] if stand_ins.same_noise else [node for node in stand_ins.random if node.index in evidence.model.live]
    notes: list[Fact] = []
    if given := [node.name for node in nodes if not set(node.writes).isdisjoint(lent)]:
        notes.append(NoiseTakenOver(given))
    if own := [name for node in nodes if node.name not in given for name in node.writes]:
        one_live = sum(side.setup.live for side in evidence.sides) == 1
        notes.append(OwnNoise(own, recordable=one_live and evidence.reference.seen.paired is None))
    return Conclusions(notes=notes)


def _has_non_finite(evidence: Evidence, names: Sequence[str]) -> bool:
    holders = (evidence.candidate.seen.trace, evidence.session.inputs)
    values = (
        each.get(name, at) for name in names for each in holders if name in each for at in evidence.session.samples
    )
    return any(is_unquantized_float(value) and not np.isfinite(value).all() for value in values)


def _doubt_above(evidence: Evidence, node: Node, below_findings: set[str]) -> Fact | None:
    side = evidence.candidate
    stretch = next((side.stretches[name] for name in node.writes if name in side.stretches), None)
    if stretch and any(not each.has(Trait.EXACT, Trait.ROUNDS_ONCE) for each in stretch.working[:-1]):
        unseen = {name for each in stretch.working[:-1] for name in each.writes}
        return UnseenAbove(node, [name for name in node.reads if name in unseen])
    if _has_non_finite(evidence, node.writes) and not _has_non_finite(evidence, node.reads):
        return BrokenResult(node)
    spoiled = spoiled_operands(evidence, [node])
    return next((WrongOperand(node, name, spoiled[name]) for name in spoiled if name not in below_findings), None)
