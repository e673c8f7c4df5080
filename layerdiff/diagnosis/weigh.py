"""How much of an error reaches the outputs: put it into the reference run, and look."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.limit import error_of
from layerdiff.graph.cut import cut, cut_for_values, declare_tensor, sources
from layerdiff.graph.draws import ignores_values
from layerdiff.graph.inject import Change, Injectable
from layerdiff.graph.mark import likely_type
from layerdiff.graph.model import Model
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.judgement import Reason, Why
from layerdiff.judge.trace import JudgedTrace
from layerdiff.numerics.formats import Array, is_unquantized_float, widen
from layerdiff.numerics.stats import Tally, gap, ratio
from layerdiff.session.session import Session

# Of findings or suspects of one kind, only the first few are weighed: each costs a run of the model below it.
MOST_WEIGHED = 8


class Shift(Tally):
    """How an error moves one output: the run with it against the run without.

    `left` is how far the candidate's shipped output is from the run with it, and `left_when_marked` its marked one.
    `cost` is the move as the limit measures it: in the worst part, and where there is no padding. So is
    `cost_left_when_marked`.
    """

    left = left_when_marked = cost = cost_left_when_marked = math.inf


Effect = dict[str, Shift]  # for each output that was reached
Trial = Callable[[], Mapping[str, Change]]  # called when its turn comes, so that only one is in memory


def change_towards(actual: Array, exact: Array, only: Array | None = None) -> Change:
    """A small error is added. A gross one replaces the value, since a zero or an infinity must arrive as one."""
    with np.errstate(all="ignore"):
        error = gap(actual, exact)
        if only is not None:
            error = np.where(only, error, 0.0)
        gross = np.isfinite(exact) & ~(np.abs(error) <= np.abs(widen(exact)) / 4)
        return Change(~gross, np.where(gross, widen(actual), np.where(np.isfinite(error), error, 0.0)))


def own_change(side: JudgedTrace, name: str, sample: int, *, event_only: bool = False) -> Change:
    """`event_only` leaves out the rounding, and keeps the elements that an overflow or the like has spoiled."""
    lost = side.on_sample(name, sample).lost if event_only else None
    return change_towards(side.observed(name, sample), side.replay(name, sample).exact(name), lost)


@dataclass(frozen=True)
class Weigher:
    """Experiments in the oracle, on the part of the model below some tensors. `reference` is what was observed.

    `shipped` and `marked` are the candidate's outputs, to hold the results against.
    """

    session: Session
    reference: Trace
    shipped: Trace = field(default_factory=Trace)
    marked: Trace = field(default_factory=Trace)

    def own_errors(self, side: JudgedTrace, names: Sequence[str], *, event_only: bool = False) -> dict[str, Effect]:
        """The effect of each tensor's own error alone. Those that cannot be weighed are left out."""

        def trial(name: str, sample: int) -> dict[str, Change]:
            return {name: own_change(side, name, sample, event_only=event_only)}

        found: dict[str, Effect] = {}
        floats_by_sample: dict[int, list[str]] = {}
        for name in names:
            if name not in self.session.model.producer:
                continue
            judgement = side.judgements[name]
            actual = side.observed(name, judgement.sample)
            if is_unquantized_float(actual) and not judgement.reason:
                floats_by_sample.setdefault(judgement.sample, []).append(name)
            elif (effect := self.replacement({name: actual}, judgement.sample)) is not None:
                found[name] = effect
        for sample, group in floats_by_sample.items():
            if effects := self.changes(group, [partial(trial, name, sample) for name in group], sample):
                found |= zip(group, effects, strict=True)
        return found

    def joint_cost(self, side: JudgedTrace, names: Sequence[str]) -> float:
        """What the events in these float tensors cost when all are put in at once. Infinite if that is unknown."""

        def trial(group: Sequence[str], sample: int) -> dict[str, Change]:
            return {name: own_change(side, name, sample, event_only=True) for name in group}

        if not all(name in self.session.model.producer for name in names):
            return math.inf
        cost = 0.0
        for sample in {side.judgements[name].sample for name in names}:
            group = [name for name in names if side.judgements[name].sample == sample]
            effects = self.changes(group, [partial(trial, group, sample)], sample)
            cost = max(cost, cost_of(effects[0]) if effects else math.inf)
        return cost

    def changes(self, tensors: Sequence[str], trials: Sequence[Trial], sample: int) -> list[Effect] | None:
        """Each trial changes some of these float tensors. One session serves them all; None if it cannot run."""
        session = self.session
        try:
            downstream = self.downstream(tensors, sample, {})
            if downstream is None:
                return [{} for _ in trials]
            part, values = downstream
            present = [name for name in tensors if name in part.producer or name in part.initializers or name in values]
            injectable = Injectable(part, {name: likely_type(session.model, name) for name in present})
            unchanged: Trial = dict
            feeds = (injectable.feeds(values, trial()) for trial in (unchanged, *trials))
            inputs = Store.write(session.scratch.new("trials"), feeds)
            results = session.experiment(injectable.model, inputs)
        except (RunFailure, CannotReplay, KeyError):
            return None

        def effect(number: int) -> Effect:
            return {
                name: self.shift(name, sample, results.get(name, number), results.get(name, 0)) for name in part.outputs
            }

        effects = [effect(number) for number in range(1, len(results))]
        for store in (inputs, results):
            session.scratch.discard(store.folder)
        return effects

    def replacement(self, values: Mapping[str, Array], sample: int) -> Effect | None:
        """For integers and changed shapes: the reference run with these tensors replaced whole."""
        results = self._replaced(values, sample)
        if results is None:
            return None
        outputs = [name for name in results if name in self.reference]
        return {name: self.shift(name, sample, results[name], self.reference.get(name, sample)) for name in outputs}

    def _replaced(self, values: Mapping[str, Array], sample: int) -> dict[str, Array] | None:
        specs = self.session.model.specs
        given = {
            name: value.astype(
                likely_type(self.session.model, name)
                if is_unquantized_float(value)
                else specs[name].dtype or value.dtype
            )
            for name, value in values.items()
        }
        try:
            downstream = self.downstream(list(given), sample, given)
            if downstream is None:
                return {}
            part, inputs = downstream
            results = self.session.experiment(part, self.session.store(inputs))
        except (RunFailure, CannotReplay, KeyError):
            return None
        return {name: results.get(name) for name in part.outputs}

    def corrections(self, side: JudgedTrace, names: Sequence[str]) -> dict[str, Effect]:
        """For errors that the reference has too: its outputs against those with the right value put in."""
        found = {}
        for name in names:
            sample = side.judgements[name].sample
            results = self._replaced({name: side.replay(name, sample).exact(name)}, sample)
            if results is not None:
                outputs = [each for each in results if each in self.reference]
                found[name] = {
                    each: self.shift(each, sample, self.reference.get(each, sample), results[each]) for each in outputs
                }
        return found

    def rerun(self, side: JudgedTrace, own_errors: Sequence[str], decisions: Sequence[str]) -> Store | None:
        """A sound run on every sample, but with these tensors' own errors and these results as the side had them."""
        session, model = self.session, self.session.model
        if not all(name in model.producer for name in (*own_errors, *decisions)):
            return None
        whole = [
            name
            for name in own_errors
            if side.judgements[name].reason or not is_unquantized_float(side.observed(name, 0))
        ]
        # A node is replaced whole: TopK's values with its indices.
        given = list(dict.fromkeys(each for name in (*decisions, *whole) for each in side.stretches[name].targets))
        holders = {name: side.stretches[name].store for name in given}
        holders |= self._lent  # they hold the side's errors above them already
        given = list(holders)
        nodes = model.behind([name for name in model.outputs if name not in given], given.__contains__)
        holders |= {name: session.inputs for name in (*sources(model, nodes), *model.outputs) if name in session.inputs}
        types = {name: model.specs[name].dtype or holder.get(name).dtype for name, holder in holders.items()}
        declared = [declare_tensor(name, types[name], holder.common_shape(name)) for name, holder in holders.items()]
        try:
            part = cut(
                model, nodes, declared, [ValueInfoProto(name=name) for name in model.outputs if name not in holders]
            )
            shifted = [name for name in own_errors if name not in given and name in part.producer]
            injectable = Injectable(part, {name: likely_type(model, name) for name in shifted})

            def feeds(sample: int) -> Iterator[tuple[str, Any]]:
                values = {name: holder.get(name, sample).astype(types[name]) for name, holder in holders.items()}
                return injectable.feeds(values, {name: own_change(side, name, sample) for name in shifted})

            inputs = Store.write(session.scratch.new("trials"), map(feeds, session.samples))
            results = session.experiment(injectable.model, inputs) if part.outputs else inputs
        except (RunFailure, CannotReplay, KeyError):
            return None
        return results.extended({name: holder for name, holder in holders.items() if name in model.outputs})

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.session, self.reference)

    @property
    def _lent(self) -> dict[str, Store]:
        lent = self.session.lent
        return {} if lent is None else dict.fromkeys(lent.names, lent)

    def shift(self, name: str, sample: int, changed: Array, unchanged: Array) -> Shift:
        shift = Shift(*self.session.options.tolerance)
        shift.add(changed, unchanged)
        shift.cost = error_of(self._layout, name, sample, changed, unchanged) if shift.rel_l2 else 0.0

        def left_in(run: Trace) -> float:
            apart = Tally().add(run.get(name, sample), changed) if name in run else None
            return ratio(apart.error_squares, shift.reference_squares) if apart and apart.finite else math.inf

        shift.left, shift.left_when_marked = left_in(self.shipped), left_in(self.marked)
        if name in self.marked and shift.rel_l2:
            shift.cost_left_when_marked = error_of(self._layout, name, sample, self.marked.get(name, sample), changed)
        return shift

    def downstream(
        self, tensors: Sequence[str], sample: int, given: Mapping[str, Any]
    ) -> tuple[Model, dict[str, Any]] | None:
        """The part of the model that these tensors affect, and the values at its edge. None if it has no output."""
        session, model = self.session, self.session.model
        reached = model.reach(tensors)
        lent = self._lent
        for node in (model.producer[name] for name in lent):
            if node.index in model.live and not reached.isdisjoint(node.reads) and not ignores_values(node):
                raise CannotReplay(Reason(Why.NO_EVALUATOR))  # nothing says what it makes of other operands
        outputs = [name for name in session.scope.outputs if name in reached and (name in given or name not in lent)]
        if not outputs:
            return None
        resumable = session.reference.traits.oracle_can_resume

        def known(name: str) -> bool:
            return name in given or name in lent or (resumable and name in self.reference and name not in reached)

        nodes = model.behind([name for name in outputs if name not in given], known)
        values = {}
        for name in (*sources(model, nodes), *(name for name in outputs if name in given)):
            if name in given:
                values[name] = given[name]
            elif name in lent:
                values[name] = lent[name].get(name, sample)
            elif known(name):
                values[name] = self.reference.get(name, sample)
            elif name in session.inputs:
                values[name] = session.inputs.get(name, sample)
        return cut_for_values(model, nodes, values, outputs, also=list(values)), values


def largest(effect: Effect) -> float:
    return max((tally.rel_l2 for tally in effect.values()), default=0.0)


def cost_of(effect: Effect) -> float:
    return max((shift.cost for shift in effect.values()), default=0.0)


def most_affected(effect: Effect) -> str:
    return max(effect, key=lambda name: effect[name].rel_l2)


def share(effect: Effect, observed: Mapping[str, float]) -> float:
    """The effect's size against the observed error, at the output where the effect is largest."""
    compared = {name: tally for name, tally in effect.items() if name in observed}
    if not compared:
        return 0.0
    name = most_affected(compared)
    return fraction(effect[name].rel_l2, observed[name])


def fraction(size: float, whole: float) -> float:
    """At most 1. A finite size is nothing of an infinite whole."""
    if not size or not whole:
        return 0.0
    if size >= whole:
        return 1.0
    return size / whole if math.isfinite(whole) else 0.0
