"""The reports of the commands that compare nothing."""

from dataclasses import dataclass, field

from layerdiff.core.report import Answer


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
