"""What the replay concludes about one tensor, and what it may assume on the way."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from layerdiff.core.report import Attempt
from layerdiff.core.vocabulary import Precision
from layerdiff.judge.stretch import Stretch
from layerdiff.numerics.formats import COARSENESS, Array
from layerdiff.numerics.stats import ratio


class Status(Enum):
    """What became of a tensor before the judge. The higher the value, the graver."""

    SOUND = 0  # some honest arithmetic explains it
    CLEARED = 1  # none does, but the witnesses show that this comes of looking
    UNJUDGED = 2
    DISPUTED = 3  # the evaluators disagree on what is right
    FAULT = 4  # a suspect, until the witnesses have been heard


class Event(Enum):
    """A loss beyond rounding that an honest computation in a narrow format suffers."""

    OVERFLOW = auto()
    UNDERFLOW = auto()
    WHOLE_NUMBERS = auto()  # counts or indices past the last integer that the format holds exactly


class Why(Enum):
    """Why a tensor was not judged by the size of its error."""

    RANDOM = auto()
    NO_EVALUATOR = auto()
    UNKNOWN_INPUT = auto()
    UNKNOWN_SCALES = auto()  # of a calibrated engine
    COMPLEX = auto()
    UNSEEN_TIE = auto()
    BORDERLINE = auto()  # a long stretch just past its allowance, which is itself an estimate
    MAY_HAVE_STALLED = auto()  # a shader's long FP16 sum errs by what that can cost, but not in the order that is known
    BROKEN_INPUTS = auto()  # they hold NaN or infinities
    EVALUATORS_DISAGREE = auto()
    # These two are faults.
    WRONG_SHAPE = auto()
    TEXT = auto()


@dataclass(frozen=True)
class Reason:
    """A `Why` with its particulars: the input that is unknown, or the observed shape and the right one."""

    why: Why
    tensor: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Assumptions:
    """What the judge may take for granted about the side that gave the values."""

    formats: frozenset[Precision] = frozenset()  # permitted by the side's settings, or seen elsewhere in this run
    presumed: tuple[Precision, ...] = ()  # neither shown nor ruled out
    gpu: bool = True
    recomputes: bool = True  # an operand may have been computed twice: to be returned, and inside its reader
    fuses: bool = True  # a reader may get an operand before it is rounded, and a sum may be held in a narrow format
    shader: bool = False  # a kernel may round every FP16 step of a sum or a polynomial, and approximate FP32 angles
    may_be_shader: bool = False  # the side's origin is unknown, so the run itself has to show that
    same_model: bool = False  # the side ran the very model that is replayed, so no other tool has converted it
    resolution: float = 0.0  # relative error of the values as they were written down
    is_evaluator: bool = False  # the side has the kernels of the judge's own runtime, whose consent is worth nothing
    scales: Mapping[str, float] = field(default_factory=dict)  # of a calibrated INT8 engine's tensors
    # The 16-bit formats that a graph's own types give to these nodes, and to no others.
    typed: Callable[[Stretch], frozenset[Precision]] = field(default=lambda _: frozenset(), compare=False)
    # Whether a provider left these nodes to the judge's own runtime on the CPU, and the formats that hold there too.
    on_cpu: Callable[[Stretch], bool] = field(default=lambda _: False, compare=False)
    cpu_formats: frozenset[Precision] = frozenset()

    def at(self, stretch: Stretch) -> "Assumptions":
        """By where it ran. A GPU's formats and algorithms excuse no node that the CPU computed."""
        if not self.on_cpu(stretch):
            return self
        on_cpu = replace(self, gpu=False, shader=False, may_be_shader=False, is_evaluator=True)
        return replace(on_cpu, formats=self.cpu_formats, presumed=())

    def formats_of(self, stretch: Stretch) -> frozenset[Precision]:
        return self.formats | self.typed(stretch)


@dataclass
class Judgement:
    """One tensor's own error, and what explains it. Only the judge writes to it; `sample` is the gravest one."""

    status: Status = Status.SOUND
    reason: Reason | None = None
    sample: int = 0
    arithmetic: Precision | None = None
    detail: str | None = None  # the algorithm or the rounding mode, as the report's `arithmetic_detail` names it
    coarse: bool = False  # the own error is above FP32 rounding
    proven: bool = False  # these numbers alone show the arithmetic
    presumed: bool = False  # only the error's size suggests it
    stored: tuple[Precision, ...] = ()  # the 16-bit formats that hold all of its values
    event: Event | None = None
    lost: Array | None = None  # the elements of that event
    excess: float = 0.0  # a fault's size, in limits of the most lenient arithmetic
    scale: float = 0.0  # how far its error follows the result, in the same limits
    breach: int | None = None  # the flat index of the element that is furthest past that arithmetic's allowance
    attempts: tuple[Attempt, ...] = ()  # the hypotheses that were tried; none if the result is plainly exact
    truncated: tuple[int, ...] = ()  # the positions of the factors that TF32 truncated
    unverified: tuple[str, ...] = ()  # the nodes of its stretch that only the side's own runtime could evaluate
    steps: float | None = None
    error_squares: float = 0.0
    value_squares: float = 0.0

    @property
    def own_error(self) -> float | None:
        if self.status == Status.UNJUDGED and not self.presumed:
            return None
        return ratio(self.error_squares, self.value_squares) if math.isfinite(self.error_squares) else math.inf

    @property
    def breaks_values(self) -> bool:
        """Whether its event leaves values grossly wrong. An underflow only takes digits from tiny ones."""
        return self.event in (Event.OVERFLOW, Event.WHOLE_NUMBERS)

    @property
    def settled(self) -> bool:
        """Whether knowing more about the rest of the run could not change it."""
        return self.status == Status.SOUND and (self.proven or not self.coarse)

    def merge(self, other: "Judgement") -> "Judgement":
        """Over two samples: the graver of the two, with the errors of both."""

        def gravity(each: Judgement) -> tuple[int, float, bool, bool, int]:
            return (
                each.status.value,
                each.excess,
                each.breaks_values,
                bool(each.event),
                COARSENESS.get(each.arithmetic or "", -1),
            )

        kept = max(self, other, key=gravity)
        totals = self.error_squares + other.error_squares, self.value_squares + other.value_squares
        kept.error_squares, kept.value_squares = totals
        kept.coarse = self.coarse or other.coarse
        kept.unverified = tuple(dict.fromkeys((*self.unverified, *other.unverified)))
        if self.steps is not None and other.steps is not None:
            kept.steps = max(self.steps, other.steps)
        return kept
