"""The reports of the commands other than `run` and `bisect`."""

from dataclasses import dataclass, field

from layerdiff.core.report import Answer, Side


@dataclass
class Component:
    name: str
    state: str
    ok: bool
    fix: str | None = None


@dataclass(kw_only=True)
class Checkup(Answer):
    components: list[Component] = field(default_factory=list)
    fast_precisions: list[str] | None = None


@dataclass
class Kept:
    node: str
    op: str
    reason: str
    ran_in: str | None = None


@dataclass(kw_only=True)
class Cure(Answer):
    precision: str
    candidate: Side
    setup: list[str] = field(default_factory=list)
    output: str | None = None
    samples: int = 0
    held_back: int = 0
    kept: list[Kept] = field(default_factory=list)
    error_before: float | None = None
    error_after: float | None = None
    error_held_back: float | None = None
    low_precision_share: float | None = None
    latency_ms: dict[str, float] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    builds: int = 0


@dataclass(kw_only=True)
class Review(Answer):
    opset: int
    nodes: int
    runtimes: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    output: str | None = None
