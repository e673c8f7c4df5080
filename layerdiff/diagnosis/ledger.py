"""The outputs' error, for each output, sample and part, against what an honest run costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from layerdiff.diagnosis.layout import Layout, Outputs
from layerdiff.diagnosis.limit import FEW, Standing
from layerdiff.graph.parts import Part
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import Tally
from layerdiff.session.session import Session

# Two honest runs differ by this much: TensorRT's error was 0.5 to 3 times an emulation's in 34 of 37 healthy runs,
# and the other three truncate, which is emulated too.
_OTHER_KERNELS = 3
FAR_APART = 10  # times; more than any two honest runs differ by
_FP32_NOISE = 8 * FP32_UNIT  # of a whole model


@dataclass(frozen=True)
class Row:
    """One output, or one part of it, in one sample. `left` is its error less the entries that were struck out."""

    output: str
    sample: int
    part: Part | None
    left: Tally


@dataclass(frozen=True, eq=False)
class Ledger:
    """`shipped` against `expected`: the reference's outputs, or a sound run with the struck entries' errors put in."""

    layout: Layout
    outputs: Sequence[str]
    shipped: Outputs
    expected: Outputs

    @property
    def session(self) -> Session:
        return self.layout.session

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
        shape = self.expected.get(output, sample).shape
        return self.layout.parts(output, sample, shape) if self.shipped.get(output, sample).shape == shape else []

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
        return row.left.finite and not self.in_run(row, marked).rel_l2 <= FAR_APART * row.left.rel_l2

    def is_fp32_noise(self, row: Row) -> bool:
        return row.left.rel_l2 <= _FP32_NOISE + self.session.candidate.traits.resolution

    def times_honest(self, row: Row, emulated: float) -> float:
        """The row's error in the most that an honest run may cost, given what an emulation of it did."""
        most = _OTHER_KERNELS * (1 + FEW / max(row.left.count, 1)) * emulated
        return row.left.rel_l2 / (most + _FP32_NOISE + self.session.candidate.traits.resolution)

    @cached_property
    def standing(self) -> Standing:
        return Standing(self.layout, self.shipped, self.expected)
