"""What each node costs the outputs.

A *splice* is the candidate's marked run up to some tensor, continued from there without error. Two splices differ by
just what the nodes between their ends did. That takes a run each, so only blocks and the costliest nodes in them are
weighed alone.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from layerdiff.core.blocks import sections_of
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Layer, Quantizer
from layerdiff.core.vocabulary import Harmless
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import FindingFact
from layerdiff.diagnosis.limit import error_of
from layerdiff.graph.files import weight_bytes
from layerdiff.graph.inject import Replaceable
from layerdiff.graph.mark import likely_type
from layerdiff.graph.measure import multiply_accumulates
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import is_unquantized_float

_WORK = 8 << 30  # bytes that all splices together may touch, which takes two cores a second or two
_A_NODE = 32 << 10  # bytes that take as long as starting one node does
_PRODUCTS_IN_A_BYTE = 16  # multiply-accumulates that take as long as a byte does
_MOST_SPLICES = 24  # enough for a dozen blocks, and then to halve the costliest down to single nodes
_FEWEST_SPLICES = 8  # fewer would tell no block from the next
_SEARCHED = 3  # blocks, the costliest, in which single nodes are looked for
# Roundings add in squares, and a bias adds up to more. Spans that come to this many times the whole are no shares of
# it: any change at all then moves the outputs as far, as in a model that flips quantization steps.
_NO_SHARES = 3
_NEGLIGIBLE = 0.01  # of the largest own error in a span; such is a node that ran in FP32 among coarser ones


@dataclass(frozen=True)
class Span:
    """The tensors from `start` up to `stop`, among those that err, and what they cost together."""

    start: int
    stop: int
    cost: float | None  # None if the outputs were NaN or infinite before

    def __len__(self) -> int:
        return self.stop - self.start


def add_costs(
    evidence: Evidence, rows: Sequence[Layer], findings: Sequence[FindingFact], quantizers: Sequence[Quantizer]
) -> None:
    """Fills in `cost`, where it can be measured. A finding's row gets the figure that its sentence has."""
    by_tensor = {row.tensor: row for row in rows}
    if quantizers:
        _add_quantizers(evidence, by_tensor, quantizers)
    elif _can_splice(evidence):
        _add_spliced(evidence, rows, {each.tensor for each in findings if each.nodes})
    for finding in findings:
        if finding.impact and finding.nodes and finding.tensor in by_tensor:
            by_tensor[finding.tensor].cost, by_tensor[finding.tensor].cost_estimated = finding.impact.size, False


def _add_quantizers(evidence: Evidence, rows: dict[str, Layer], quantizers: Sequence[Quantizer]) -> None:
    stretches = evidence.candidate.stretches
    judged_with = {node.name: rows[name] for name in reversed(rows) for node in stretches[name].nodes}
    for quantizer in quantizers:
        if quantizer.cost is not None and (row := judged_with.get(quantizer.node)):
            row.cost = math.hypot(row.cost or 0.0, quantizer.cost)
            row.cost_estimated |= quantizer.estimated


def _can_splice(evidence: Evidence) -> bool:
    """A splice rounds as FP32 does, so it cannot weigh that. Tensors of several builds make no one run."""
    side = evidence.candidate
    is_one_run = evidence.complete and (len(side.seen.trace.stores) == 1 or side.seen.pieced)
    is_coarse = any(each.coarse and each.status is Status.SOUND for each in side.judgements.values())
    return is_one_run and is_coarse and not evidence.session.quantized and evidence.session.lent is None


def _add_spliced(evidence: Evidence, rows: Sequence[Layer], blamed: set[str | None]) -> None:
    session = evidence.session
    observed = sum(store.size() for store in evidence.candidate.seen.trace.stores) // len(session.inputs)
    tensors = max(sum(session.sizes.values()), observed)  # sizes that depend on values cannot be inferred
    one_run = weight_bytes(session.model) + tensors + _A_NODE * len(session.model.nodes)
    budget = min(_WORK // max(one_run, _multiply_accumulates(evidence) // _PRODUCTS_IN_A_BYTE), _MOST_SPLICES)
    if budget < _FEWEST_SPLICES or one_run > session.workspace.memory:
        return
    splices = _Splices(evidence, rows)
    if not splices.erring or not splices.outputs:
        return
    session.progress("Weighing the blocks")
    try:
        ends = _first_ends(rows, splices.erring, blamed, budget)
        spans = _weigh(splices, ends, len(ends) if blamed else budget)  # a finding has named the costliest node
    except RunFailure:
        return
    whole = splices.between(0, len(splices.erring)).cost or 0.0
    if math.hypot(*(span.cost or 0.0 for span in spans)) > _NO_SHARES * whole:
        return
    for row in rows:
        row.cost = 0.0 if row.own_error == 0 or row.tensor in session.model.static else None
    for span in spans:
        if span.cost is not None:
            _share_out(min(span.cost, whole), splices.erring[span.start : span.stop], blamed)


def _multiply_accumulates(evidence: Evidence) -> int:
    """Of a run on the first sample, by the shapes that were seen."""
    model, inputs, seen = evidence.model, evidence.session.inputs, evidence.candidate.seen.trace

    def shape_of(name: str) -> tuple[int, ...] | None:
        if name in model.initializers:
            return tuple(model.initializers[name].dims)
        holder = inputs if name in inputs else seen.owners.get(name)
        return None if holder is None else holder.shape(name)

    return sum(multiply_accumulates(node, shape_of) for node in model.nodes if node.has(Trait.WORK_COUNTED))


def _share_out(cost: float, members: Sequence[Layer], blamed: set[str | None]) -> None:
    """Equally, in squares. Beside a node that is wrong or overflows, what the others cost cannot be told."""
    for row in members:
        row.cost = 0.0 if row.harmless is Harmless.MASK and len(members) > 1 else None
    sharing = [row for row in members if row.cost is None]
    gross = [row for row in sharing if row.tensor in blamed or row.errs_grossly]
    largest = max((row.own_error or 0 for row in sharing), default=0.0)
    sharing = gross or [row for row in sharing if (row.own_error or largest) >= _NEGLIGIBLE * largest]
    for row in sharing:
        row.cost, row.cost_estimated = cost / math.sqrt(len(sharing)), len(members) > 1 and cost > 0


def _first_ends(rows: Sequence[Layer], erring: Sequence[Layer], blamed: set[str | None], budget: int) -> list[int]:
    """Each node by itself if there are few. Else the blocks, which leave a third of the budget for the search."""
    if len(erring) < budget:
        return list(range(len(erring) + 1))
    section = {rows[at].tensor: number for number, block in enumerate(sections_of(rows)) for at in block.rows}
    borders = [at for at in range(1, len(erring)) if section[erring[at].tensor] != section[erring[at - 1].tensor]]
    apart = [end for at, row in enumerate(erring) if row.tensor in blamed for end in (at, at + 1)][: budget // 4]
    room = 2 * budget // 3 - len(apart)
    spread = {borders[at * len(borders) // room] for at in range(room)} if borders else set()
    return sorted({0, *spread, *apart, len(erring)})


def _weigh(splices: "_Splices", ends: Sequence[int], budget: int) -> list[Span]:
    """The search halves the span whose nodes cost most on average, so it ends at single nodes, however even all are."""
    splices.prepare(ends)
    splices.run(ends)
    spans = [splices.between(start, stop) for start, stop in pairwise(ends)]

    def promise(span: Span) -> float:
        return (span.cost or 0.0) / math.sqrt(len(span))

    searched = sorted((each for each in spans if len(each) > 1 and each.cost), key=lambda each: -(each.cost or 0))
    searched = [span for span in searched[:_SEARCHED] if len(span) <= 2 ** (budget - len(ends))]  # can be halved to one
    if searched:
        splices.prepare(end for span in searched for end in range(span.start + 1, span.stop))
    for _ in range(budget - len(ends)):
        if not searched:
            break
        span = max(searched, key=promise)
        splices.run([middle := (span.start + span.stop) // 2])
        halves = [splices.between(span.start, middle), splices.between(middle, span.stop)]
        spans = [*(each for each in spans if each is not span), *halves]
        searched = [each for each in (*searched, *halves) if each is not span and len(each) > 1 and each.cost]
    return spans


class _Splices:
    """The splices of the worst sample. The one at `end` has the errors of the first `end` rows in `erring`."""

    def __init__(self, evidence: Evidence, rows: Sequence[Layer]) -> None:
        self._evidence, model = evidence, evidence.model
        standing = evidence.ledger.standing
        self._sample = worst.sample if (worst := standing.worst(coarse=True)) else 0
        taken = [row for row in rows if self._can_be_taken(row)]
        self.erring = [row for row in taken if row.own_error != 0]
        results = [name for name in standing.results if name not in evidence.session.scope.state] or standing.results
        self.outputs = [name for name in results if is_unquantized_float(standing.expected.get(name, self._sample))]
        self._places = {row.tensor: at for at, row in enumerate(taken)}
        self._needed_until = dict(self._places)  # the last place that is computed from it
        for name, place in self._places.items():
            for node in model.behind([name], lambda each: each in self._places or each in model.static):
                self._needed_until |= {each: place for each in node.reads if each in self._places}
        ends = [name for node in model.behind(self.outputs, self._places.__contains__) for name in node.reads]
        self._needed_until |= {name: len(taken) for name in (*ends, *self.outputs) if name in self._places}
        self._results: dict[int, tuple[Store, int]] = {}

    def _can_be_taken(self, row: Layer) -> bool:
        """A constant's rounding counts for the node that reads it."""
        side, model = self._evidence.candidate, self._evidence.model
        if row.tensor in model.static or row.reference_shape is not None or row.tensor not in model.producer:
            return False
        is_float = is_unquantized_float(side.observed(row.tensor, self._sample))
        is_declared_float = likely_type(model, row.tensor).kind == "f"
        return is_float and is_declared_float and side.judgements[row.tensor].status is not Status.CLEARED

    def _crossing(self, end: int) -> list[str]:
        """What the rest of the model reads of the nodes before."""
        if not end:
            return []
        last = self._places[self.erring[end - 1].tensor]
        return [name for name, place in self._places.items() if place <= last < self._needed_until[name]]

    def prepare(self, ends: Iterable[int]) -> None:
        """One build serves the splices at all of these."""
        model, places = self._evidence.model, [self._places[self.erring[end - 1].tensor] for end in ends if end]
        names = [name for name, at in self._places.items() if any(at <= x < self._needed_until[name] for x in places)]
        self._graph = Replaceable(model, {name: likely_type(model, name) for name in names})

    def run(self, ends: Sequence[int]) -> None:
        session, side = self._evidence.session, self._evidence.candidate
        sample = session.inputs.sample(self._sample)
        values = ({name: side.observed(name, self._sample) for name in self._crossing(end)} for end in ends)
        inputs = Store.write(session.scratch.new("trials"), (self._graph.feeds(sample, each) for each in values))
        results = session.trials(self._graph.model, inputs)
        session.scratch.discard(inputs.folder)
        self._results |= {end: (results, number) for number, end in enumerate(ends)}

    def between(self, start: int, stop: int) -> Span:
        def error(first: int, second: int) -> float:
            (before, at), (after, then) = self._results[first], self._results[second]
            layout = self._evidence.ledger.layout
            return max(error_of(layout, x, self._sample, after.get(x, then), before.get(x, at)) for x in self.outputs)

        return Span(start, stop, error(start, stop) if math.isfinite(error(0, start)) else None)
