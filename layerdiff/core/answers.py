"""The reports of the commands other than `run` and `bisect`."""

from dataclasses import dataclass, field

from layerdiff.core.report import Answer, Element, Layer, Metric, Side, Worst
from layerdiff.core.vocabulary import LayerRole, Precision, Role, VariationKind


@dataclass
class Component:
    """One thing that `doctor` looked at, with the command that fixes it if there is one."""

    name: str
    state: str
    ok: bool
    fix: str | None = None


@dataclass
class Trial:
    """One model of `doctor --selftest`. `holds` is None if the runtime did not run it, and `answer` then says why."""

    model: str
    precision: Precision
    holds: bool | None = None
    answer: str = ""


@dataclass(kw_only=True)
class DoctorReport(Answer):
    """The answer of `doctor`."""

    components: list[Component] = field(default_factory=list)
    fast_precisions: list[str] | None = None
    selftest: list[Trial] = field(default_factory=list)
    recording: str | None = None  # of the trials that did not hold


@dataclass
class Kept:
    """A node that `fix` left in FP32, or a quantizer that it took out."""

    node: str
    op: str
    reason: str
    ran_in: Precision | None = None


@dataclass
class KeptPattern:
    """Kept nodes that share a reason and a place. `module` has a `*` for the numbers of its `repeats`."""

    nodes: list[str]
    ops: list[str]
    module: str | None
    repeats: int
    reason: str


@dataclass
class Variation:
    """Inputs that were made from a sample, and the fixed model's error on them under emulated rounding."""

    kind: VariationKind
    error: float


@dataclass(kw_only=True)
class FixReport(Answer):
    """The answer of `fix`. `output` is set only if that file was verified and written."""

    precision: Precision
    candidate: Side
    setup: list[str] = field(default_factory=list)
    output: str | None = None
    samples: int = 0
    steps: int | None = None
    held_back: int = 0
    kept: list[Kept] = field(default_factory=list)
    patterns: list[KeptPattern] = field(default_factory=list)
    unconverted: list[str] = field(default_factory=list)
    error_floor: float | None = None
    error_before: float | None = None
    error_after: float | None = None
    error_held_back: float | None = None
    variations: list[Variation] = field(default_factory=list)
    worst: Worst | None = None
    metrics: list[Metric] = field(default_factory=list)
    tf32_switch: str | None = None
    low_precision_share: float | None = None
    latency_ms: dict[str, float] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    build: dict[str, str] = field(default_factory=dict)  # by tool, where the output is a cure only with pinned layers
    builds: int = 0


@dataclass
class InspectedLayer:
    """A layer of an engine. `precision` is the type of its operands, or `unknown`."""

    name: str
    nodes: list[str]
    precision: str
    tf32_possible: bool
    kind: str
    role: LayerRole
    multiply_accumulates: int | None = None
    time_ms: float | None = None
    tf32: bool = False  # the name of its kernel says so


@dataclass(kw_only=True)
class EngineSummary:
    """One engine. The shares are of its compute layers, opaque ones included."""

    engine: str = ""
    runtime: str | None = None  # the TensorRT and the GPU that loaded it
    precision: Precision | None = None
    layer_shares: dict[str, float] = field(default_factory=dict)
    work_shares: dict[str, float] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    reformats: int = 0
    casts: int = 0
    latency_ms: float | None = None
    layers: list[InspectedLayer] = field(default_factory=list)


@dataclass(kw_only=True)
class InspectReport(EngineSummary, Answer):
    """The answer of `inspect`: the first engine's summary, and under `other` the second's."""

    other: EngineSummary | None = None
    fast_precisions: list[str] | None = None


@dataclass(kw_only=True)
class MarkReport(Answer):
    """The answer of `mark`. `commands` holds shell lines under their headings."""

    output: str
    inputs: str
    tensors: list[str]
    commands: dict[str, list[str]]


@dataclass
class Operand:
    """A tensor that the shown node reads or writes."""

    name: str
    producer: str | None
    consumers: list[str]
    dtype: str | None = None
    shape: list[int] | None = None
    range: list[float] | None = None
    rel_l2: float | None = None


@dataclass(kw_only=True)
class Detail(Answer):
    """One node on one sample. The verdict is its run's; the findings are those that name it."""

    node: str
    op: str
    tensor: str
    sample: int
    layer: Layer | None = None
    module: str | None = None
    source: str | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    inputs: list[Operand] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    stretch: list[str] = field(default_factory=list)
    fits: dict[str, float] = field(default_factory=dict)
    side: Role = Role.CANDIDATE
    against: str = "replay"
    worst: list[Element] = field(default_factory=list)
    histogram: dict[str, int] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)
    heatmap: list[list[float]] = field(default_factory=list)


@dataclass(kw_only=True)
class CheckReport(Answer):
    """The answer of `check`."""

    opset: int
    nodes: int
    runtimes: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    output: str | None = None
