"""The forms in which the diagnosis answers. Each kind of fact is defined beside the rule that finds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from layerdiff.core.options import Options
from layerdiff.core.report import Generation, Inner, Layer, Metric, Output, Pairing, Place, Quantizer, Worst
from layerdiff.core.vocabulary import Cause, Role, Verdict, Witness


class Fact:
    """Something that the reader is told: a note, a doubt, a step, a summary. `wording` has a sentence for each."""


@dataclass(frozen=True)
class Limit:
    """What the outputs must meet: the given (atol, rtol), or without one `max_error`."""

    max_error: float
    tolerance: tuple[float, float] | None

    @classmethod
    def of(cls, options: Options) -> "Limit":
        return cls(options.max_error, options.tolerance if options.tolerance_given else None)


@dataclass(frozen=True)
class Excess:
    """Where an output is furthest past its limit, and its error there; or the requirement that it fails.

    `number` is the user's for that sample. `sample` is the session's, or the nearest that the session holds.
    """

    sample: int
    number: int
    error: float
    part: str | None = None
    unmet: Metric | None = None


@dataclass(frozen=True)
class Impact:
    """An error put into the reference run by itself: what it costs the outputs, and its share of their real error.

    `size` is never more than the error that was seen. Where both sides share the error, it is from the right value.
    """

    size: float
    share: float | None
    undone: bool = False  # alone it would cost far more than was seen, so something else makes up for it


@dataclass(frozen=True)
class PassCure:
    """Optimizer settings that were seen to cure a finding, each with the line of code that makes it."""

    failing_level: str
    lower_level_code: str
    passes: Sequence[str] = ()  # empty if only the lower level is known to help
    passes_code: str = ""


@dataclass(frozen=True, kw_only=True)
class FindingFact:
    """One root cause. A subclass adds what its kind of finding knows; these fields reach the report as they are."""

    cause: Cause
    nodes: Sequence[str] = ()
    side: Role = Role.CANDIDATE
    tensor: str | None = None
    sample: int = 0
    share: float | None = None  # of the outputs' error, where it can be claimed
    impact: Impact | None = None
    own_tensors: Sequence[str] = ()  # whose own errors it consists of, which is what --allow strikes out
    evidence: Sequence[Witness] = ()
    as_if: object = None  # the change that was seen to reproduce the wrong result; `say` has words for it
    inner: Inner | None = None
    intermittent: bool = False
    pass_cure: PassCure | None = None
    cured_by_marking: Sequence[str] = ()
    module: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class Stages:
    """With a module as the reference: the outputs' error from the export, and from the candidate after it."""

    export: float
    runtime: float


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """All that a comparison found. `wording.report` turns it into a `Report`, field by field."""

    verdict: Verdict
    summary: Fact
    versions: Fact | None = None  # which is right, between two of one runtime; it follows the summary
    findings: Sequence[FindingFact] = ()
    allowed: Sequence[FindingFact] = ()
    notes: Sequence[Fact] = ()
    steps: Sequence[Fact] = ()
    layers: Sequence[Layer] = ()
    outputs: Sequence[Output] = ()
    worst: Worst | None = None
    past_limit: Sequence[int] = ()
    metrics: Sequence[Metric] = ()
    other_metrics: Sequence[Metric] = ()
    generation: Generation | None = None
    inside: Sequence[Layer] = ()
    first_divergence: Place | None = None
    unjudged: Sequence[str] = ()
    unverified: Sequence[str] = ()
    unobserved: Sequence[str] = ()
    handed_over: Mapping[str, Sequence[str]] = field(default_factory=dict)
    emulated: Mapping[str, float] = field(default_factory=dict)
    stages: Stages | None = None
    pairing: Pairing | None = None
    quantizers: Sequence[Quantizer] = ()
