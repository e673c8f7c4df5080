"""What `inspect` says of an engine."""

from collections.abc import Iterable, Sequence

from layerdiff.core.answers import EngineSummary, InspectedLayer
from layerdiff.core.text import count, listing, percent, quoted
from layerdiff.core.vocabulary import Cause, Precision
from layerdiff.data.layers import UNKNOWN
from layerdiff.diagnosis.engines.summary import BITS, OtherPrecision, computing, has_details
from layerdiff.diagnosis.engines.timing import Gap, Part, time_by_part
from layerdiff.wording.phrases import joined
from layerdiff.wording.precision import REMEDIES
from layerdiff.wording.say import Words, explain, say

BINDINGS = "An engine's bindings do not show its precision: an INT8 engine takes and gives float32 too."
PARTS = {
    Part.COMPUTE: "compute",
    Part.FALLBACKS: "fallbacks",
    Part.OPAQUE: "opaque regions",
    Part.OTHER: "other layers",
    Part.CONVERSIONS: "reformats and casts",
}


def _label(precision: str) -> str:
    return "an unknown precision" if precision == UNKNOWN else precision.upper()


def _precisions(layers: Iterable[InspectedLayer]) -> str:
    return listing(dict.fromkeys("TF32" if layer.tf32 else _label(layer.precision) for layer in layers))


def _names(layers: Iterable[InspectedLayer]) -> str:
    return quoted(layer.nodes[0] if layer.nodes else layer.name for layer in layers)


@explain.register
def _other_precision(finding: OtherPrecision) -> Words:
    asked, kinds = finding.asked, _precisions(finding.layers)
    message = (
        f"{finding.engine} should compute in {asked.upper()}, but {len(finding.layers)} of its "
        f"{count(finding.judged, 'layer')} that compute use {kinds}: {_names(finding.layers)}."
    )
    if finding.cause is Cause.LOWER_PRECISION and all(layer.tf32 for layer in finding.layers):
        return Words(message, REMEDIES[Precision.TF32])
    if finding.cause is Cause.LOWER_PRECISION:
        return Words(message, f"Look for a flag or a conversion to {kinds} in the build script.")
    if finding.gpu_lacks_it:
        return Words(
            message, f"This GPU has no fast {asked.upper()}, so TensorRT chose another precision. Use one that it has."
        )
    if asked is Precision.INT8:
        advice = "Put Q/DQ nodes before those layers, or calibrate them."
    else:
        advice = f"Convert the model with `fix --precision {asked}`."
    return Words(message, f"{advice} With flags alone, TensorRT picks what is fastest.")


def summary_of(engines: Sequence[EngineSummary], gap: Gap | None) -> str:
    if len(engines) > 1:
        return joined(*(f"{each.engine}: {_shares(each)}" for each in engines), say(gap) if gap else None)
    [engine] = engines
    return joined(_shares(engine), _breakdown(engine) if engine.latency_ms else None)


def _shares(engine: EngineSummary) -> str:
    compute = computing(engine)
    if not has_details(engine):
        return f"The precision of all {count(len(compute), 'layer')} is unknown."
    extras = f"It has {count(engine.reformats, 'reformat')} and {count(engine.casts, 'cast')}."
    if not compute:
        types = _precisions(layer for layer in engine.layers if layer.precision in BITS)
        return f"It has no convolution or matrix product. Its layers read {types or 'no floats'}. {extras}"
    parts = []
    for name in {**engine.layer_shares, **engine.work_shares}:
        work = (
            f" ({percent(engine.work_shares[name])} of the multiply-accumulates)" if name in engine.work_shares else ""
        )
        parts.append(f"{percent(engine.layer_shares.get(name, 0.0))} in {_label(name)}{work}")
    fell = [layer for layer in compute if layer.name in engine.fallbacks]
    tf32 = sum(layer.tf32 for layer in compute)
    return joined(
        f"Of {count(len(compute), 'compute layer')}, {listing(parts, 6)}.",
        f"Of those in FP32, {tf32:,} {'uses' if tf32 == 1 else 'use'} TF32." if tf32 else None,
        f"{len(fell)} fell back to {_precisions(fell)}: {_names(fell)}." if fell else None,
        extras,
    )


def _breakdown(engine: EngineSummary) -> str:
    times = time_by_part(engine)
    total, longest_first = sum(times.values()) or 1.0, sorted(times, key=lambda part: -times[part])
    shares = listing((f"{percent(times[part] / total)} in {PARTS[part]}" for part in longest_first), len(Part))
    return f"It takes {engine.latency_ms:.3g} ms" + (f": {shares}." if times else ".")


@say.register
def _gap(gap: Gap) -> str:
    if gap.speedup is None:
        how = "about as fast as"
    else:
        how = f"{gap.speedup:.2f} times as fast as" if gap.speedup > 1 else f"{1 / gap.speedup:.2f} times slower than"
    narrow, wide = gap.narrow, gap.wide
    sentences = [f"{narrow.engine} is {how} {wide.engine}: {narrow.latency_ms:.3g} ms against {wide.latency_ms:.3g}."]
    if gap.more_conversion_ms:
        sentences.append(f"It spends {gap.more_conversion_ms:.3g} ms more on reformats and casts.")
    if gap.fallback_share:
        sentences.append(f"The layers that fell back take {percent(gap.fallback_share)} of its time.")
    if gap.launch_bound_ms:
        sentences.append(
            f"The model is too small to gain: its compute layers take {1000 * gap.launch_bound_ms:.0f} "
            "microseconds each, mostly to launch. Try a larger batch."
        )
    if gap.compute_ms:
        sentences.append(f"Their compute layers take {gap.compute_ms[0]:.3g} ms against {gap.compute_ms[1]:.3g}.")
    return joined(*sentences)


def work_not_counted(engine: str, *, shapes_known: bool) -> str:
    why = "it names none of the model's nodes" if shapes_known else "the model's shapes cannot be inferred"
    return f"The multiply-accumulates of {engine} are not counted: {why}."


def limits_of(engine: EngineSummary) -> list[str]:
    """What its description does not show."""
    if not has_details(engine):
        return [
            f"{engine.engine} was built without details. Build it with `trtexec --profilingVerbosity=detailed`, or "
            "`config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED`."
        ]
    notes = []
    unknown = [layer for layer in computing(engine) if layer.precision == UNKNOWN]
    if on_dla := [layer.name for layer in unknown if layer.kind.lower().startswith("dla")]:
        notes.append(f"The DLA runs {quoted(on_dla, 2)}, in FP16 or INT8. `layerdiff run` tells from the numbers.")
    if plugins := [layer.name for layer in unknown if "plugin" in layer.kind.lower()]:
        notes.append(f"A plugin does not say what it computes in: {quoted(plugins, 2)}.")
    if opaque := [layer.name for layer in unknown if layer.name not in (*on_dla, *plugins)]:
        notes.append(
            f"The description does not show what is inside {quoted(opaque, 2)}. Rebuild in TensorRT 10 or later with "
            "`--profilingVerbosity=detailed`, which lists a fused region's kernels, "
            "or let `layerdiff run` tell from the numbers."
        )
    if tf32 := sum(layer.tf32_possible and not layer.tf32 for layer in engine.layers):
        notes.append(
            f"{count(tf32, 'FP32 layer')} of {engine.engine} may run in TF32 on compute capability 8.0 or later, "
            "which types do not show. `layerdiff run` tells from the numbers."
        )
    return notes
