"""The tensors that pass FP16's range in a run that held them in FP32, and what they would do to the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.weigh import Effect
from layerdiff.graph.float_types import format_of
from layerdiff.graph.inject import Change
from layerdiff.graph.model import Node
from layerdiff.numerics.formats import FP16, Array, is_unquantized_float

_MOST_ROUNDS = 4  # of the search, each a run for every peak. Their effects nearly add up, so one or two usually do
_CLEARLY_NEARER = 0.9  # of the distance; a peak that others make moot changes it by less, and stays as it is


@dataclass(frozen=True)
class Peak:
    """A tensor that passes FP16's range, where the values that it is made from do not."""

    node: Node
    tensor: str
    sample: int
    size: float


def _value(evidence: Evidence, name: str, sample: int) -> Array | None:
    """As the marked run had it. Between two marked tensors, the reference's stands in."""
    for holder in (evidence.candidate.seen.trace, evidence.reference.seen.trace, evidence.session.inputs):
        if name in holder:
            return holder.get(name, sample)
    return evidence.model.value(name)


def _size(value: Array | None) -> float:
    if value is None or not is_unquantized_float(value) or not value.size:
        return 0.0
    return max(float(value.max()), -float(value.min()))


def peaks_in(evidence: Evidence, sample: int) -> Iterator[Peak]:
    """A constant past the range is clamped and does not overflow, so the masks that are made from one are left out."""
    model, live = evidence.model, evidence.session.live(evidence.model)
    for node in (each for each in model.nodes if each.index in live):
        for name in node.writes:
            if name in model.static or format_of(model, name) is not Precision.FP32:
                continue
            size = _size(_value(evidence, name, sample))
            if FP16.largest < size < np.inf and not _inherits(evidence, node, sample):
                yield Peak(node, name, sample, size)


def _inherits(evidence: Evidence, node: Node, sample: int) -> bool:
    """An input that is too large overflows in the node that reads it."""
    operands = (name for name in node.reads if name not in evidence.session.inputs)
    return any(not _size(_value(evidence, name, sample)) <= FP16.largest for name in operands)


def _overflowing(evidence: Evidence, peaks: Sequence[Peak]) -> dict[str, Change]:
    changes = {}
    for peak in peaks:
        value = np.asarray(_value(evidence, peak.tensor, peak.sample))
        lost = np.abs(value) > FP16.largest
        changes[peak.tensor] = Change(~lost, np.where(lost, np.copysign(np.inf, value), 0.0))
    return changes


def effects_of(evidence: Evidence, groups: Sequence[Sequence[Peak]]) -> list[Effect]:
    """Of each group's overflows together, in one sample. They are empty if that cannot be run."""
    peaks = list(dict.fromkeys(peak for group in groups for peak in group))
    trials = [partial(_overflowing, evidence, group) for group in groups]
    effects = evidence.weigher.changes([each.tensor for each in peaks], trials, peaks[0].sample) if peaks else None
    return effects or [{} for _ in groups]


def nearest_to_plain(evidence: Evidence, peaks: Sequence[Peak], outputs: Sequence[str]) -> tuple[list[Peak], Effect]:
    """Those whose overflows come nearest to the plain outputs. An engine keeps some nodes in FP32 of its own accord."""

    def apart(effect: Effect) -> float:
        return sum(effect[name].left if name in effect else evidence.outputs[name].rel_l2 for name in outputs)

    def toggled(chosen: Sequence[Peak], changing: Sequence[Peak]) -> list[Peak]:
        return [each for each in peaks if (each in chosen) != (each in changing)]

    best, [effect] = list(peaks), effects_of(evidence, [peaks])
    for _ in range(_MOST_ROUNDS if len(peaks) > 1 else 0):
        groups = [toggled(best, [each]) for each in peaks]
        effects = effects_of(evidence, groups)
        groups.append(toggled(best, [x for x, each in zip(peaks, effects, strict=True) if apart(each) < apart(effect)]))
        effects += effects_of(evidence, groups[-1:])
        group, nearest = min(zip(groups, effects, strict=True), key=lambda pair: apart(pair[1]))
        if not apart(nearest) < _CLEARLY_NEARER * apart(effect):
            break
        best, effect = group, nearest
    return best, effect
