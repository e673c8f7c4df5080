"""Judging everything that was observed of one side."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from layerdiff.analysis import parallel
from layerdiff.analysis.job import Job, Subject
from layerdiff.analysis.replay.evaluate import Evaluator
from layerdiff.analysis.replay.judge import judge_sample, judge_unit
from layerdiff.analysis.replay.judgement import Assumptions, Judgement
from layerdiff.analysis.replay.unit import Replay, Unit, multiplies
from layerdiff.data.calibration import read_scales
from layerdiff.data.store import Store
from layerdiff.graph import weights
from layerdiff.graph.model import Model
from layerdiff.graph.retype import narrow_formats

_COPIES = 10  # of a unit's tensors, in their own size, that judging it holds at once
_LONGEST_MISMATCH = 4


class _Without:
    def __init__(self, store: Store, left_out: Collection[str], inputs: Store) -> None:
        self.store, self.left_out, self.inputs = store, left_out, inputs

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self.inputs or (name in self.store and name not in self.left_out))


class Sweep:
    def __init__(self, job: Job, subject: Subject, model: Model) -> None:
        """`model` says what each node should compute."""
        self.job, self.subject, self.model = job, subject, model
        self.evaluator = Evaluator(model, lambda proto, feeds: job.oracle.evaluate(proto, feeds))
        self.units: dict[str, Unit] = {}
        self.judgements: dict[str, Judgement] = {}
        self.mismatched: list[str] = []  # observed under a name that means something else in the model
        traits, cache = subject.traits, job.options.calibration_cache
        self.assumed = Assumptions(
            formats=frozenset(traits.formats | narrow_formats(model) | narrow_formats(subject.model)),
            gpu=traits.gpu is not False,
            resolution=traits.resolution,
            is_runtime=traits.side.device == "CPU" and subject.backend.name != "pytorch",
            scales=read_scales(cache) if cache and subject is job.candidate else {},
        )

    def unit(self, targets: list[str], store: Store, left_out: Collection[str] = ()) -> Unit:
        return Unit.of(self.model, targets, store, _Without(store, {*left_out, *self.mismatched}, self.job.inputs))

    def judge(self, tensors: Iterable[str] | None = None) -> None:
        """Judge these observed tensors, or all; then again those that the rest of the run sheds light on."""
        trace = self.subject.trace
        grouped: dict[tuple[int, int], list[str]] = defaultdict(list)
        for name in self.model.tensors if tensors is None else tensors:
            if (
                name in trace
                and name in self.model.producer
                and name not in self.judgements
                and name not in self.mismatched
            ):
                grouped[self.model.producer[name].index, id(trace.owners[name])].append(name)
        self._judge([self.unit(targets, trace.owners[targets[0]]) for targets in grouped.values()])
        if (learned := self._learn()) != self.assumed:
            self.assumed = learned
            self._judge(self._distinct(name for name, judgement in self.judgements.items() if not judgement.settled))
        self._drop_mismatched()

    def _distinct(self, names: Iterable[str]) -> list[Unit]:
        return list({id(self.units[name]): self.units[name] for name in names}.values())

    def _judge(self, units: Sequence[Unit]) -> None:
        for unit, judgements in zip(units, self.judged(units), strict=True):
            self.units |= dict.fromkeys(unit.targets, unit)
            self.judgements |= judgements

    def judged(self, units: Sequence[Unit]) -> list[dict[str, Judgement]]:
        job = self.job
        return parallel.each(
            units,
            lambda unit: judge_unit(self.evaluator, unit, job.inputs, self.assumed),
            self._cost,
            job.memory // 2,
            job.progress,
            f"Replaying the {self.subject.role}'s nodes",
        )

    def _cost(self, unit: Unit) -> int:
        observed = sum(unit.store.nbytes(name) for name in (*unit.targets, *unit.sources) if name in unit.store)
        stored = (
            self.model.initializers.get(name) for node in unit.nodes if node.op != "Gather" for name in node.reads
        )
        return _COPIES * (observed + max((weights.nbytes(tensor) for tensor in stored if tensor), default=0))

    def _learn(self) -> Assumptions:
        shown = {each.arithmetic for each in self.judgements.values() if each.proven and each.arithmetic}
        formats = self.assumed.formats | shown
        presumed: tuple[str, ...] = ()
        if not self.subject.traits.live and self.subject.traits.gpu is not False:
            seen_in_fp32 = any(
                judgement.arithmetic == "fp32" and any(map(multiplies, self.units[name].working))
                for name, judgement in self.judgements.items()
            )
            presumed = () if seen_in_fp32 else tuple(name for name in ("tf32", "fp16", "bf16") if name not in formats)
        return dataclasses.replace(self.assumed, formats=formats, presumed=presumed)

    def _drop_mismatched(self) -> None:
        """A wrong tensor whose readers are wrong by just the opposite is no fault: it is not what they read.

        Converters reuse names, as when a Conv keeps its own after a BatchNormalization is folded into it.
        """
        readers: dict[str, list[Unit]] = defaultdict(list)
        faulty = self.having(lambda judgement: judgement.status == "fault")
        for unit in self._distinct(self.units) if faulty else ():
            for name in unit.sources:
                readers[name].append(unit)
        for first in faulty:
            if first not in self.judgements or self.judgements[first].status != "fault":
                continue
            if all(
                self.judgements[name].status == "sound"
                for unit in readers[first]
                for name in unit.targets
                if name in self.judgements
            ):
                continue
            dropped = [first]
            for _ in range(_LONGEST_MISMATCH):
                if any(name in self.model.outputs for name in dropped):
                    break
                following = {
                    id(unit): unit for name in dropped for unit in readers[name] if unit.targets[0] not in dropped
                }
                joined = [self.unit(unit.targets, unit.store, dropped) for unit in following.values()]
                results = self.judged(joined)
                failing = [
                    name for result in results for name, judgement in result.items() if judgement.status != "sound"
                ]
                if joined and not failing:
                    self.mismatched += dropped
                    for name in dropped:
                        self.judgements.pop(name, None)
                        self.units.pop(name, None)
                    for unit, result in zip(joined, results, strict=True):
                        self.units |= dict.fromkeys(unit.targets, unit)
                        self.judgements |= result
                    break
                dropped += failing

    def having(self, test: Callable[[Judgement], object]) -> list[str]:
        """The tensors whose judgement passes the test, in graph order."""
        found = [name for name, judgement in self.judgements.items() if test(judgement)]
        return sorted(found, key=lambda name: self.model.producer[name].index)

    def replay(self, name: str, sample: int) -> Replay:
        return Replay(self.evaluator, self.units[name], self.job.inputs, sample)

    def again(self, name: str, sample: int) -> Judgement:
        """One sample's judgement, with its lost elements."""
        return judge_sample(self.evaluator, self.units[name], self.job.inputs, self.assumed, sample)[name]
