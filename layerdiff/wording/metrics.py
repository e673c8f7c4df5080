"""Metrics, requirements, and how far their figures reach."""

from collections.abc import Sequence

from layerdiff.core.report import Metric
from layerdiff.core.text import apart, count, figure, listing, percent, plural, quoted
from layerdiff.core.vocabulary import MetricName
from layerdiff.diagnosis.rules.overall import NothingToMeasure, NotLookedInto, TooFewToTell
from layerdiff.wording.phrases import named_samples
from layerdiff.wording.say import say


def requirement_of(metric: Metric) -> str:
    return f"{metric.name}({metric.output}){metric.comparison}{metric.limit:.15g}"


def value_of(metric: Metric) -> str:
    """With digits enough to tell it from its limit, and a cosine from 1."""
    if metric.value is None:
        return "-"
    if metric.name == MetricName.COSINE or f"{metric.value:.3g}" in ("1", f"{metric.limit or 0:.3g}"):
        return apart(metric.value, metric.value if metric.limit is None else metric.limit)[0]
    return f"{metric.value:.3g}"


def basis_of(metric: Metric, are_steps: bool = False) -> str:
    """What the figure rests on, as in "37 boxes in 12 samples"."""
    samples = count(metric.samples, "step" if are_steps else "sample")
    is_one_each = metric.unit == "sample" or (metric.count == metric.samples and metric.unit != "box")
    return samples if is_one_each else f"{count(metric.count, metric.unit)} in {samples}"


def outcome_of(metric: Metric, are_steps: bool = False) -> str:
    """A requirement, and how it stands."""
    if metric.value is None:
        return f"{requirement_of(metric)} has nothing to measure"
    verb = "holds" if metric.holds else "fails"
    return f"{requirement_of(metric)} {verb}: it is {value_of(metric)}, on {basis_of(metric, are_steps)}"


def failures_among(metrics: Sequence[Metric]) -> str:
    return listing((outcome_of(each) for each in metrics if each.holds is False), 2)


def reading_of(metric: Metric) -> str:
    """A built-in metric that nobody asked for."""
    value = metric.value or 0.0
    return {
        MetricName.TOP1: f"top-1 agrees in {percent(value)}",
        MetricName.KL: f"mean KL {figure(value)}",
        MetricName.COSINE: f"lowest cosine {value:.6f}",
        MetricName.DETECTIONS: f"{percent(value)} of the confident boxes agree",
        MetricName.MIOU: f"mean IoU {value:.4f}",
        MetricName.PSNR: f"lowest PSNR {value:.1f} dB",
        MetricName.SPECTRAL: f"spectral error {figure(value)}",
    }[MetricName(metric.name)]


@say.register
def _not_looked_into(fact: NotLookedInto) -> str:
    which, verb = named_samples(fact.samples, fact.numbering), "is" if len(fact.samples) == 1 else "are"
    if fact.numbering.steps:
        return (
            f"The outputs at {which} are past the limit, and what is allowed in one step was not shown to cause that."
        )
    return f"Beside those judged, {which} {verb} past the limit. --all-samples tells whether for the same reason."


@say.register
def _nothing_to_measure(fact: NothingToMeasure) -> str:
    metric = fact.metric
    if metric.name == MetricName.DETECTIONS:
        return (
            f"{requirement_of(metric)} cannot be told: no sample has a confident box. Give inputs with objects in them."
        )
    return f"{requirement_of(metric)} cannot be told: {quoted(metric.output.split(','))} is empty or missing on a side."


@say.register
def _too_few(fact: TooFewToTell) -> str:
    metric = fact.metric
    return (
        f"{requirement_of(metric)} rests on {count(metric.count, metric.unit)}. To show it for other inputs takes "
        f"at least {fact.needed:,} {plural(metric.unit, fact.needed)}."
    )
