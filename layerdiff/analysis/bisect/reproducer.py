"""The smallest model that still shows a finding."""

from pathlib import Path

import numpy as np

from layerdiff.analysis.bisect.bug_report import Failing, write_files
from layerdiff.analysis.bisect.region import Region, refuses_alike
from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.replay.evaluate import CannotReplay, Evaluator
from layerdiff.analysis.replay.judge import judge_unit
from layerdiff.analysis.replay.unit import Replay, Unit
from layerdiff.analysis.search import shrink
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding, Report
from layerdiff.core.text import count
from layerdiff.graph.model import Node
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.stats import distance

_STILL_THERE = 0.3  # of the original error


class _Search:
    def __init__(self, evidence: Evidence, finding: Finding, refusal: RunFailure | None) -> None:
        self.evidence, self.job, self.finding, self.refusal = evidence, evidence.job, finding, refusal
        self.sweep = evidence.reference if finding.side == "reference" else evidence.candidate
        self.evaluator = Evaluator(self.job.model, lambda proto, feeds: self.job.oracle.evaluate(proto, feeds))
        self.tensor = None if finding.cause == "optimization" else finding.tensor
        self.best: Failing | None = None

    def start(self) -> list[Node]:
        model, unit = self.job.candidate.model, self.sweep.units.get(self.tensor or "")
        if unit is not None and self.tensor in model.producer:
            return model.behind([str(self.tensor)], lambda name: name in unit.sources)
        return [model.by_name[name] for name in self.finding.nodes if name in model.by_name] or list(model.nodes)

    def expected(self, region: Region, name: str) -> tuple[Array, Unit] | None:
        if name not in self.job.model.producer:
            return None
        inputs = self.job.store(region.inputs)
        unit = Unit.of(self.job.model, [name], inputs, inputs)
        try:
            with np.errstate(all="ignore"):
                if self.finding.cause != "export" and all(each in inputs for each in unit.sources):
                    exact = Replay(self.evaluator, unit, inputs, 0).exact(name)
                    return exact.astype(np.float32) if is_unquantized_float(exact) else exact, unit
        except CannotReplay:
            pass
        reference = self.job.reference.trace
        return (reference.get(name, self.finding.sample), unit) if name in reference else None

    def fails(self, nodes: list[Node]) -> bool:
        job, finding = self.job, self.finding
        job.progress(f"Trying {count(len(nodes), 'node')} as a reproducer")
        region = Region.of(job, nodes, finding.sample, self.tensor)
        if self.refusal:
            if alike := refuses_alike(job, region, self.refusal):
                self.best = Failing(region, {}, {})
            return alike
        if self.tensor and self.tensor not in region.model.outputs:
            return False
        inputs = job.store(region.inputs)
        try:
            own = finding.side == "reference" and finding.cause != "export"
            store = (
                job.reference.backend.run(region.model, inputs) if own else job.build(model=region.model, inputs=inputs)
            )
        except RunFailure:
            return False
        for name in [self.tensor] if self.tensor else region.model.outputs:
            if (found := self.expected(region, name)) is None:
                continue
            expected, unit = found
            unit.store = store
            judgement = (
                judge_unit(self.evaluator, unit, inputs, self.sweep.assumed)[name]
                if finding.cause in ("fault", "optimization")
                else None
            )
            if judgement is None or judgement.status == "unjudged":
                shown = distance(store.get(name), expected) >= _STILL_THERE * self._original_error(name) > 0
            else:
                shown = judgement.status == "fault" or judgement.event == "overflow"
            if shown:
                self.best = Failing(region, {name: expected}, {name: store.get(name)})
                return True
        return False

    def _original_error(self, name: str) -> float:
        judgement, tally = self.sweep.judgements.get(name), self.evidence.totals.get(name)
        own = (
            judgement.own_error
            if judgement and self.finding.cause not in ("amplified", "quantization", "optimization")
            else None
        )
        return min(own or (tally.rel_l2 if tally else 0.0) or 0.1, 1.0)

    def grown(self, nodes: list[Node], rings: int) -> list[Node]:
        """With their producers, consumers and siblings, which a fusion may need."""
        model, found = self.job.candidate.model, set(nodes)
        for _ in range(rings):
            tensors = {name for node in found for name in (*node.reads, *node.writes) if name not in model.initializers}
            found.update(model.producer[name] for name in tensors if name in model.producer)
            found.update(reader for name in tensors for reader in model.consumers.get(name, ()))
        return sorted(found, key=lambda node: node.index)

    def recorded(self, nodes: list[Node]) -> Failing:
        """Without a runtime to try it on: the nodes as they were recorded."""
        job, name = self.job, self.tensor or str(self.finding.tensor)
        region = Region.of(job, nodes, self.finding.sample, name)
        holder = self.sweep.subject.trace if self.tensor or job.candidate.plain is None else job.candidate.plain
        unit = self.sweep.units.get(self.tensor or "")
        for source in region.inputs if unit else ():
            if unit and source in unit.store:
                region.inputs[source] = unit.store.get(source, self.finding.sample).astype(region.inputs[source].dtype)
        found = self.expected(region, name)
        return Failing(
            region,
            {name: found[0]} if found else {},
            {name: holder.get(name, self.finding.sample)} if name in holder else {},
        )


def write(
    evidence: Evidence, report: Report, finding: Finding, folder: Path, refusal: RunFailure | None = None
) -> None:
    search = _Search(evidence, finding, refusal)
    subject = evidence.job.candidate if finding.cause == "export" else search.sweep.subject
    nodes = start = search.start()
    try:
        rings = 1
        while (
            subject.traits.live and not search.fails(nodes) and len(larger := search.grown(nodes, rings)) > len(nodes)
        ):
            nodes, rings = larger, rings * 2
        if search.best and len(nodes) > len(start):
            for _ in shrink(nodes, search.fails):
                pass
    finally:
        if search.best or not refusal:
            write_files(evidence.job, subject, report, finding, search.best or search.recorded(start), folder)
