"""A finished comparison with its tensors, fresh or from disk. Looking at it needs none of its runtimes."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from layerdiff.analysis.evidence import Evidence, final
from layerdiff.analysis.replay.evaluate import Evaluator
from layerdiff.analysis.replay.judgement import Assumptions
from layerdiff.analysis.replay.unit import Unit
from layerdiff.analysis.saved.origin import Origin
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.report import Finding, Layer, Report
from layerdiff.core.text import near_miss
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.model import Model, Node
from layerdiff.numerics.stats import Tally


@dataclass
class Witness:
    """What one side showed."""

    trace: Trace
    outputs: Trace
    assumed: Assumptions
    mismatched: list[str]


@dataclass
class Run:
    report: Report
    model: Model
    inputs: Store
    sides: dict[str, Witness]
    origin: Origin = field(default_factory=Origin)
    notes: list[str] = field(default_factory=list)  # on what has changed since
    has_weights: bool = True
    partial: bool = False  # only some tensors were kept

    def __post_init__(self) -> None:
        self.evaluator = Evaluator(self.model, self._evaluate)
        self._stack, self._lock = contextlib.ExitStack(), threading.Lock()

    @classmethod
    def of(cls, report: Report, evidence: Evidence) -> "Run":
        sides = {
            sweep.subject.role: Witness(sweep.subject.trace, final(sweep.subject), sweep.assumed, sweep.mismatched)
            for sweep in (evidence.candidate, evidence.reference)
        }
        return cls(report, evidence.candidate.model, evidence.job.inputs, sides)

    @cached_property
    def _oracle(self) -> OnnxRuntime:
        scratch = self._stack.enter_context(contextlib.closing(Scratch()))
        return self._stack.enter_context(contextlib.closing(OnnxRuntime("ort:plain", Options(), scratch)))

    def _evaluate(self, proto: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            return self._oracle.evaluate(proto, feeds)

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def rows(self) -> dict[str, Layer]:
        return {row.tensor: row for row in self.report.layers}

    def findings_at(self, node: Node) -> list[Finding]:
        return [finding for finding in self.report.findings if node.name in finding.nodes]

    def tensor_of(self, node: Node) -> str:
        blamed = [finding.tensor for finding in self.findings_at(node)]
        return min(node.writes, key=lambda name: (name not in blamed, name not in self.rows))

    def locate(self, name: str | None) -> str:
        """The tensor of a node or of that name. Without a name, the one that matters most."""
        model, report = self.model, self.report
        if name is None:
            blamed = [each for finding in report.findings for each in finding.nodes[-1:] if each in model.by_name]
            first = [report.first_divergence.tensor] if report.first_divergence else []
            name = next(iter([*blamed, *first, *(each for each in model.outputs if each in model.producer)]), "")
        if name in model.by_name and model.by_name[name].writes:
            return self.tensor_of(model.by_name[name])
        if name in model.producer:
            return name
        if readers := model.consumers.get(name):
            raise InputError(
                f'"{name}" is an input or a weight. Name a node that reads it, such as "{readers[0].name}".'
            )
        hint = near_miss(name, dict.fromkeys((*model.by_name, *model.producer))) or " `layerdiff triage` lists them."
        raise InputError(f'{report.model} has no node or tensor "{name}".{hint}')

    def side_at(self, tensor: str) -> str:
        """The side whose own error is of interest here."""
        blamed = [finding.side for finding in self.report.findings if finding.tensor == tensor]
        return "reference" if blamed == ["reference"] else "candidate"

    def unit(self, tensor: str) -> Unit | None:
        witness = self.sides[self.side_at(tensor)]
        if tensor not in witness.trace or tensor in witness.mismatched or not self.has_weights:
            return None
        store = witness.trace.owners[tensor]
        return Unit.of(self.model, [tensor], store, {*self.inputs.names, *store.names} - set(witness.mismatched))

    def neighbours(self, tensor: str, *, upwards: bool) -> list[str]:
        """The nearest layers above or below, past any that were not observed; the worst first."""
        model, found, seen, pending = self.model, list[str](), {tensor}, [tensor]
        while pending:
            name = pending.pop()
            below = (each for node in model.consumers.get(name, ()) for each in node.writes)
            for each in model.producer[name].reads if upwards else below:
                if each in model.producer and each not in seen:
                    seen.add(each)
                    (found if each in self.rows else pending).append(each)
        return sorted(found, key=lambda name: -(self.rows[name].rel_l2 or 0))

    def is_outside(self, row: Layer, atol: float, rtol: float) -> bool:
        """Under another tolerance. Without the tensors, the worst element decides."""
        if not row.max_abs:
            return False
        traces = [witness.trace for witness in self.sides.values()]
        if all(row.tensor in trace for trace in traces):
            pairs = ([trace.get(row.tensor, sample) for trace in traces] for sample in range(len(self.inputs)))
            return any(Tally(atol, rtol).add(ours, theirs).outside for ours, theirs in pairs)
        return row.worst is None or not row.max_abs <= max(atol, rtol * abs(row.worst.reference))
