"""Where an engine's time goes, and what explains the gap between two."""

from collections import defaultdict

from layerdiff.analysis.inspect.makeup import BITS, computing
from layerdiff.core.answers import EngineSummary
from layerdiff.core.text import listing, percent

_LAUNCH_MS = 0.015  # a kernel this short mostly waits for its own launch
_SAME = 1.1
_WORTH_NAMING = 0.1


def time_by_part(makeup: EngineSummary) -> dict[str, float]:
    parts: dict[str, float] = defaultdict(float)
    fallbacks = set(makeup.fallbacks)
    names = {"compute": "compute", "opaque": "opaque regions", "other": "other layers"}
    for layer in makeup.layers:
        if layer.time_ms is not None:
            parts["fallbacks" if layer.name in fallbacks else names.get(layer.role, "reformats and casts")] += (
                layer.time_ms
            )
    return dict(parts)


def breakdown(makeup: EngineSummary) -> str:
    parts = time_by_part(makeup)
    total = sum(parts.values()) or 1.0
    shares = listing(
        (f"{percent(parts[name] / total)} in {name}" for name in sorted(parts, key=lambda name: -parts[name])), 5
    )
    return f"It takes {makeup.latency_ms:.3g} ms" + (f": {shares}." if parts else ".")


def _mean_bits(makeup: EngineSummary) -> float:
    shares = makeup.work_shares or makeup.layer_shares
    return sum(BITS.get(name, 32) * share for name, share in shares.items()) or 32


def gap(one: EngineSummary, other: EngineSummary) -> str:
    """The narrower engine is the one that is expected to win."""
    wide, narrow = sorted((one, other), key=_mean_bits, reverse=True)
    if not wide.latency_ms or not narrow.latency_ms:
        return ""
    speedup = wide.latency_ms / narrow.latency_ms
    how = (
        f"{speedup:.2f} times as fast as"
        if speedup > _SAME
        else f"{1 / speedup:.2f} times slower than"
        if speedup < 1 / _SAME
        else "about as fast as"
    )
    opening = f"{narrow.engine} is {how} {wide.engine}: {narrow.latency_ms:.3g} ms against {wide.latency_ms:.3g}."
    before, after = time_by_part(wide), time_by_part(narrow)
    total, reasons = sum(after.values()), []
    if not before or not total:
        return opening
    extra = after.get("reformats and casts", 0) - before.get("reformats and casts", 0)
    if extra > _WORTH_NAMING * total:
        reasons.append(f"It spends {extra:.3g} ms more on reformats and casts.")
    if after.get("fallbacks", 0) > _WORTH_NAMING * total:
        reasons.append(f"The layers that fell back take {percent(after['fallbacks'] / total)} of its time.")
    timed = [layer.time_ms for layer in computing(wide) if layer.time_ms is not None]
    if speedup < 1.5 and timed and sum(time for time in timed if time < _LAUNCH_MS) > sum(timed) / 2:
        reasons.append(
            f"The model is too small to gain: its compute layers take {1000 * sum(timed) / len(timed):.0f} "
            "microseconds each, mostly to launch. Try a larger batch."
        )
    if not reasons:
        work = [
            parts.get("compute", 0) + parts.get("fallbacks", 0) + parts.get("opaque regions", 0)
            for parts in (before, after)
        ]
        reasons.append(f"Their compute layers take {work[1]:.3g} ms against {work[0]:.3g}.")
    return " ".join([opening, *reasons])
