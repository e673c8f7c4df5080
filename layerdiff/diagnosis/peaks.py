"""The tensors that pass FP16's range in a run that held them in FP32, and what they would do to the outputs."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from layerdiff.backends.base import Request
from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.weigh import Effect, largest
from layerdiff.graph.float_types import format_of
from layerdiff.graph.inject import with_limits
from layerdiff.graph.model import Model, Node
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.numerics.formats import Array, is_unquantized_float

_ROUNDS_TO_INFINITY = 65520.0  # halfway past FP16's largest value
_MOST_ROUNDS = 8  # of the search, each a run for every peak. Beyond that it only wanders among poor fits
_CLEARLY_NEARER = 0.98  # of the distance; a peak that the others make moot changes it by less, and stays as it is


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
            if _ROUNDS_TO_INFINITY <= size < np.inf and not _inherits(evidence, node, sample):
                yield Peak(node, name, sample, size)


def _inherits(evidence: Evidence, node: Node, sample: int) -> bool:
    """An input that is too large overflows in the node that reads it."""
    operands = (name for name in node.reads if name not in evidence.session.inputs)
    return any(not _size(_value(evidence, name, sample)) < _ROUNDS_TO_INFINITY for name in operands)


def _twins(peaks: Iterable[Peak]) -> list[list[Peak]]:
    """Those that have one place in several blocks, by their names. A builder tends to treat them alike."""
    places = defaultdict(list)
    for peak in peaks:
        places[re.sub(r"\d+", "", peak.node.name, count=1)].append(peak)
    return [each for each in places.values() if len(each) > 1]


class Overflows:
    """A sound run of one sample, in which any of these peaks can be made to overflow. One session serves all trials.

    A tensor overflows by the values that it has in that run, which an overflow above it has changed.
    """

    def __init__(self, evidence: Evidence, peaks: Sequence[Peak], sample: int) -> None:
        self._evidence, self._weigher, self._peaks, self._sample = evidence, evidence.weigher, peaks, sample

    @cached_property
    def _graph(self) -> tuple[Model, dict[str, str], Mapping[str, Any]] | None:
        tensors = [peak.tensor for peak in self._peaks]
        if (downstream := self._weigher.downstream(tensors, self._sample, {})) is None:
            return None
        part, values = downstream
        return *with_limits(part, filter(part.producer.__contains__, tensors)), values

    def effects(self, groups: Sequence[Sequence[Peak]]) -> list[Effect]:
        """Of each group's overflows together. They are empty if that cannot be run."""
        with contextlib.suppress(RunFailure, CannotReplay):
            if self._graph:
                return self._run(*self._graph, [[], *groups])
        return [{} for _ in groups]

    def _run(
        self, model: Model, limits: Mapping[str, str], values: Mapping[str, Any], groups: Sequence[Sequence[Peak]]
    ) -> list[Effect]:
        session, oracle = self._evidence.session, self._evidence.session.workspace.oracle

        def feed(group: Sequence[Peak]) -> dict[str, Any]:
            narrow = {peak.tensor for peak in group}
            return {
                **values,
                **{x: np.float32(_ROUNDS_TO_INFINITY if name in narrow else np.inf) for name, x in limits.items()},
            }

        inputs = Store.write(session.scratch.new("trials"), (feed(group).items() for group in groups))
        results = session.run_on(oracle, Request(model, inputs), partial(oracle.run_trials, optimized=False))
        effects = [
            {x: self._weigher.shift(x, self._sample, results.get(x, number), results.get(x)) for x in model.outputs}
            for number in range(1, len(groups))
        ]
        for store in (inputs, results):
            session.scratch.discard(store.folder)
        return effects

    def nearest_to_plain(
        self, alone: Mapping[Peak, Effect], besides: Sequence[Peak], outputs: Sequence[str]
    ) -> tuple[list[Peak], Effect]:
        """Of the peaks that were weighed `alone`, those whose overflows come nearest to the plain outputs.

        An engine keeps some nodes in FP32 of its own accord. The peaks `besides` overflow in every trial.
        """

        def apart(effect: Effect) -> float:
            return sum(effect[x].left if x in effect else self._evidence.outputs[x].rel_l2 for x in outputs)

        def toggled(chosen: Sequence[Peak], changing: Sequence[Peak]) -> list[Peak]:
            return [*(each for each in alone if (each in chosen) != (each in changing)), *besides]

        def nearest_of(groups: list[list[Peak]], effects: Sequence[Effect]) -> tuple[list[Peak], Effect]:
            return min(zip(groups, effects, strict=True), key=lambda pair: apart(pair[1]))

        starts = [toggled(list(alone), left_out) for left_out in ((), *_twins(alone))]
        (best, effect), least = nearest_of(starts, self.effects(starts)), min(map(largest, alone.values()))
        for _ in range(_MOST_ROUNDS):
            if apart(effect) < least / 2:  # so none of them can be wrong
                break
            groups = [toggled(best, [each]) for each in alone]
            effects = self.effects(groups)
            helping = [peak for peak, each in zip(alone, effects, strict=True) if apart(each) < apart(effect)]
            groups.append(toggled(best, helping))
            effects += self.effects(groups[-1:])
            group, nearest = nearest_of(groups, effects)
            if not apart(nearest) < _CLEARLY_NEARER * apart(effect):
                break
            best, effect = group, nearest
        return best, effect
