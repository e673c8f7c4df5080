"""The report's row for each output, over all samples: its figures, its parts, and tolerances that follow them."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from layerdiff.core.report import Metric, Output, OutputPart, Tolerance
from layerdiff.core.vocabulary import MetricName
from layerdiff.diagnosis import metrics
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.limit import Standing
from layerdiff.graph.parts import Part
from layerdiff.numerics.formats import Array
from layerdiff.numerics.stats import Tally
from layerdiff.numerics.tolerance import suggest, with_relative_rest

_OTHER_SCALE = 10  # times. A tolerance so much above a part's own would pass errors that the part's rejects


def other_metrics(overall: Standing) -> list[Metric]:
    """Those of the outputs that are clearly of a kind, unless a requirement has the same."""
    required = {(gauge.name, gauge.outputs) for gauge in overall.gauges}
    gauges = [
        each for each in metrics.evident(overall.layout, overall.expected) if (each.name, each.outputs) not in required
    ]
    found = (metrics.measure(each, overall.layout, overall.run, overall.expected, overall.samples) for each in gauges)
    return [each for each in found if each.value is not None]


def outputs(evidence: Evidence, measured: Sequence[Metric], *, suggest_for: Container[str]) -> list[Output]:
    values = {(each.name, each.output): each.value for each in measured}
    rows = []
    for name, tally in evidence.overall_outputs.items():
        row = Output(name, **tally.figures(), state=name in evidence.session.scope.state)
        if name in evidence.totals:
            row.marked_rel_l2 = evidence.totals[name].figures()["rel_l2"]
        if name in suggest_for:
            row.suggested = _telling(tally, evidence)
        if tally.reference_shape is None and not row.state:
            row.top1_agreement = values.get((MetricName.TOP1, name))
            row.lowest_cosine = values.get((MetricName.COSINE, name))
            _add_parts(row, evidence)
        rows.append(row)
    return rows


def _telling(tally: Tally, evidence: Evidence) -> Tolerance | None:
    """None if the samples' errors spread so far that an output of all zeros would pass."""
    found = suggest(tally, evidence.format)
    return None if found and tally.outside and found.atol >= tally.magnitude > 0 else found


def _pieces(overall: Standing, name: str) -> Iterator[tuple[int, Part, Array, Array]]:
    for sample in overall.samples:
        ours, theirs = overall.run.get(name, sample), overall.expected.get(name, sample)
        for part in overall.layout.parts(name, sample, theirs.shape):
            yield sample, part, part.of(ours), part.of(theirs)


def _add_parts(row: Output, evidence: Evidence) -> None:
    tallies: dict[str, Tally] = {}
    indices: dict[str, set[str | None]] = {}
    for sample, part, ours, theirs in _pieces(evidence.overall, row.name):
        tallies.setdefault(part.name, Tally(*evidence.session.options.tolerance)).add(ours, theirs, sample)
        indices.setdefault(part.name, set()).add(_spelled(part))
    for name, tally in tallies.items():
        index = indices[name].pop() if len(indices[name]) == 1 else None
        suggested = _telling(tally, evidence) if row.suggested else None
        row.parts.append(OutputPart(name, index, **tally.figures(), suggested=suggested))
    row.suggested = _following_the_parts(row, evidence.overall) or row.suggested


def _spelled(part: Part) -> str | None:
    if part.index is None:
        return None
    return ", ".join(":" if each.start is None else f"{each.start}:{each.stop}" for each in part.index)


def _following_the_parts(row: Output, overall: Standing) -> Tolerance | None:
    """The finest part's atol, with an rtol that carries the larger ones. None if those come near zero."""
    atols = {part.name: part.suggested.atol for part in row.parts if part.suggested and part.suggested.atol}
    if not atols or max(atols.values()) < _OTHER_SCALE * min(atols.values()):
        return None
    finest = min(atols.values())
    atol = max(each for each in atols.values() if each < _OTHER_SCALE * finest)
    larger = [part for part in row.parts if atols.get(part.name, 0) > atol]
    if any(part.range is None or np.prod(np.sign(part.range)) < 0 for part in larger):
        return None
    return with_relative_rest(atol, ((ours, theirs) for _, _, ours, theirs in _pieces(overall, row.name)))
