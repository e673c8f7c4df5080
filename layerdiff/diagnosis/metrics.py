"""Metrics on a model's outputs: which outputs each requirement is about, and its figure over the samples."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.report import Metric
from layerdiff.core.requirement import Requirement
from layerdiff.core.text import dims, listing, quoted
from layerdiff.core.vocabulary import MetricName
from layerdiff.data.feedback import last_position
from layerdiff.data.scripts import place_of, words_of
from layerdiff.diagnosis.kinds import evident_metrics
from layerdiff.diagnosis.layout import Layout, Outputs
from layerdiff.numerics import boxes
from layerdiff.numerics.formats import Array, is_float
from layerdiff.numerics.metrics import BUILT_IN, Reading, highest, lowest
from layerdiff.session.scope import Demand

_OF_CLASSES = (MetricName.TOP1, MetricName.TOP5, MetricName.KL)


@dataclass(frozen=True)
class Gauge:
    """A metric on these outputs: because of a requirement, or without a `demand` because they are of its kind."""

    name: str
    outputs: tuple[str, ...]
    demand: Demand | None = None


def evident(layout: Layout, reference: Outputs) -> list[Gauge]:
    session = layout.session
    found = [Gauge(name, outputs) for name, outputs in evident_metrics(layout, _examples(layout, reference))]
    if session.greedy and session.greedy.logits in session.scope.results:
        found += [Gauge(name, (session.greedy.logits,)) for name in (MetricName.TOP1, MetricName.KL)]
    return list(dict.fromkeys(found))


def _examples(layout: Layout, reference: Outputs) -> dict[str, Array]:
    scope = layout.session.scope
    names = [name for name in scope.results if name in reference]
    return {name: reference.get(name) for name in [each for each in names if each not in scope.state] or names}


def required(layout: Layout, reference: Outputs) -> list[Gauge]:
    """Raises InputError for a requirement that suits no output, or not the one that it names."""
    return [
        Gauge(demand.requirement.metric, group, demand)
        for demand in layout.session.scope.demands
        for group in _groups(demand, layout, reference)
    ]


def _groups(demand: Demand, layout: Layout, reference: Outputs) -> Sequence[tuple[str, ...]]:
    requirement, examples = demand.requirement, _examples(layout, reference)
    named = {name: reference.get(name) for group in demand.groups for name in group if name in reference}
    if demand.groups and not named:  # the reference lacks them, so nothing can be measured
        return demand.groups
    if demand.function:
        return demand.groups or [(name,) for name in examples]
    if requirement.metric == MetricName.DETECTIONS:
        return [_detector(requirement, named, examples)]
    suits = BUILT_IN[requirement.metric].suits
    if unsuited := {name: value for name, value in named.items() if value.size and not suits(value)}:
        raise _unsuited(requirement, unsuited)
    if named:
        return [(name,) for name in named]
    kind = MetricName.TOP1 if requirement.metric in _OF_CLASSES else requirement.metric
    clear = [gauge.outputs for gauge in evident(layout, reference) if gauge.name == kind]
    suited = [name for name, value in examples.items() if suits(value)]
    if not suited:
        raise _unsuited(requirement, examples)
    return clear or [(name,) for name in [each for each in suited if is_float(examples[each])] or suited]


def _detector(requirement: Requirement, named: Mapping[str, Array], examples: Mapping[str, Array]) -> tuple[str, ...]:
    """To name one of a detector's outputs is to name them all."""
    group = boxes.outputs_of(examples)
    if not set(group).issuperset(named):
        group = boxes.outputs_of(named)
    if not group:
        raise _unsuited(requirement, named or examples)
    return group


def _unsuited(requirement: Requirement, outputs: Mapping[str, Array]) -> InputError:
    described = listing(f'"{name}" ({value.dtype}, {dims(value.shape)})' for name, value in outputs.items())
    return InputError(
        f'--require "{requirement}": {requirement.metric} cannot be measured on {described}. '
        "Name other outputs, or give a function of your own as FILE.py:FUNCTION."
    )


def measure(gauge: Gauge, layout: Layout, run: Outputs, expected: Outputs, samples: Sequence[int]) -> Metric:
    requirement = gauge.demand.requirement if gauge.demand else None
    is_own = bool(gauge.demand and gauge.demand.function)
    metric = Metric(gauge.name, ",".join(gauge.outputs), None, unit="sample" if is_own else BUILT_IN[gauge.name].unit)
    if requirement:
        metric.limit, metric.comparison = requirement.limit, requirement.comparison
    if not all(name in run and name in expected for name in gauge.outputs):
        return metric
    readings = dict(_readings(gauge, layout, run, expected, samples))
    if not readings:
        return metric
    is_floor = requirement.is_floor if requirement else BUILT_IN[gauge.name].worst != math.inf
    combine = (lowest if is_floor else highest) if is_own else BUILT_IN[gauge.name].combine
    values = [each.value for each in readings.values()]
    metric.value, metric.samples = combine(list(readings.values())), len(readings)
    metric.count = sum(each.count for each in readings.values())
    metric.sample = list(readings)[int(np.argmin(values) if is_floor else np.argmax(values))]
    metric.holds = requirement.holds(metric.value) if requirement else None
    return metric


def _readings(
    gauge: Gauge, layout: Layout, run: Outputs, expected: Outputs, samples: Sequence[int]
) -> Iterator[tuple[int, Reading]]:
    """Of the samples that have something to measure."""
    for sample in samples:
        ours, theirs = ([each.get(name, sample) for name in gauge.outputs] for each in (run, expected))
        with np.errstate(all="ignore"):
            if gauge.demand and gauge.demand.function:
                reading = Reading(_call(gauge.demand, gauge.outputs, ours, theirs), 1)
            elif gauge.name == MetricName.DETECTIONS:
                reading = _detections(gauge, ours, theirs)
            else:
                reading = _built_in(gauge, layout, sample, ours[0], theirs[0])
        if reading.count:
            yield sample, reading


def _detections(gauge: Gauge, ours: Sequence[Array], theirs: Sequence[Array]) -> Reading:
    try:
        return BUILT_IN[gauge.name].read(ours, theirs)
    except boxes.UnknownLayout:
        if gauge.demand is None:
            return Reading(0.0, 0)
        raise _unsuited(gauge.demand.requirement, dict(zip(gauge.outputs, theirs, strict=True))) from None


def _built_in(gauge: Gauge, layout: Layout, sample: int, ours: Array, theirs: Array) -> Reading:
    metric, [output], greedy = BUILT_IN[gauge.name], gauge.outputs, layout.session.greedy
    if not theirs.size:
        return Reading(0.0, 0)
    if ours.shape != theirs.shape and not metric.any_length:
        return Reading(metric.worst, 1, {}, {0: theirs.size})
    if metric.by_position and greedy and output == greedy.logits:
        return metric.read(last_position(ours), last_position(theirs))
    # In a float matrix the positions are the classes, as for the start of an answer.
    has_positions = metric.by_position and (theirs.ndim == 3 or not is_float(theirs))
    if has_positions and (padded := layout.real(output, sample, theirs.shape)):
        ours, theirs = (np.moveaxis(each, padded[0], 1)[padded[1]] for each in (ours, theirs))
    return metric.read(ours, theirs)


def _call(demand: Demand, names: Sequence[str], ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The function gets copies, since it may write to them: two arrays, or for several outputs two dicts."""
    assert demand.function and demand.requirement.file
    path, name = Path(demand.requirement.file).expanduser(), demand.requirement.metric
    copies = [[np.array(each) for each in side] for side in (ours, theirs)]
    try:
        value: Any = demand.function(
            *(dict(zip(names, side, strict=True)) if names[1:] else side[0] for side in copies)
        )
    except (Exception, SystemExit) as error:
        raise InputError(f"{place_of(path, error)}: {name} failed on {quoted(names)}. {words_of(error)}") from None
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise InputError(f"{path}: {name} returned {type(value).__name__} for {quoted(names)}. Return one number.")
    return float(value)
