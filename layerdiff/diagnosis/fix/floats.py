"""Which nodes FP16 or BF16 cannot carry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.data.trace import Trace
from layerdiff.diagnosis.collect import Collector
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.fix.trials import FixSearch, KeptPart
from layerdiff.diagnosis.layout import Outputs
from layerdiff.diagnosis.screening import most_judged, spread
from layerdiff.diagnosis.weigh import Weigher, cost_of
from layerdiff.graph.float_types import convertible, opset_for
from layerdiff.graph.inject import Change
from layerdiff.graph.measure import multiply_accumulates
from layerdiff.graph.model import Model
from layerdiff.graph.opset import raise_opset
from layerdiff.graph.retype import retype
from layerdiff.judge.judgement import Event, Status
from layerdiff.numerics.formats import FORMATS, Array, Format, is_unquantized_float, widen
from layerdiff.session.excerpts import excerpt
from layerdiff.session.observe import Observer
from layerdiff.session.room import check_disk
from layerdiff.session.session import Session

_HEADROOM = 4  # other inputs may double a value, and so quadruple its square
_MOST_WEIGHED = 64  # each costs a run on the CPU, which is little beside the builds that a good order saves
_MOST_STEPS = 8  # whose tensors are looked at. The steps of a sequence are far more alike than samples are


@dataclass(frozen=True)
class NearLimit(Fact):
    """A tensor's values reach this, past or near the format's largest."""

    peak: float
    format: Format


@dataclass(frozen=True)
class Lossy(Fact):
    """In the narrow format a tensor suffers this event, or else its rounding costs the outputs this much."""

    event: Event | None
    cost: float


@dataclass(frozen=True)
class Touches(Fact):
    """A node writes or reads a tensor that must stay in FP32."""

    tensor: str
    writes: bool
    trouble: NearLimit | Lossy


@dataclass(frozen=True)
class NeededByTrial(Fact):
    """No single tensor explains it, but the target was missed without this node."""


class FloatSearch(FixSearch):
    """The parts are the nodes that can be converted."""

    def __init__(self, session: Session, reference: Outputs, precision: Precision) -> None:
        super().__init__(session, reference)
        self._format = FORMATS[precision]
        opset = opset_for(session.model, precision)
        self._model = raise_opset(session.model, opset) if opset > session.model.opset else session.model
        self._nodes = {node.name: node for node in convertible(self._model, precision)}
        self._reasons: dict[str, Touches] = {}

    @cached_property
    def _observer(self) -> Observer:
        """The reference's tensors, on the samples that are looked into. The trials run on all."""
        session = self.session
        most = _MOST_STEPS if session.feedback else most_judged(session)
        few = excerpt(session, session.samples if session.options.all_samples else spread(self.unfixed, most))
        session.progress("Running the reference")
        check_disk(few)
        observer = Observer(few, few.reference)
        observer.observe()
        return observer

    @cached_property
    def _seen(self) -> Trace:
        return self._observer.result().trace

    def make(self, kept: Sequence[str]) -> Model:
        return retype(self._model, self._format.name, self.session.scratch.new("retyped"), set(kept))

    def search(self) -> list[str] | None:
        needed = self._for_range()
        if self.outcome(needed).meets:
            return needed
        kept = self.fewest(needed, self._ranked(self.make(needed)))
        working = {name for name, node in self._nodes.items() if not self._model.static.issuperset(node.writes)}
        return None if kept is None or working.issubset(kept) else kept

    def describe(self, kept: Sequence[str]) -> list[KeptPart]:
        nodes = sorted((self._nodes[name] for name in kept), key=lambda node: node.index)
        return [KeptPart(node.name, node.op, self._reasons.get(node.name, NeededByTrial())) for node in nodes]

    @cached_property
    def work(self) -> dict[str, int]:
        """Each node's multiply-accumulates, on the first sample."""

        def shape_of(name: str) -> tuple[int, ...] | None:
            value = self._value(name, 0)
            return None if value is None else value.shape

        return {node.name: multiply_accumulates(node, shape_of) for node in self.session.model.nodes}

    def converted_share(self, kept: Sequence[str]) -> float | None:
        """Of the multiply-accumulates; None for a model without any."""
        converted = sum(size for name, size in self.work.items() if name in self._nodes and name not in kept)
        return converted / sum(self.work.values()) if any(self.work.values()) else None

    def _around(self, tensor: str, trouble: NearLimit | Lossy) -> list[str]:
        """A tensor stays FP32 only between an FP32 writer and FP32 readers."""
        names = []
        for node in (self._model.producer.get(tensor), *self._model.consumers.get(tensor, ())):
            if node and node.name in self._nodes:
                names.append(node.name)
                writes = tensor in node.writes
                if writes or node.name not in self._reasons:
                    self._reasons[node.name] = Touches(tensor, writes, trouble)
        return names

    def _value(self, name: str, sample: int) -> Array | None:
        for holder in (self._observer.session.inputs, self._seen):
            if name in holder:
                return holder.get(name, sample)
        return self.session.model.value(name)

    def _for_range(self) -> list[str]:
        """Values near or past the limit, unless an infinity in their place does no harm, as in a mask."""
        touched = dict.fromkeys(name for node in self._nodes.values() for name in (*node.reads, *node.writes))
        by_sample: dict[int, dict[str, float]] = {}
        for name in touched:
            peak, sample = self._peak(name)
            # A constant does not grow with the inputs, so it needs no headroom.
            limit = self._format.largest if name in self.session.model.static else self._format.largest / _HEADROOM
            if peak > limit:
                by_sample.setdefault(sample, {})[name] = peak
        needed = []
        for sample, peaks in sorted(by_sample.items()):
            for name in self._harmful(list(peaks), sample):
                needed += self._around(name, NearLimit(peaks[name], self._format))
        return list(dict.fromkeys(needed))

    def _peak(self, name: str) -> tuple[float, int]:
        """A float tensor's largest finite size in the reference run, and the sample that has it."""
        highest, at = 0.0, 0
        for sample in [0] if name in self.session.model.initializers else self._observer.session.samples:
            values = self._value(name, sample)
            if values is None or not is_unquantized_float(values) or not values.size:
                continue
            peak = max(float(values.max()), -float(values.min()))
            if not math.isfinite(peak):
                peak = float(np.abs(values[np.isfinite(values)]).max(initial=0))
            if peak > highest:
                highest, at = peak, sample
        return highest, at

    def _harmful(self, names: list[str], sample: int) -> list[str]:
        fmt, weigher = self._format, Weigher(self._observer.session, self._seen)
        limit = fmt.largest / _HEADROOM

        def overflowing(name: str) -> Change:
            values = widen(self._value(name, sample))
            far = (np.abs(values) > limit) & np.isfinite(values)
            # Converted constants stop at the limit. What is computed from the inputs overflows.
            end = fmt.largest if name in self.session.model.static else np.inf
            return Change(~far, np.where(far, np.copysign(end, values), 0.0))

        def changes(*chosen: str) -> dict[str, Change]:
            return {name: overflowing(name) for name in chosen}

        self.session.progress("Weighing the values near the limit")
        together = weigher.changes(names, [partial(changes, *names)], sample)
        if together and cost_of(together[0]) <= fmt.unit:
            return []
        trials = [partial(changes, name) for name in names]
        apart = weigher.changes(names, trials, sample) if len(names) <= _MOST_WEIGHED else None
        if apart is None:  # a mask's far values are all negative
            return [name for name in names if np.max(widen(self._value(name, sample))) > limit]
        return [name for name, effect in zip(names, apart, strict=True) if cost_of(effect) > fmt.unit]

    def _ranked(self, model: Model) -> list[list[str]]:
        """Groups of nodes by what their own error costs the outputs, and then all the others, the cheapest first."""
        collector = Collector(self._observer.session.with_candidate_model(model), self._observer)
        collector.candidate.observe()
        collector.measure()
        evidence = collector.evidence()
        side = evidence.candidate
        suspects = sorted(side.having(lambda each: each.coarse), key=partial(self._suspicion, evidence), reverse=True)
        self.session.progress("Weighing the errors")
        effects = evidence.weigher.own_errors(side, suspects[:_MOST_WEIGHED])
        costs = {name: cost_of(effect) for name, effect in effects.items()}
        groups = []
        for name in sorted(costs, key=costs.__getitem__, reverse=True):
            around = self._around(name, Lossy(side.judgements[name].event, costs[name]))
            groups.append([*around, *(node.name for node in side.stretches[name].nodes if node.name in self._nodes)])
        return groups + [[name] for name in sorted(self._nodes, key=lambda name: self.work.get(name, 0))]

    def _suspicion(self, evidence: Evidence, name: str) -> tuple[bool, float]:
        """Whether its values are grossly wrong; and its own error, times what its readers magnify that by."""
        judgement, totals = evidence.candidate.judgements[name], evidence.totals
        after = [each for node in evidence.model.consumers.get(name, ()) for each in node.writes if each in totals]
        gains = [min(totals[each].rel_l2, 1.0) / max(evidence.incoming(each), self._format.unit) for each in after]
        grave = judgement.status is Status.FAULT or judgement.breaks_values
        return grave, min(judgement.own_error or 0.0, 1.0) * max([1.0, *gains])
