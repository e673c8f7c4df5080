"""The outputs' error, for each output, sample and part, against what an honest run costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.parts import Part, parts_of
from layerdiff.numerics import task
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import Tally
from layerdiff.session.session import Session

# Two honest runs differ by this much: TensorRT's error was 0.5 to 3 times an emulation's in 34 of 37 healthy runs,
# and the other three truncate, which is emulated too.
_OTHER_KERNELS = 3
_FAR = 10  # times; more than any two honest runs differ by
_FEW = 16  # elements; with fewer, one run may be nearly exact by luck
_FP32_NOISE = 8 * FP32_UNIT  # of a whole model

Outputs = Store | Trace


@dataclass(frozen=True)
class Row:
    """One output, or one part of it, in one sample. `left` is its error less the entries that were struck out."""

    output: str
    sample: int
    part: Part | None
    left: Tally


@dataclass(frozen=True, eq=False)
class Ledger:
    """`shipped` against `expected`: the reference's outputs, or a sound run with the struck entries' errors put in.

    `inner` holds the reference's tensors, whose shapes say where an output's parts lie.
    """

    session: Session
    outputs: Sequence[str]
    shipped: Outputs
    expected: Outputs
    inner: Trace

    @cached_property
    def rows(self) -> Sequence[Row]:
        return [
            Row(name, sample, part, self._tally(self.shipped, name, sample, part))
            for name in self.outputs
            for sample in self.session.samples
            for part in (None, *self._parts(name, sample))
        ]

    def rows_of(self, output: str) -> list[Row]:
        return [row for row in self.rows if row.output == output]

    def _parts(self, output: str, sample: int) -> list[Part]:
        def shape_of(name: str) -> tuple[int, ...] | None:
            holder = next((each for each in (self.session.inputs, self.inner) if name in each), None)
            value = self.session.model.value(name) if holder is None else holder.get(name, sample)
            return None if value is None else value.shape

        shape = shape_of(output)
        if any(each.get(output, sample).shape != shape for each in (self.shipped, self.expected)):
            return []
        return parts_of(self.session.model, output, shape_of)

    def _tally(self, run: Outputs, name: str, sample: int, part: Part | None) -> Tally:
        ours, theirs = run.get(name, sample), self.expected.get(name, sample)
        if part and ours.shape == theirs.shape:
            ours, theirs = part.of(ours), part.of(theirs)
        return Tally(*self.session.options.tolerance).add(ours, theirs, sample)

    def in_run(self, row: Row, run: Outputs) -> Tally:
        """The same row of another run."""
        return self._tally(run, row.output, row.sample, row.part)

    def is_as_marked(self, row: Row, marked: Outputs) -> bool:
        """Whether it errs about as the marked run does, in the norm and at its worst element."""
        honest, left = self.in_run(row, marked), row.left
        if not honest.finite or not left.finite:
            return not honest.finite
        noise = _FP32_NOISE + self.session.candidate.traits.resolution
        in_the_norm = left.rel_l2 <= _OTHER_KERNELS * honest.rel_l2 + noise
        return in_the_norm and max(left.peaks) <= 2 * _OTHER_KERNELS * max(honest.peaks) + 2 * noise * left.magnitude

    def is_far_better_than(self, row: Row, marked: Outputs) -> bool:
        """Then the marked run has a loss of its own, and is no measure of an honest one."""
        return row.left.finite and not self.in_run(row, marked).rel_l2 <= _FAR * row.left.rel_l2

    def is_fp32_noise(self, row: Row) -> bool:
        return row.left.rel_l2 <= _FP32_NOISE + self.session.candidate.traits.resolution

    def times_honest(self, row: Row, emulated: float) -> float:
        """The row's error in the most that an honest run may cost, given what an emulation of it did."""
        most = _OTHER_KERNELS * (1 + _FEW / max(row.left.count, 1)) * emulated
        return row.left.rel_l2 / (most + _FP32_NOISE + self.session.candidate.traits.resolution)

    def past_limit(self, *, coarse: bool, run: Outputs | None = None) -> Iterator[tuple[Row, float]]:
        """The whole outputs that some sample takes past --max-error, with their error where it is no padding.

        `coarse` says that more than FP32 rounding was shown. `run` stands in for the shipped outputs.
        """
        for row in (each for each in self.rows if each.part is None):
            tally = row.left if run is None else self.in_run(row, run)
            if tally.exact and tally.outside:
                yield row, tally.rel_l2
            # FP32 noise around zero is large only in relative terms.
            elif not tally.exact and (tally.outside or (coarse and tally.reference_squares)):
                limit = self.session.options.max_error
                if tally.rel_l2 > limit and (error := min(tally.rel_l2, self._unpadded(row, run))) > limit:
                    yield row, error

    def _unpadded(self, row: Row, run: Outputs | None) -> float:
        ours = (self.shipped if run is None else run).get(row.output, row.sample)
        theirs = self.expected.get(row.output, row.sample)
        real = task.real_positions(self.session.inputs.sample(row.sample), theirs.shape)
        return math.inf if real is None or ours.shape != theirs.shape else Tally().add(ours[real], theirs[real]).rel_l2
