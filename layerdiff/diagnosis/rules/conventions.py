"""Nodes that the two sides read in different ways, neither of which is wrong."""

from dataclasses import dataclass, fields

from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.judge.as_if.changes import OtherConvention, UndefinedCast
from layerdiff.judge.as_if.search import AsIf


@dataclass(frozen=True, kw_only=True)
class TwoReadings(FindingFact):
    """This side follows `reading`, and the other does not or, if `shared`, other runtimes do not."""

    reading: OtherConvention | UndefinedCast
    shared: bool


@dataclass(frozen=True)
class HarmlessReading(Fact):
    """The sides read this node in different ways, and none of that reaches an output."""

    finding: TwoReadings


def as_reading(fault: FindingFact, *, shared: bool) -> Conclusions | None:
    """What becomes of a suspect that only follows another reading of its operator. None if that is not why."""
    reading = fault.as_if.change if isinstance(fault.as_if, AsIf) else None
    if not isinstance(reading, OtherConvention | UndefinedCast):
        return None
    # Two sides that share a convention are both right. A result that ONNX leaves undefined is right nowhere.
    if shared and isinstance(reading, OtherConvention):
        return Conclusions()
    common = {each.name: getattr(fault, each.name) for each in fields(FindingFact)}
    common["cause"] = Cause.OVERFLOW if isinstance(reading, UndefinedCast) else Cause.CONVENTION
    common["nodes"] = fault.nodes if fault.inner else [reading.node.name]
    finding = TwoReadings(**common, reading=reading, shared=shared)
    if fault.impact and not fault.impact.size:
        return Conclusions(notes=[HarmlessReading(finding)])
    return Conclusions(findings=[finding])
