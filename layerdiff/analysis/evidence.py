"""All that was measured of two sides, before any conclusion is drawn."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from layerdiff.analysis import parallel
from layerdiff.analysis.job import Job, Subject
from layerdiff.analysis.replay.sweep import Sweep
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.numerics import task
from layerdiff.numerics.formats import Format, coarsest
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import Tally


def final(subject: Subject) -> Trace:
    """A side's outputs as it ships: from the plain run where there is one."""
    trace = Trace()
    if subject.plain is not None:
        trace.add(subject.plain, subject.model.outputs)
    for name in subject.model.outputs:
        if name in subject.trace:
            trace.owners.setdefault(name, subject.trace.owners[name])
    return trace


class Evidence:
    def __init__(self, job: Job) -> None:
        self.job, self.model = job, job.model
        # A quantized form is meant to compute something else, so it answers to its own graph.
        self.candidate = Sweep(job, job.candidate, job.candidate.model if job.quantized else job.model)
        self.reference = Sweep(job, job.reference, job.model)
        self.totals: dict[str, Tally] = {}  # of the marked runs
        self.complete = True  # False once a search stopped early

    def tally(self, name: str, candidate: Trace | Store, reference: Trace | Store) -> Tally:
        tally = Tally(*self.job.options.tolerance)
        for sample in range(len(self.job.inputs)):
            tally.add(candidate.get(name, sample), reference.get(name, sample), sample)
        return tally

    def measure(self, tensors: Iterable[str] | None = None) -> None:
        """Judge and compare these tensors, or all that were observed."""
        job = self.job
        ours, theirs = job.candidate.trace, job.reference.trace
        names = list(ours.owners if tensors is None else tensors)
        self.candidate.judge(names)
        shared = [name for name in names if name in ours and name in theirs and name not in self.totals]
        tallies = parallel.each(
            shared,
            lambda name: self.tally(name, ours, theirs),
            lambda name: 2 * ours.owners[name].nbytes(name),
            job.memory // 2,
            job.progress,
            "Comparing tensors",
        )
        self.totals |= zip(shared, tallies, strict=True)
        trusted = job.reference.backend.name == "ort:plain"
        self.reference.judge([name for name in shared if self._jumps(name)] if trusted else None)
        for name in (*self.candidate.mismatched, *self.reference.mismatched):
            self.totals.pop(name, None)

    def _jumps(self, name: str) -> bool:
        """Whether the difference grows here by more than the candidate's own error: the reference may be to blame."""
        judgement, tally = self.candidate.judgements.get(name), self.totals[name]
        if judgement is None or not tally.rel_l2:
            return False
        accounted = self.incoming(name) + (judgement.own_error or 0.0)
        return judgement.status == "fault" or tally.rel_l2 > 2 * accounted + 4 * FP32_UNIT

    def incoming(self, name: str) -> float:
        """The largest total error among the observed inputs of this tensor's unit."""
        unit = self.candidate.units.get(name)
        return max(
            (self.totals[each].rel_l2 for each in (unit.sources if unit else ()) if each in self.totals), default=0.0
        )

    @cached_property
    def outputs(self) -> dict[str, Tally]:
        ours, theirs = final(self.job.candidate), final(self.job.reference)
        return {name: self.tally(name, ours, theirs) for name in self.model.outputs if name in ours and name in theirs}

    @property
    def format(self) -> Format:
        """The coarsest arithmetic that was seen on either side."""
        sweeps = (self.candidate, self.reference)
        return coarsest(each.arithmetic for sweep in sweeps for each in sweep.judgements.values() if each.coarse)

    @cached_property
    def coarse(self) -> bool:
        return any(each.coarse for sweep in (self.candidate, self.reference) for each in sweep.judgements.values())

    @cached_property
    def without_padding(self) -> dict[str, float]:
        """The error at real positions, of the outputs that have padded ones."""
        ours, theirs, found = final(self.job.candidate), final(self.job.reference), {}
        for name, whole in self.outputs.items():
            tally, padded = Tally(), False
            for sample in range(len(self.job.inputs) if whole.reference_shape is None and whole.rel_l2 else 0):
                candidate, reference = ours.get(name, sample), theirs.get(name, sample)
                real = task.real_positions(self.job.inputs.sample(sample), reference.shape)
                padded |= real is not None
                tally.add(*((candidate, reference) if real is None else (candidate[real], reference[real])))
            if padded:
                found[name] = tally.rel_l2
        return found

    @cached_property
    def past_limit(self) -> list[str]:
        """The outputs outside the given tolerance, or past --max-error without one."""
        options = self.job.options

        def fails(name: str, tally: Tally) -> bool:
            if options.tolerance_given or tally.exact:
                return bool(tally.outside)
            if not tally.outside and (not self.coarse or not tally.reference_squares):
                return False  # FP32 noise around zero is large only in relative terms
            return min(tally.rel_l2, self.without_padding.get(name, np.inf)) > options.max_error

        return [name for name, tally in self.outputs.items() if fails(name, tally)]

    def worst_sample(self, name: str) -> int:
        return int(np.argmax(self.outputs[name].peaks))
