"""Where an engine's time goes, and what explains the gap between two."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from layerdiff.core.answers import EngineSummary
from layerdiff.core.vocabulary import LayerRole
from layerdiff.diagnosis.engines.summary import BITS, computing
from layerdiff.diagnosis.facts import Fact

_LAUNCH_MS = 0.015  # a kernel this short mostly waits for its own launch
_SAME = 1.1  # two timings of one engine can differ by a tenth
_WORTH_NAMING = 0.1  # of the whole time
_DISAPPOINTING = 1.5  # halving the bits should about double the speed


class Part(Enum):
    """What an engine's time is spent on."""

    COMPUTE = auto()
    FALLBACKS = auto()
    OPAQUE = auto()
    OTHER = auto()
    CONVERSIONS = auto()  # reformats and casts


_PARTS = {
    LayerRole.COMPUTE: Part.COMPUTE,
    LayerRole.OPAQUE: Part.OPAQUE,
    LayerRole.OTHER: Part.OTHER,
    LayerRole.REFORMAT: Part.CONVERSIONS,
    LayerRole.CAST: Part.CONVERSIONS,
}


@dataclass(frozen=True, kw_only=True)
class Gap(Fact):
    """The narrower engine, which is expected to win, against the wider. A reason is set only if it is worth naming."""

    narrow: EngineSummary
    wide: EngineSummary
    speedup: float | None  # None if they are about as fast
    more_conversion_ms: float | None = None
    fallback_share: float | None = None
    launch_bound_ms: float | None = None  # the mean time of the wider one's compute layers
    compute_ms: tuple[float, float] | None = None  # the narrower's and the wider's, for want of another reason


def time_by_part(summary: EngineSummary) -> dict[Part, float]:
    parts: dict[Part, float] = defaultdict(float)
    fallbacks = set(summary.fallbacks)
    for layer in summary.layers:
        if layer.time_ms is not None:
            parts[Part.FALLBACKS if layer.name in fallbacks else _PARTS[layer.role]] += layer.time_ms
    return dict(parts)


def gap_between(one: EngineSummary, other: EngineSummary) -> Gap | None:
    """None unless both were timed."""
    wide, narrow = sorted((one, other), key=_mean_bits, reverse=True)
    if not wide.latency_ms or not narrow.latency_ms:
        return None
    speedup = wide.latency_ms / narrow.latency_ms
    notable = None if 1 / _SAME <= speedup <= _SAME else speedup
    before, after = time_by_part(wide), time_by_part(narrow)
    total = sum(after.values())
    if not before or not total:
        return Gap(narrow=narrow, wide=wide, speedup=notable)
    extra = after.get(Part.CONVERSIONS, 0) - before.get(Part.CONVERSIONS, 0)
    fallen = after.get(Part.FALLBACKS, 0)
    conversions = extra if extra > _WORTH_NAMING * total else None
    fallbacks = fallen / total if fallen > _WORTH_NAMING * total else None
    launches = _launch_bound(wide) if speedup < _DISAPPOINTING else None
    return Gap(
        narrow=narrow,
        wide=wide,
        speedup=notable,
        more_conversion_ms=conversions,
        fallback_share=fallbacks,
        launch_bound_ms=launches,
        compute_ms=None if conversions or fallbacks or launches else (_compute_ms(after), _compute_ms(before)),
    )


def _mean_bits(summary: EngineSummary) -> float:
    shares = summary.work_shares or summary.layer_shares
    return sum(BITS.get(name, 32) * share for name, share in shares.items()) or 32


def _launch_bound(summary: EngineSummary) -> float | None:
    """The mean time of the compute layers, if most of their time goes to ones that short."""
    times = [layer.time_ms for layer in computing(summary) if layer.time_ms is not None]
    short = sum(time for time in times if time < _LAUNCH_MS)
    return sum(times) / len(times) if short > sum(times) / 2 else None


def _compute_ms(parts: dict[Part, float]) -> float:
    return sum(parts.get(part, 0) for part in (Part.COMPUTE, Part.FALLBACKS, Part.OPAQUE))
