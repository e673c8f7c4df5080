"""Why a node stays in FP32, and the patterns that many such nodes form."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import VariationKind
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.fix.trials import KeptPart
from layerdiff.graph.operators import Trait, traits_of
from layerdiff.graph.origin import pattern_of
from layerdiff.judge.judgement import Event
from layerdiff.numerics.formats import Format


@dataclass(frozen=True)
class NearLimit(Fact):
    """A tensor's values reach this, past or near the format's largest: in a sample, or in this variation of one."""

    peak: float
    format: Format
    variation: VariationKind | None = None


@dataclass(frozen=True)
class LikeAnother(Fact):
    """A tensor has the place that `tensor` has in another repeat of its block."""

    tensor: str
    trouble: NearLimit


@dataclass(frozen=True)
class Lossy(Fact):
    """In the narrow format a tensor suffers this event, or else its rounding costs the outputs this much."""

    event: Event | None
    cost: float


Trouble = NearLimit | LikeAnother | Lossy


@dataclass(frozen=True)
class Touches(Fact):
    """A node writes or reads a tensor that must stay in FP32."""

    tensor: str
    writes: bool
    trouble: Trouble


@dataclass(frozen=True)
class Guards(Fact):
    """A node is part of what the constant `value` at `node` protects, which it would not do in the format."""

    node: str
    value: float
    format: Format


@dataclass(frozen=True)
class DecidesLength(Fact):
    """A node helps to compute what `node` rounds to a length."""

    node: str


@dataclass(frozen=True)
class ComputesConstant(Fact):
    """A node of a converted file works on constants and shapes alone, such as a table of positions."""


@dataclass(frozen=True)
class NeededByTrial(Fact):
    """No single tensor explains it, but the target was missed, or only just met, without this node."""


@dataclass(frozen=True)
class Pattern:
    """Parts with one kind of reason, in so many repeats of a module if that is named. `gravest` speaks for all."""

    parts: Sequence[KeptPart]
    module: str | None
    repeats: int
    gravest: KeptPart


def patterns_among(parts: Sequence[KeptPart]) -> list[Pattern]:
    """The largest first."""
    groups: dict[tuple[object, str | None], list[KeptPart]] = {}
    for part in parts:
        spans_modules = isinstance(part.reason, DecidesLength | ComputesConstant)
        module = None if spans_modules or not part.module else pattern_of(part.module)
        is_product = not spans_modules and Trait.PRODUCT in traits_of(part.op)  # fewer of those may be kept
        groups.setdefault(((_kind(part.reason), is_product), module), []).append(part)
    found = []
    for (_, module), members in groups.items():
        modules = {each.module for each in members} if module else {None}
        name = module if len(modules) > 1 else modules.pop()
        found.append(Pattern(members, name, max(len(modules), 1), max(members, key=_gravity)))
    return sorted(found, key=lambda each: -len(each.parts))


def _kind(reason: Fact) -> object:
    if isinstance(reason, Touches):
        return Lossy if isinstance(reason.trouble, Lossy) else NearLimit
    return reason if isinstance(reason, DecidesLength) else type(reason)


def _gravity(part: KeptPart) -> tuple[float, bool]:
    reason = part.reason
    if not isinstance(reason, Touches) or isinstance(reason.trouble, LikeAnother):
        return 0.0, False
    return reason.trouble.peak if isinstance(reason.trouble, NearLimit) else reason.trouble.cost, reason.writes
