"""Where in a tensor its error lies, as small pictures on one scale."""

from collections.abc import Iterator

import numpy as np

from layerdiff.core.text import dims, figure, listing
from layerdiff.core.vocabulary import Cause
from layerdiff.numerics import locate
from layerdiff.numerics.formats import Array
from layerdiff.numerics.stats import rms
from layerdiff.runs.detail import Values
from layerdiff.runs.run import Run
from layerdiff.views import nodes, outputs
from layerdiff.views.page import scale
from layerdiff.views.page.markup import Html, join, node_link, tag, terms
from layerdiff.wording.places import whereabouts
from layerdiff.wording.repeats import repeats_among

_OF_FINDINGS = 7  # with the output's, two rows of a wide window
_OF_A_PATTERN = _OF_A_SOUND_RUN = 3  # one row
# In these the node that is named computes rightly, or is not the one that was observed.
_NOT_IN_THE_NODE = (Cause.OPTIMIZATION, Cause.QUANTIZATION, Cause.INPUT)


def section(run: Run) -> Html:
    figures = join(_of_output(run), _of_nodes(run))
    if not figures:
        return Html()
    return join(
        tag(
            "p",
            "Each cell has the error of its part of the tensor, relative to the size of the whole tensor's right "
            "values. All maps share this scale, so rounding stays pale.",
        ),
        scale.key("Relative error"),
        tag("div", figures, class_="maps"),
        terms("own error", "replay"),
    )


def _of_output(run: Run) -> Iterator[Html]:
    report = run.report
    hidden = [each.tensor for each in report.findings if each.cause is Cause.OPTIMIZATION and each.tensor]
    for name in [*hidden, *(row.name for row in outputs.by_importance(report))][:1]:
        is_worst = report.worst is not None and report.worst.sample in run.samples
        sample = report.worst.sample if report.worst and is_worst else run.samples[0]
        title = join("Output ", name, ", against the reference")
        yield _figure(run, title, Values.as_shipped(run, name, run.position_of(sample)), sample)


def _of_nodes(run: Run) -> Iterator[Html]:
    """The findings' nodes and no others. Without a finding, the costliest."""
    report = run.report
    repeats = repeats_among(report.findings, report.layers)
    named = [each for repeat in repeats for each in repeat.findings[:_OF_A_PATTERN]]
    named = [each for each in named if each.nodes and each.cause not in _NOT_IN_THE_NODE]
    chosen = {each.tensor: each.sample for each in named[:_OF_FINDINGS] if each.tensor in run.rows}
    for row in [] if report.findings else nodes.costliest(report.layers)[:_OF_A_SOUND_RUN]:
        chosen[row.tensor] = row.worst.sample if row.worst else run.samples[0]
    for tensor, sample in chosen.items():
        if tensor and sample in run.samples:
            values = Values.of(run, tensor, run.position_of(sample))
            what = "Own error of " if values.replay else "Total error of "
            yield _figure(run, join(what, node_link(run.rows[tensor].node)), values, sample)


def _figure(run: Run, title: Html, values: Values, sample: int) -> Html:
    error = values.error
    if error is None or values.expected is None:
        return Html()
    with np.errstate(all="ignore"):
        typical = rms(np.asarray(values.expected, np.float64)) or 1.0
        cells = locate.typical_map(error / typical)
    places = whereabouts(error)
    said = f"Shape {dims(error.shape)}{f', sample {sample}' if run.report.samples > 1 else ''}. "
    said += f"Up to {figure(float(cells.max()))}." + (f" It lies {listing(places)}." if places else "")
    down, across = _axes(error)
    picture = tag("div", tag("span", down, class_="down"), _picture(cells, said), tag("span", across), class_="axes")
    return tag("figure", tag("figcaption", tag("b", title), tag("span", said)), picture)


def _axes(error: Array) -> list[str]:
    """The last two that are longer than 1, as `locate.typical_map` takes them."""
    labels = [f"axis {axis}: 0 to {length - 1:,} →" for axis, length in enumerate(error.shape) if length != 1]
    return ["", "", *labels][-2:]


def _picture(cells: Array, description: str) -> Html:
    paths: dict[int, list[str]] = {}
    for (row, column), cell in np.ndenumerate(cells):
        paths.setdefault(scale.step_of(cell), []).append(f"M{column} {row}h1v1h-1z")
    drawn = (tag("path", d="".join(path), class_=f"step{step}") for step, path in sorted(paths.items()))
    box = f"0 0 {cells.shape[1]} {cells.shape[0]}"
    return tag("svg", drawn, viewBox=box, preserveAspectRatio="none", role="img", aria_label=description)
