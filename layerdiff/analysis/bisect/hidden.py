"""A fault that marking hides: the fewest tensors that must stay unobserved for it to show, and what cures it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.analysis import observe
from layerdiff.analysis.bisect.passes import name_passes
from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.findings.case import quoted
from layerdiff.analysis.replay.judge import judge_unit
from layerdiff.analysis.replay.unit import Unit
from layerdiff.analysis.search import shrink
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding, Report
from layerdiff.core.text import count, figure
from layerdiff.data.store import Store
from layerdiff.graph import files
from layerdiff.graph.mark import mark
from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import distance, gap, squares

_PROBES = 32
_FEWEST_BETWEEN = 24  # tensors between two probes, so that they seldom cut through a fusion
_ALIKE = 0.2


def same_failure(error: Array, original: Array) -> bool:
    """Whether an error is a good part of the original one, and points the same way."""
    if error.shape != original.shape or not np.isfinite(original).all():
        return error.shape != original.shape or not np.isfinite(error).all()
    size, wanted = squares(error), squares(original)
    return size >= _ALIKE**2 * wanted and float(np.vdot(error, original)) >= _ALIKE * math.sqrt(size * wanted) > 0


class HiddenFault:
    def __init__(self, evidence: Evidence, report: Report, finding: Finding) -> None:
        self.evidence, self.report, self.finding = evidence, report, finding
        self.job = job = evidence.job
        self.model = job.candidate.model
        self.inputs = job.store(job.inputs.sample(finding.sample))
        self.output = self.watched = str(finding.tensor)
        self.pool = [
            name
            for name in observe.wanted(job, job.candidate)
            if name not in self.model.outputs and name not in job.candidate.refused
        ]
        assert job.candidate.plain is not None
        self.wrong = job.candidate.plain.get(self.output, finding.sample)
        self.expected = job.reference.trace.get(self.output, finding.sample)
        self._answers: dict[frozenset[str], bool] = {}

    def _build(self, marks: Sequence[str], **switches: Any) -> Store | None:
        try:
            return self.job.build(marks, inputs=self.inputs, **switches)
        except RunFailure:
            return None

    def _error(self, value: Array, name: str) -> Array:
        clean = self.clean.get(name)
        return gap(value, clean) if value.shape == clean.shape else np.full(1, np.inf)

    def narrow(self, folder: Path | None) -> None:
        job, finding, report = self.job, self.finding, self.report
        clean = self._build(self.pool)
        if clean is None or not self.cured(clean):
            report.notes.append("Marking every tensor at once does not cure the fault, so no region can be named.")
            return
        self.clean = clean
        self.original = self._error(self.wrong, self.output)
        # The builds so far each left part of the graph fused, so their totals below the fault are not its doing.
        report.first_divergence = None
        if job.candidate.traits.gpu:
            result = "is right, so the region is less sure" if finding.intermittent else "fails too"
            report.steps.append(f"A second build of the unmarked model {result}.")
        unobserved = self._by_probes()
        self._name_region(unobserved)
        for unobserved in shrink(unobserved, self._fails):  # noqa: B020
            self._name_region(unobserved)
        report.steps.append(
            f"It needs {count(len(unobserved), 'tensor')} unobserved, and still fails with all others marked."
        )
        if job.candidate.backend.name.startswith("ort"):
            name_passes(job, report, finding, lambda **switches: self.cured(self._build((), **switches)))
        if not finding.passes:
            self._cure_by_marking(unobserved, folder)

    def cured(self, store: Store | None) -> bool:
        if store is None:
            return False
        error = distance(store.get(self.output), self.expected)
        if error <= 8 * FP32_UNIT or not error < distance(self.wrong, self.expected) / 2:
            return error <= 8 * FP32_UNIT
        sweep = self.evidence.candidate
        unit = Unit.of(sweep.model, [self.output], store, self.inputs)
        judgement = judge_unit(sweep.evaluator, unit, self.inputs, sweep.assumed)[self.output]
        return judgement.status == "sound" and judgement.event != "overflow"

    def _fails(self, unobserved: Sequence[str]) -> bool:
        key = frozenset(unobserved)
        if key not in self._answers:
            self.job.progress(f"Leaving {count(len(key), 'tensor')} unobserved (build {self.job.builds + 1})")
            self._answers[key] = False
            for _ in range(3 if self.finding.intermittent else 1):
                if store := self._build(
                    [name for name in self.pool if name not in key], fresh=self.finding.intermittent
                ):
                    self._answers[key] = same_failure(self._error(store.get(self.watched), self.watched), self.original)
                    self.job.scratch.discard(store.folder)
                if self._answers[key]:
                    break
        return self._answers[key]

    def _by_probes(self) -> list[str]:
        """One build with a few tensors marked, far apart, shows between which two the fault lies."""
        pool = self.pool
        stride = max(len(pool) // _PROBES, _FEWEST_BETWEEN)
        for offset in (stride - 1, stride // 2) if len(pool) > 2 * stride else ():
            probes = range(offset, len(pool), stride)
            store = self._build([pool[index] for index in probes])
            if store is None or not same_failure(self._error(store.get(self.output), self.output), self.original):
                continue  # a probe cut through the fusion
            at = next((index for index in probes if self._departs(store, pool[index])), len(pool))
            if at < len(pool):
                self.watched = pool[at]
                self.original = self._error(store.get(self.watched), self.watched)
            self.report.steps.append(f'With {len(probes)} tensors marked it still fails, first at "{self.watched}".')
            for before, after in ((stride, 0), (3 * stride, stride)):
                if self._fails(
                    near := [name for name in pool[max(at - before, 0) : at + after] if name != self.watched]
                ):
                    return near
            return [name for index, name in enumerate(pool) if index not in probes]
        return pool

    def _departs(self, store: Store, name: str) -> bool:
        reference = self.job.reference.trace
        noise = distance(self.clean.get(name), reference.get(name, self.finding.sample)) if name in reference else 0.0
        return distance(store.get(name), self.clean.get(name)) > 4 * noise + 32 * FP32_UNIT

    def _name_region(self, unobserved: Sequence[str]) -> None:
        model = self.model
        touching = {node for name in unobserved for node in (model.producer[name], *model.consumers.get(name, ()))}
        nodes = sorted(touching, key=lambda node: node.index)
        self.finding.nodes = [node.name for node in nodes if node.op != "Constant"]
        self.finding.message = (
            self.finding.message.split(" It lies in ")[0]
            + f" It lies in {count(len(self.finding.nodes), 'node')}: {quoted(self.finding.nodes, 10)}."
        )
        self.report.summary = f"An optimization is wrong in {quoted(self.finding.nodes)}."

    def _cure_by_marking(self, unobserved: list[str], folder: Path | None) -> None:
        """Each of the region's tensors breaks its fusion. If that is not enough, the fault is elsewhere too."""
        job, finding = self.job, self.finding
        job.progress("Finding tensors whose marking cures it")
        marks = next((each for each in ([*unobserved[-1:]], unobserved) if self.cured(self._build(each))), self.pool)
        for marks in shrink(marks, lambda each: self.cured(self._build(each))):  # noqa: B020
            finding.cured_by_marking = marks
        finding.cured_by_marking = marks
        finding.advice = (
            f"Returning {quoted(marks)} as an output cures it (was {figure(distance(self.wrong, self.expected))})."
        )
        target = folder / "workaround.onnx" if folder else job.options.workaround
        if target is not None:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            files.save(self.model.derive(mark(self.model, marks, typed=True)), Path(target))
            finding.advice += f" {target} is that model."
