"""Which nodes FP16 or BF16 cannot carry."""

import math

import numpy as np

from layerdiff.analysis import observe
from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.fix.trials import Trials
from layerdiff.analysis.job import Job, Subject
from layerdiff.analysis.weigh import Change, Trial, effects, largest, weigh
from layerdiff.core.answers import Kept
from layerdiff.core.text import figure
from layerdiff.graph.measure import multiply_accumulates
from layerdiff.graph.model import Model
from layerdiff.graph.opset import raise_opset
from layerdiff.graph.retype import convertible, opset_for, retype
from layerdiff.numerics.formats import FORMATS, is_unquantized_float, widen

HEADROOM = 4
_MOST_WEIGHED = 64


class Floats:
    def __init__(self, job: Job, precision: str) -> None:
        self.job, self.fmt = job, FORMATS[precision]
        opset = opset_for(job.model, precision)
        self.model = raise_opset(job.model, opset) if opset > job.model.opset else job.model
        self.nodes = {node.name: node for node in convertible(self.model, precision)}
        self.trials = Trials(job, lambda kept: retype(self.model, precision, job.scratch.new("retyped"), set(kept)))
        self.reasons: dict[str, str] = {}

    def search(self) -> list[str] | None:
        needed = self._for_range()
        if self.trials.outcome(needed).meets:
            return needed
        kept = self.trials.fewest(needed, self._ranked(self.trials.make(needed)))
        working = {name for name, node in self.nodes.items() if not self.model.static.issuperset(node.writes)}
        return None if kept is None or working.issubset(kept) else kept

    def describe(self, kept: list[str]) -> list[Kept]:
        nodes = sorted(map(self.nodes.__getitem__, kept), key=lambda node: node.index)
        usual = "the outputs miss the target without it"
        return [Kept(node.name, node.op, self.reasons.get(node.name, usual)) for node in nodes]

    def _around(self, tensor: str, reason: str) -> list[str]:
        """A tensor stays FP32 only between an FP32 writer and FP32 readers."""
        model, names = self.model, []
        for node in (model.producer.get(tensor), *model.consumers.get(tensor, ())):
            if node and node.name in self.nodes:
                names.append(node.name)
                if tensor in node.writes:
                    self.reasons[node.name] = f"its result {reason}"
                self.reasons.setdefault(node.name, f'it reads "{tensor}", which {reason}')
        return names

    def _value(self, name: str, sample: int) -> np.ndarray | None:
        holder = next((each for each in (self.job.inputs, self.job.reference.trace) if name in each), None)
        return holder.get(name, sample) if holder else self.job.model.value(name)

    def _for_range(self) -> list[str]:
        """Values near or past the limit, unless an infinity in their place does no harm, as in a mask."""
        job, limit = self.job, self.fmt.largest / HEADROOM
        peaks: dict[str, tuple[float, int]] = {}
        for name in dict.fromkeys(name for node in self.nodes.values() for name in (*node.reads, *node.writes)):
            for sample in range(1 if name in job.model.initializers else len(job.inputs)):
                values = self._value(name, sample)
                if values is None or not is_unquantized_float(values) or not values.size:
                    continue
                peak = max(float(values.max()), -float(values.min()))
                peak = peak if math.isfinite(peak) else float(np.abs(values[np.isfinite(values)]).max(initial=0))
                # A constant does not grow with the inputs.
                if peak > max(self.fmt.largest if name in job.model.static else limit, peaks.get(name, (0.0, 0))[0]):
                    peaks[name] = peak, sample
        needed = []
        for sample in {sample for _, sample in peaks.values()}:
            for name in self._harmful([name for name in peaks if peaks[name][1] == sample], sample, limit):
                side = "past" if peaks[name][0] > self.fmt.largest else "too near"
                needed += self._around(name, f"reaches {peaks[name][0]:.3g}, {side} {self.fmt.name.upper()}'s limit")
        return list(dict.fromkeys(needed))

    def _harmful(self, names: list[str], sample: int, limit: float) -> list[str]:
        job = self.job

        def change(name: str) -> Change:
            values = widen(self._value(name, sample))
            far = (np.abs(values) > limit) & np.isfinite(values)
            # Converted constants stop at the limit. What is computed from the inputs overflows.
            end = self.fmt.largest if name in job.model.static else np.inf
            return Change(~far, np.where(far, np.copysign(end, values), 0.0))

        def trial(*chosen: str) -> Trial:
            return lambda: {name: change(name) for name in chosen}

        job.progress("Weighing the values near the limit")
        together = effects(job, names, [trial(*names)], sample)
        if together and largest(together[0]) <= self.fmt.unit:
            return []
        apart = effects(job, names, [trial(name) for name in names], sample) if len(names) <= _MOST_WEIGHED else None
        if apart is None:  # a mask's far values are all negative
            return [name for name in names if np.max(widen(self._value(name, sample))) > limit]
        return [name for name, effect in zip(names, apart, strict=True) if largest(effect) > self.fmt.unit]

    def _ranked(self, model: Model) -> list[list[str]]:
        """Groups of nodes by what their own error costs the outputs, and then all the others, the cheapest first."""
        job = self.job
        job.candidate = Subject("candidate", job.candidate.backend, model)
        observe.observe(job, job.candidate)
        evidence = Evidence(job)
        evidence.measure()
        sweep, totals = evidence.candidate, evidence.totals

        def suspicion(name: str) -> tuple[bool, float]:
            judgement = sweep.judgements[name]
            after = [each for node in job.model.consumers.get(name, ()) for each in node.writes if each in totals]
            gains = [min(totals[each].rel_l2, 1.0) / max(evidence.incoming(each), self.fmt.unit) for each in after]
            grave = judgement.status == "fault" or judgement.event in ("overflow", "whole")
            return grave, min(judgement.own_error or 0.0, 1.0) * max([1.0, *gains])

        suspects = sorted(sweep.having(lambda each: each.coarse), key=suspicion, reverse=True)
        job.progress("Weighing the errors")
        costs = {name: largest(effect) for name, effect in weigh(sweep, suspects[:_MOST_WEIGHED]).items()}
        groups = []
        for name in sorted(costs, key=costs.__getitem__, reverse=True):
            lost = {
                "whole": "holds whole numbers that the format rounds",
                "underflow": "underflows",
                "overflow": "overflows",
            }
            rounds = f"costs the outputs {figure(costs[name])} when rounded"
            group = self._around(name, lost.get(sweep.judgements[name].event or "", rounds))
            groups.append([*group, *(node.name for node in sweep.units[name].nodes if node.name in self.nodes)])
        work = self.work()
        return groups + [[name] for name in sorted(self.nodes, key=lambda name: work.get(name, 0))]

    def work(self) -> dict[str, int]:
        """Each node's multiply-accumulates, on the first sample."""

        def shape_of(name: str) -> tuple[int, ...] | None:
            return None if (value := self._value(name, 0)) is None else value.shape

        return {node.name: multiply_accumulates(node, shape_of) for node in self.job.model.nodes}
