"""Notes on how far the verdict reaches. They come last, and change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import SIXTEEN_BIT, Cause
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.model import Node
from layerdiff.graph.repeats import multiplies
from layerdiff.graph.retype import inlined
from layerdiff.judge.algorithms import FP16_ACCUMULATOR
from layerdiff.judge.stretch import LONG_STRETCH


@dataclass(frozen=True)
class Allowed(Fact):
    """A finding that --allow accepted."""

    cause: Cause
    nodes: Sequence[str]


@dataclass(frozen=True)
class Unmarkable(Fact):
    """The candidate did not build with these tensors marked."""

    tensors: Sequence[str]


@dataclass(frozen=True)
class Mismatched(Fact):
    """In the candidate these names mean other tensors."""

    tensors: Sequence[str]


@dataclass(frozen=True)
class JudgedAsAWhole(Fact):
    """The longest stretch, whose rounding could hide a small fault."""

    nodes: Sequence[Node]


@dataclass(frozen=True)
class MostlyPadding(Fact):
    """An output that errs past the limit, but at its real positions by under half as much."""

    output: str
    real_error: float


@dataclass(frozen=True)
class RowsMaySwap(Fact):
    """These outputs lie behind a ranking, so no tolerance is sure to hold for them."""

    outputs: Sequence[str]


@dataclass(frozen=True)
class LeftInFp32(Fact):
    """The model was converted for --precision, and these nodes could not be."""

    nodes: Sequence[Node]


@dataclass(frozen=True)
class SummedInFp16(Fact):
    """So many nodes' errors show an FP16 accumulator, which no emulation has."""

    nodes: int


@dataclass(frozen=True)
class SourceCaveat(Fact):
    """What a backend says of itself."""

    text: str


def add_caveats(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    side, limit = evidence.candidate, evidence.session.options.max_error
    notes: list[Fact] = [Allowed(each.cause, each.nodes) for each in so_far.findings if is_allowed(evidence, each)]
    passes = all(is_allowed(evidence, each) for each in so_far.findings)
    if side.seen.refused:
        notes.append(Unmarkable(side.seen.refused))
    if side.mismatched:
        notes.append(Mismatched(side.mismatched))
    longest = max((stretch.working for stretch in side.stretches.values()), key=len, default=[])
    if passes and len(longest) >= LONG_STRETCH:
        notes.append(JudgedAsAWhole(longest))
    for name in (
        each for padding in evidence.session.padding for each in padding.axes if each in evidence.overall.results
    ):
        real = max(gap.error for gap in evidence.overall.gaps if gap.output == name)
        if evidence.overall_outputs[name].rel_l2 > max(2 * real, limit):
            notes.append(MostlyPadding(name, real))
    if passes and so_far.beyond_fp32(evidence):
        ranked = [name for name in evidence.outputs if name in evidence.model.ranked]
        notes += [RowsMaySwap(ranked)] if ranked else []
    if unconverted := _left_in_fp32(evidence):
        notes.append(LeftInFp32(unconverted))
    summed = side.having(lambda each: FP16_ACCUMULATOR in (each.detail or ""))
    if summed and (side.assumed.shader or any(each.cause is Cause.AMPLIFIED for each in so_far.findings)):
        notes.append(SummedInFp16(len(summed)))
    own = (text for each in evidence.sides for text in each.setup.source.caveats(each.setup.model))
    notes += map(SourceCaveat, dict.fromkeys(own))
    return Conclusions(notes=notes)


def _left_in_fp32(evidence: Evidence) -> list[Node]:
    setup, model = evidence.candidate.setup, evidence.candidate.setup.model
    precision = evidence.session.options.precision
    if not setup.live or setup.picks_own_formats or precision not in SIXTEEN_BIT:
        return []
    graphs = AllGraphs(inlined(model))
    nodes = graphs.unconvertible(precision)
    # A standard node without products, such as NonMaxSuppression, stays in FP32 in every conversion.
    return nodes if any(not node.standard or multiplies(node) or node in graphs.closed for node in nodes) else []
