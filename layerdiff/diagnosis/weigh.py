"""How much of an error reaches the outputs: put it into the reference run, and look."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.cut import cut_for_values, sources
from layerdiff.graph.inject import Change, Injectable
from layerdiff.graph.mark import likely_type
from layerdiff.graph.model import Model
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.trace import JudgedTrace
from layerdiff.numerics.formats import Array, is_unquantized_float, widen
from layerdiff.numerics.stats import Tally, gap
from layerdiff.session.session import Session

# Of findings or suspects of one kind, only the first few are weighed: each costs a run of the model below it.
MOST_WEIGHED = 8

Effect = dict[str, Tally]  # for each output that was reached: the run with the error against the run without
Trial = Callable[[], Mapping[str, Change]]  # called when its turn comes, so that only one is in memory


def change_towards(actual: Array, exact: Array, only: Array | None = None) -> Change:
    """A small error is added. A gross one replaces the value, since a zero or an infinity must arrive as one."""
    with np.errstate(all="ignore"):
        error = gap(actual, exact)
        if only is not None:
            error = np.where(only, error, 0.0)
        gross = np.isfinite(exact) & ~(np.abs(error) <= np.abs(widen(exact)) / 4)
        return Change(~gross, np.where(gross, widen(actual), np.where(np.isfinite(error), error, 0.0)))


@dataclass(frozen=True)
class Weigher:
    """Experiments in the oracle, on the part of the model below some tensors. `reference` is what was observed."""

    session: Session
    reference: Trace

    def own_errors(self, side: JudgedTrace, names: Sequence[str], *, event_only: bool = False) -> dict[str, Effect]:
        """The effect of each tensor's own error alone. Those that cannot be weighed are left out.

        `event_only` leaves out the rounding, and keeps the elements that an overflow or the like has spoiled.
        """

        def own_change(name: str, sample: int) -> dict[str, Change]:
            lost = side.on_sample(name, sample).lost if event_only else None
            return {name: change_towards(side.observed(name, sample), side.replay(name, sample).exact(name), lost)}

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
            if effects := self.changes(group, [partial(own_change, name, sample) for name in group], sample):
                found |= zip(group, effects, strict=True)
        return found

    def changes(self, tensors: Sequence[str], trials: Sequence[Trial], sample: int) -> list[Effect] | None:
        """Each trial changes some of these float tensors. One session serves them all; None if it cannot run."""
        session = self.session
        try:
            downstream = self._downstream(tensors, sample, {})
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
            tolerance = session.options.tolerance
            return {
                name: Tally(*tolerance).add(results.get(name, number), results.get(name, 0)) for name in part.outputs
            }

        effects = [effect(number) for number in range(1, len(results))]
        for store in (inputs, results):
            session.scratch.discard(store.folder)
        return effects

    def replacement(self, values: Mapping[str, Array], sample: int) -> Effect | None:
        """For integers and changed shapes: the reference run with these tensors replaced whole."""
        specs = self.session.model.specs
        given = {name: value.astype(specs[name].dtype or value.dtype) for name, value in values.items()}
        try:
            downstream = self._downstream(list(given), sample, given)
            if downstream is None:
                return {}
            part, inputs = downstream
            results = self.session.experiment(part, self.session.store(inputs))
        except (RunFailure, KeyError):
            return None
        outputs = [name for name in part.outputs if name in self.reference]
        return {name: Tally().add(results.get(name), self.reference.get(name, sample)) for name in outputs}

    def _downstream(
        self, tensors: Sequence[str], sample: int, given: Mapping[str, Any]
    ) -> tuple[Model, dict[str, Any]] | None:
        """The part of the model that these tensors affect, and the values at its edge. None if it has no output."""
        session, model = self.session, self.session.model
        reached = model.reach(tensors)
        outputs = [name for name in model.outputs if name in reached]
        if not outputs:
            return None
        resumable = session.reference.traits.oracle_can_resume

        def known(name: str) -> bool:
            return name in given or (resumable and name in self.reference and name not in reached)

        nodes = model.behind([name for name in outputs if name not in given], known)
        values = {}
        for name in (*sources(model, nodes), *(name for name in outputs if name in given)):
            if name in given:
                values[name] = given[name]
            elif known(name):
                values[name] = self.reference.get(name, sample)
            elif name in session.inputs:
                values[name] = session.inputs.get(name, sample)
        return cut_for_values(model, nodes, values, outputs, also=list(values)), values


def largest(effect: Effect) -> float:
    return max((tally.rel_l2 for tally in effect.values()), default=0.0)


def most_affected(effect: Effect) -> str:
    return max(effect, key=lambda name: effect[name].rel_l2)


def share(effect: Effect, observed: Mapping[str, float]) -> float:
    """The effect's size against the observed error, at the output where the effect is largest."""
    compared = {name: tally for name, tally in effect.items() if name in observed}
    if not compared:
        return 0.0
    name = most_affected(compared)
    size, whole = effect[name].rel_l2, observed[name]
    if not size or not whole:
        return 0.0
    if size >= whole:
        return 1.0
    return size / whole if math.isfinite(whole) else 0.0
