"""What the outputs on all samples add to the few that were judged, and how far the requirements' figures reach."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.report import Metric
from layerdiff.core.vocabulary import MetricName
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed
from layerdiff.session.numbering import Numbering

_SHARES = (MetricName.TOP1, MetricName.TOP5, MetricName.DETECTIONS)
_TRIALS_PER_RATE = 3  # with no miss in n trials, the true rate is below 3 / n, at 95% confidence


@dataclass(frozen=True)
class NotLookedInto(Fact):
    """These samples or steps are past the limit, and what excuses the judged ones was not shown for them."""

    samples: Sequence[int]
    numbering: Numbering


@dataclass(frozen=True)
class NothingToMeasure(Fact):
    """A requirement found nothing in the samples, such as no confident box."""

    metric: Metric


@dataclass(frozen=True)
class TooFewToTell(Fact):
    """A share holds in these samples, but it takes `needed` of its units to show that it does in others."""

    metric: Metric
    needed: int


def find_unexamined(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    numbering = evidence.session.numbering
    if numbering.chosen is None or not all(is_allowed(evidence, each) for each in so_far.findings):
        return Conclusions()
    past = so_far.samples_past_limit(evidence)
    # A step's error holds that of the steps before, which no excuse for that step alone covers.
    others = past if numbering.steps else [sample for sample in past if sample not in numbering.chosen]
    return Conclusions(doubts=[NotLookedInto(others, numbering)] if others else [])


def weigh_requirements(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    found = Conclusions()
    for metric in evidence.overall.metrics:
        if metric.value is None:
            found += Conclusions(doubts=[NothingToMeasure(metric)])
        elif metric.holds and metric.name in _SHARES and metric.unit != "sample" and 0 < (metric.limit or 0) < 1:
            needed = math.ceil(round(_TRIALS_PER_RATE / (1 - (metric.limit or 0)), 6))
            found += Conclusions(notes=[TooFewToTell(metric, needed)] if metric.count < needed else [])
    return found
