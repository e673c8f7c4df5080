"""How much of an error reaches the outputs: put it into the reference run, and look."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.analysis.job import Job
from layerdiff.analysis.replay.evaluate import CannotReplay
from layerdiff.analysis.replay.sweep import Sweep
from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.graph.cut import cut, sources, with_dials
from layerdiff.graph.model import Model
from layerdiff.numerics.formats import Array, is_unquantized_float, widen
from layerdiff.numerics.stats import Tally, gap

Effect = dict[str, Tally]  # for each output that was reached: the run with the error against the run without


@dataclass
class Change:
    """tensor * factor + shift"""

    factor: Array
    shift: Array

    @classmethod
    def towards(cls, actual: Array, exact: Array, only: Array | None = None) -> "Change":
        """A small error is added. A gross one replaces the value, since a zero or an infinity must arrive as one."""
        with np.errstate(all="ignore"):
            error = gap(actual, exact)
            if only is not None:
                error = np.where(only, error, 0.0)
            gross = np.isfinite(exact) & ~(np.abs(error) <= np.abs(widen(exact)) / 4)
            return cls(~gross, np.where(gross, widen(actual), np.where(np.isfinite(error), error, 0.0)))


Trial = Callable[[], Mapping[str, Change]]


def _unchanged() -> Mapping[str, Change]:
    return {}


def _downstream(
    job: Job, tensors: Sequence[str], sample: int, given: Mapping[str, Any]
) -> tuple[Model, dict[str, Any]] | None:
    """The part of the model that these tensors affect, and the reference's values at its edge."""
    model, trace = job.model, job.reference.trace
    reached = model.reach(tensors)
    outputs = [name for name in model.outputs if name in reached]
    if not outputs:
        return None
    exact = job.reference.backend.name.startswith("ort")

    def known(name: str) -> bool:
        return name in given or (exact and name in trace and name not in reached)

    nodes = model.behind([name for name in outputs if name not in given], known)
    needed = [*sources(model, nodes), *(name for name in outputs if name in given)]
    values = {
        name: given[name] if name in given else (trace if known(name) else job.inputs).get(name, sample)
        for name in needed
        if known(name) or name in job.inputs
    }
    return cut(model, nodes, values, outputs, also=list(values)), values


def effects(job: Job, tensors: Sequence[str], trials: Sequence[Trial], sample: int) -> list[Effect] | None:
    """Each trial changes some of these float tensors. One session serves them all; None if it cannot run."""
    dtypes = {name: job.model.specs[name].dtype or np.dtype(np.float32) for name in tensors}
    try:
        found = _downstream(job, tensors, sample, {})
        if found is None:
            return [{} for _ in trials]
        part, values = found
        present = {*part.producer, *part.initializers, *values}
        dialled, dials = with_dials(part, {name: dtype for name, dtype in dtypes.items() if name in present})
        renamed = dict(zip((spec.name for spec in part.inputs), (spec.name for spec in dialled.inputs), strict=False))

        def feeds(changes: Mapping[str, Change]) -> Iterator[tuple[str, Any]]:
            yield from ((renamed[name], value) for name, value in values.items())
            for name, (factor, shift) in dials.items():
                change = changes.get(name, Change(np.ones(()), np.zeros(())))
                with np.errstate(over="ignore"):
                    yield from (
                        (factor, change.factor.astype(dtypes[name])),
                        (shift, change.shift.astype(dtypes[name])),
                    )

        inputs = Store.write(job.scratch.new("trials"), (feeds(trial()) for trial in (_unchanged, *trials)))
        results = job.oracle.run(dialled, inputs)
    except (RunFailure, CannotReplay, KeyError):
        return None
    weighed = [
        {
            name: Tally(*job.options.tolerance).add(results.get(name, number), results.get(name, 0))
            for name in part.outputs
        }
        for number in range(1, len(results))
    ]
    for store in (inputs, results):
        job.scratch.discard(store.folder)
    return weighed


def effect_of_values(job: Job, values: Mapping[str, Array], sample: int) -> Effect | None:
    """For integers and changed shapes: the reference run with these tensors replaced whole."""
    specs, reference = job.model.specs, job.reference.trace
    given = {name: value.astype(specs[name].dtype or value.dtype) for name, value in values.items()}
    try:
        found = _downstream(job, list(given), sample, given)
        if found is None:
            return {}
        results = job.oracle.run(found[0], job.store(found[1]))
    except (RunFailure, KeyError):
        return None
    return {
        name: Tally().add(results.get(name), reference.get(name, sample))
        for name in found[0].outputs
        if name in reference
    }


def own_change(sweep: Sweep, name: str, sample: int, *, event_only: bool = False) -> Change:
    with np.errstate(all="ignore"):
        exact = sweep.replay(name, sample).exact(name)
    lost = sweep.again(name, sample).lost if event_only else None
    return Change.towards(sweep.units[name].store.get(name, sample), exact, lost)


def weigh(sweep: Sweep, names: Sequence[str], *, event_only: bool = False) -> dict[str, Effect]:
    """The effect of each tensor's own error alone. Those that cannot be weighed are left out."""
    job, found = sweep.job, {}
    floats: dict[int, list[str]] = {}
    for name in names:
        judgement = sweep.judgements[name]
        actual = sweep.units[name].store.get(name, judgement.sample)
        if name not in job.model.producer:
            continue
        if is_unquantized_float(actual) and not judgement.reason:
            floats.setdefault(judgement.sample, []).append(name)
        elif (effect := effect_of_values(job, {name: actual}, judgement.sample)) is not None:
            found[name] = effect

    def trial(name: str, sample: int) -> Trial:
        return lambda: {name: own_change(sweep, name, sample, event_only=event_only)}

    for sample, group in floats.items():
        found |= zip(group, effects(job, group, [trial(name, sample) for name in group], sample) or [], strict=False)
    return found


def largest(effect: Effect) -> float:
    return max((tally.rel_l2 for tally in effect.values()), default=0.0)


def share(effect: Effect, observed: Mapping[str, float]) -> float:
    """The effect's size against the observed error, at the output where the effect is largest."""
    names = [name for name in effect if name in observed]
    if not names:
        return 0.0
    name = max(names, key=lambda each: effect[each].rel_l2)
    size = effect[name].rel_l2
    if not size or not observed[name]:
        return 0.0
    return 1.0 if size >= observed[name] else size / observed[name] if math.isfinite(observed[name]) else 0.0
