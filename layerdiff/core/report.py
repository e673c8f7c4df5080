"""What the commands answer. Field names are public, as attributes and as the JSON's keys: see docs/report.md."""

import json
from dataclasses import dataclass, field
from typing import Any

from layerdiff.core.serial import encode
from layerdiff.core.vocabulary import Cause, Check, Harmless, Precision, QuantizerKind, Role, Verdict, Witness

SCHEMA = 1
_NO_ROUNDING = 0.1  # own error; BF16 stays below a tenth of this
_EXIT_CODES = {
    Verdict.MATCH: 0,
    Verdict.ROUNDING: 0,
    Verdict.OK: 0,
    Verdict.FIXED: 0,
    Verdict.REPAIRED: 0,
    Verdict.DIVERGED: 1,
    Verdict.FAILED: 1,
    Verdict.UNUSABLE: 3,
    Verdict.INCONCLUSIVE: 4,
}


@dataclass
class Interpreter:
    """The Python that a side ran in, where that was not layerdiff's own. Its command is kept nowhere."""

    python: str
    host: str
    platform: str


@dataclass
class Side:
    """What ran on one side. `backend` is the name that selects it; `title` is for people only."""

    backend: str
    title: str = ""
    version: str | None = None
    device: str | None = None
    precision: Precision | None = None
    interpreter: Interpreter | None = None
    options: dict[str, str] = field(default_factory=dict)  # of its provider, as they were passed on


@dataclass
class Tolerance:
    """Polygraphy's rule: an element passes within max(atol, rtol * |reference|)."""

    atol: float
    rtol: float


@dataclass
class Element:
    """One position in a tensor, with both sides' values there."""

    sample: int
    index: list[int]
    candidate: float
    reference: float


@dataclass
class Attempt:
    """One hypothesis, tested on one tensor. It holds if `excess` is at most 1; `check` is the one that came nearest."""

    hypothesis: str
    excess: float
    check: Check


@dataclass(kw_only=True)
class Difference:
    """One tensor against the reference's, over all samples. The figures are None where it has none."""

    max_abs: float | None = None
    mean_abs: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    outside: float | None = None
    worst: Element | None = None
    range: list[float] | None = None
    new_nan: int = 0
    new_inf: int = 0
    shape: list[int] | None = None
    reference_shape: list[int] | None = None  # set only where the shapes differ
    suggested: Tolerance | None = None


@dataclass
class Layer(Difference):
    """An observed tensor of the marked run. Its own error is its node's; the rest came in with the operands.

    `cost` is how far its node moves the outputs. It is `cost_estimated` if the node was weighed with its neighbours.
    """

    node: str
    op: str
    tensor: str
    own_error: float | None = None
    inherited_error: float | None = None
    arithmetic: Precision | None = None
    arithmetic_detail: str | None = None
    steps: float | None = None
    module: str | None = None
    source: str | None = None
    tried: list[Attempt] = field(default_factory=list)
    handed_to: str | None = None  # the provider that ran it, if not the one that was named
    cost: float | None = None
    cost_estimated: bool = False
    harmless: Harmless | None = None
    peak: float | None = None  # the size of its largest value; if it overflowed, that of the right one
    format_limit: float | None = None  # the largest value that its format holds

    @property
    def errs_grossly(self) -> bool:
        """Whether its own error is far more than any rounding, as an overflow's is."""
        return not (self.own_error or 0) <= _NO_ROUNDING


@dataclass
class OutputPart(Difference):
    """The piece of an output that the tensor `name` became. `index` selects it in NumPy, where slices can."""

    name: str
    index: str | None = None


@dataclass
class Output(Difference):
    """An output of the model as it ships: from the unmarked run, where there is one."""

    name: str
    marked_rel_l2: float | None = None
    top1_agreement: float | None = None
    lowest_cosine: float | None = None
    parts: list[OutputPart] = field(default_factory=list)
    state: bool = False  # it is a cache, or is fed back


@dataclass
class Worst:
    """The output, sample and part that is furthest off, by the error that the limit is held against."""

    output: str
    sample: int
    part: str | None
    error: float


@dataclass
class Metric:
    """A metric of an output, over `count` of its `unit` in `samples` samples. It does worst in `sample`.

    Without anything to measure, `value` and `holds` are None. Without a requirement, so is the limit.
    """

    name: str
    output: str
    value: float | None
    limit: float | None = None
    holds: bool | None = None
    comparison: str | None = None
    count: int = 0
    unit: str = "sample"
    samples: int = 0
    sample: int = 0


@dataclass
class Padding:
    """An input that was seen to mark padding: by `value`, or as lengths. `axes` says where that lies in the outputs."""

    input: str
    value: float | None
    axes: dict[str, int]


@dataclass
class TokenChange:
    """Where greedy decoding first parts. Each `margin` is how far that side's token leads the other's, in logits."""

    sequence: int
    step: int
    reference_token: int
    candidate_token: int
    reference_margin: float
    candidate_margin: float
    reference_text: str | None = None
    candidate_text: str | None = None


@dataclass
class Generation:
    """A run of several steps. `errors` holds the outputs' at each. The fields below it are a decoder's only."""

    steps: int
    sequences: int
    errors: list[float]
    first_different_step: int | None = None
    first_difference: TokenChange | None = None
    top1_agreement: float | None = None
    different_tokens: int | None = None
    mean_kl: float | None = None
    mean_kl_uncertainty: float | None = None
    median_kl: float | None = None
    p99_kl: float | None = None
    max_kl: float | None = None
    mean_delta_p: float | None = None
    rms_delta_p: float | None = None
    perplexity_ratio: float | None = None
    tokens: list[list[int]] = field(default_factory=list)
    text: list[str] = field(default_factory=list)


@dataclass
class Place:
    """A node, and one tensor that it writes."""

    node: str
    op: str
    tensor: str


@dataclass
class Inner:
    """A node inside an If, a Loop, a Scan or a function. `iteration` counts from 0, and is None outside a loop."""

    node: str
    iteration: int | None = None


@dataclass
class Finding:
    """One root cause in words. `nodes` is empty where none can be named."""

    cause: Cause
    nodes: list[str]
    message: str
    advice: str = ""
    passes: list[str] = field(default_factory=list)
    side: Role = Role.CANDIDATE
    share: float | None = None
    tensor: str | None = None
    sample: int = 0
    level: str | None = None
    cured_by_marking: list[str] = field(default_factory=list)
    intermittent: bool = False
    module: str | None = None
    source: str | None = None
    evidence: list[Witness] = field(default_factory=list)
    as_if: str | None = None
    inner: Inner | None = None
    cost: float | None = None  # what it does to the outputs by itself
    commands: list[str] = field(default_factory=list)  # the parts of `advice` that can be pasted


@dataclass
class Quantizer:
    """What one quantizer does to its tensor, and in `cost` what it alone does to the outputs.

    `cost` is the root mean square over the samples, and `worst_cost` the largest. Both are `estimated` for one far
    from the top, which was weighed with a few others or on one sample.
    """

    node: str
    tensor: str
    kind: QuantizerKind
    format: str
    snr_db: float
    clipped: float
    range_used: float
    cost: float | None = None
    worst_cost: float | None = None
    estimated: bool = False
    module: str | None = None


@dataclass
class Pairing:
    """A PyTorch reference's leaf modules: those with ONNX tensors, those folded into a batch norm, the rest."""

    modules: dict[str, list[str]] = field(default_factory=dict)
    folded: dict[str, str] = field(default_factory=dict)
    unpaired: list[str] = field(default_factory=list)


@dataclass
class Reproducer:
    """A folder with a small model that shows a finding. `verified` holds only if `command` was seen to fail."""

    path: str
    nodes: list[str]
    command: str
    verified: bool
    interpreter: Interpreter | None = None  # the far one that the command is for


@dataclass(kw_only=True)
class Answer:
    """What every command's report holds."""

    schema: int = SCHEMA
    command: str
    model: str = ""
    verdict: Verdict = Verdict.INCONCLUSIVE
    summary: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """A verdict that this version does not know is no pass."""
        return _EXIT_CODES.get(self.verdict, _EXIT_CODES[Verdict.INCONCLUSIVE])

    def to_dict(self) -> dict[str, Any]:
        return encode(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def __str__(self) -> str:
        lines = [f"{self.verdict.upper()}  {self.summary}"]
        lines += [f"{finding.cause}: {finding.message} {finding.advice}".rstrip() for finding in self.findings]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])


@dataclass(kw_only=True)
class Report(Answer):
    """The answer of `run` and `bisect`."""

    candidate: Side
    reference: Side
    samples: int = 0
    tolerance: Tolerance
    max_error: float | None = None
    setup: list[str] = field(default_factory=list)
    first_divergence: Place | None = None
    outputs: list[Output] = field(default_factory=list)
    worst: Worst | None = None
    past_limit: list[int] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    other_metrics: list[Metric] = field(default_factory=list)
    generation: Generation | None = None
    padding: list[Padding] = field(default_factory=list)
    layer_samples: list[int] | None = None
    allowed: list[Finding] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    unobserved: list[str] = field(default_factory=list)
    handed_over: dict[str, list[str]] = field(default_factory=dict)
    emulated: dict[str, float] = field(default_factory=dict)
    stages: dict[str, float] = field(default_factory=dict)
    pairing: Pairing | None = None
    quantizers: list[Quantizer] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    builds: int = 0
    inside: list[Layer] = field(default_factory=list)
    reproducer: Reproducer | None = None
    layers: list[Layer] = field(default_factory=list)
    candidate_model: str | None = None
    unobserved_activations: list[str] | None = None  # without constants and shapes; None in runs of release 0.1
