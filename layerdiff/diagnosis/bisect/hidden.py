"""A fault that marking hides: the fewest tensors that must stay unobserved for it to show, and what cures it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerdiff.backends.capabilities import Optimizer
from layerdiff.core.errors import RunFailure
from layerdiff.core.text import count
from layerdiff.data.store import Store
from layerdiff.diagnosis.bisect.narrowing import Narrowing
from layerdiff.diagnosis.bisect.passes import PassSearch
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.hidden import Workaround
from layerdiff.diagnosis.search import shrink, with_foresight
from layerdiff.judge.decide import judge_stretch
from layerdiff.judge.judgement import Event, Status
from layerdiff.judge.stretch import Stretch
from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import distance, gap, squares
from layerdiff.session.ahead import build_ahead, builds_at_once
from layerdiff.session.observe import wanted

_PROBES = 32  # in one build, which stands for five halvings
_FEWEST_BETWEEN = 24  # tensors between two probes, so that they seldom cut through a fusion
_ALIKE = 0.2  # in size and in cosine; one of several faulty places gives only a part of the whole error
_TRIES_IF_INTERMITTENT = 3  # builds, before a fault that comes and goes is taken to be absent
_NO_ERROR = 8 * FP32_UNIT  # so small that no replay is needed to call it rounding


@dataclass(frozen=True)
class MarkingDoesNotCure(Fact):
    """With every tensor marked at once, the fault is still there."""


@dataclass(frozen=True)
class SecondBuild(Fact):
    """What a second build of the unmarked model did."""

    fails: bool


@dataclass(frozen=True)
class Probed(Fact):
    """With this many tensors marked the fault still shows, first in this one."""

    probes: int
    tensor: str


@dataclass(frozen=True)
class NeedsUnobserved(Fact):
    """The fault shows with all but this many tensors marked."""

    tensors: int


@dataclass(frozen=True)
class RegionFound(Fact):
    """The nodes around the tensors that must stay unobserved."""

    nodes: Sequence[str]


def same_failure(error: Array, original: Array) -> bool:
    """Whether an error is a good part of the original one, and points the same way."""
    if error.shape != original.shape:
        return True
    if not np.isfinite(original).all():
        return not np.isfinite(error).all()
    size, whole = squares(error), squares(original)
    return size >= _ALIKE**2 * whole and float(np.vdot(error, original)) >= _ALIKE * math.sqrt(size * whole) > 0


class HiddenFaultSearch:
    """Narrows the `HiddenFault` at `index`, on its one sample. `run` may be stopped at any build."""

    _clean: Store  # a build with everything marked, which is right
    _original: Array  # the fault's error in the watched tensor

    def __init__(self, narrowing: Narrowing, index: int) -> None:
        self._narrowing, self._index = narrowing, index
        self._session, self._evidence = narrowing.session, narrowing.evidence
        finding, seen = narrowing.diagnosis.findings[index], narrowing.evidence.candidate.seen
        assert finding.tensor is not None and seen.plain is not None
        self._output = self._watched = finding.tensor
        self._sample, self._intermittent = finding.sample, finding.intermittent
        self._tries = _TRIES_IF_INTERMITTENT if finding.intermittent else 1
        self._model = self._session.candidate.model
        self._inputs = self._session.store(self._session.inputs.sample(finding.sample))
        markable = wanted(self._session, self._session.candidate)
        self._pool = [name for name in markable if name not in self._model.outputs and name not in seen.refused]
        self._wrong = seen.plain.get(self._output, finding.sample)
        self._expected = self._evidence.reference.seen.trace.get(self._output, finding.sample)
        self._answers: dict[frozenset[str], bool] = {}

    def run(self) -> None:
        narrowing, runtime = self._narrowing, self._session.candidate.runtime
        clean = self._build(self._pool)
        if clean is None or not self._is_cured(clean):
            narrowing.note(MarkingDoesNotCure())
            return
        self._clean = clean
        self._original = self._error(self._wrong, self._output)
        # The builds so far each left part of the graph fused, so their totals below the fault are not its doing.
        narrowing.update(first_divergence=None)
        if runtime.traits.gpu:
            narrowing.step(SecondBuild(fails=not self._intermittent))
        unobserved = self._by_probes()
        self._name_region(unobserved)
        for fewer in self._shrink(unobserved, self._fails, self._all_but):
            self._name_region(fewer)
            unobserved = fewer
        narrowing.step(NeedsUnobserved(len(unobserved)))
        if isinstance(runtime, Optimizer):
            PassSearch(narrowing, self._index, runtime, self._is_cured, inputs=self._inputs).run()
        cure = narrowing.diagnosis.findings[self._index].pass_cure
        if cure is None or not cure.passes:
            self._cure_by_marking(unobserved)

    def _shrink(
        self, tensors: list[str], holds: Callable[[list[str]], bool], marks_for: Callable[[list[str]], list[str]]
    ) -> Iterator[list[str]]:
        """A fault that comes and goes gets each of its builds afresh, and alone."""
        session = self._session

        def prepare(questions: Sequence[list[str]]) -> None:
            build_ahead(session, [session.request_for(marks_for(each), inputs=self._inputs) for each in questions])

        most = 1 if self._intermittent else builds_at_once(session)
        return with_foresight(partial(shrink, tensors), holds, prepare, most)

    def _all_but(self, unobserved: Sequence[str]) -> list[str]:
        left_out = set(unobserved)
        return [name for name in self._pool if name not in left_out]

    def _build(self, marks: Sequence[str]) -> Store | None:
        try:
            return self._session.build(marks, inputs=self._inputs, fresh=self._intermittent)
        except RunFailure:
            return None

    def _error(self, value: Array, name: str) -> Array:
        clean = self._clean.get(name)
        return gap(value, clean) if value.shape == clean.shape else np.full(1, np.inf)

    def _shows_fault(self, store: Store) -> bool:
        return same_failure(self._error(store.get(self._watched), self._watched), self._original)

    def _is_cured(self, store: Store) -> bool:
        error = distance(store.get(self._output), self._expected)
        if error <= _NO_ERROR:
            return True
        if not error < distance(self._wrong, self._expected) / 2:
            return False
        side = self._evidence.candidate
        whole_model = Stretch.of(side.model, [self._output], store, self._inputs)
        judgement = judge_stretch(side.evaluator, whole_model, self._inputs, side.assumed)[self._output]
        return judgement.status is Status.SOUND and judgement.event is not Event.OVERFLOW

    def _marking_cures(self, marks: Sequence[str]) -> bool:
        return all(self._built_once(marks, self._is_cured) for _ in range(self._tries))

    def _built_once(self, marks: Sequence[str], test: Callable[[Store], bool]) -> bool:
        """Whether one build with these marks passes the test. One that fails to build passes none."""
        store = self._build(marks)
        if store is None:
            return False
        passes = test(store)
        self._session.scratch.discard(store.folder)
        return passes

    def _fails(self, unobserved: Sequence[str]) -> bool:
        """Whether the fault shows with all but these marked."""
        key = frozenset(unobserved)
        if key not in self._answers:
            self._session.progress(f"Leaving {count(len(key), 'tensor')} unobserved (build {self._session.builds + 1})")
            marks = self._all_but(unobserved)
            self._answers[key] = any(self._built_once(marks, self._shows_fault) for _ in range(self._tries))
        return self._answers[key]

    def _by_probes(self) -> list[str]:
        """One build with a few tensors marked, far apart, shows between which two the fault lies."""
        pool = self._pool
        stride = max(len(pool) // _PROBES, _FEWEST_BETWEEN)
        if len(pool) <= 2 * stride:
            return pool
        for offset in (stride - 1, stride // 2):
            probes = range(offset, len(pool), stride)
            store = self._build([pool[index] for index in probes])
            if store is not None and self._shows_fault(store):  # else a probe cut through the fusion
                return self._near_first_wrong_probe(store, probes)
        return pool

    def _near_first_wrong_probe(self, store: Store, probes: range) -> list[str]:
        pool, stride = self._pool, probes.step
        at = next((index for index in probes if self._departs(store, pool[index])), len(pool))
        if at < len(pool):
            self._watched = pool[at]
            self._original = self._error(store.get(self._watched), self._watched)
        self._narrowing.step(Probed(len(probes), self._watched))
        for before, after in ((stride, 0), (3 * stride, stride)):
            near = [name for name in pool[max(at - before, 0) : at + after] if name != self._watched]
            if self._fails(near):
                return near
        return [name for index, name in enumerate(pool) if index not in probes]

    def _departs(self, store: Store, name: str) -> bool:
        """From the clean build, by several times what that one is off itself."""
        reference, clean = self._evidence.reference.seen.trace, self._clean.get(name)
        noise = distance(clean, reference.get(name, self._sample)) if name in reference else 0.0
        return distance(store.get(name), clean) > 4 * (noise + _NO_ERROR)

    def _name_region(self, unobserved: Sequence[str]) -> None:
        model = self._model
        touching = {node for name in unobserved for node in (model.producer[name], *model.consumers.get(name, ()))}
        nodes = [node.name for node in sorted(touching, key=lambda node: node.index) if node.op != "Constant"]
        self._narrowing.revise(self._index, nodes=nodes)
        self._narrowing.update(summary=RegionFound(nodes))

    def _cure_by_marking(self, unobserved: list[str]) -> None:
        """Each of the region's tensors breaks its fusion. If that is not enough, the fault is elsewhere too."""
        self._session.progress("Finding tensors whose marking cures it")
        marks = next(filter(self._marking_cures, (unobserved[-1:], unobserved)), self._pool)
        for fewer in self._shrink(marks, self._marking_cures, list):
            self._narrowing.revise(self._index, cured_by_marking=fewer)
            marks = fewer
        workaround = Workaround(distance(self._wrong, self._expected))
        self._narrowing.revise(self._index, cured_by_marking=marks, workaround=workaround)
