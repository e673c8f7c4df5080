"""One engine or two, held against the precision that was expected of each."""

import contextlib
import itertools
from collections.abc import Sequence

from layerdiff.analysis.findings.case import quoted
from layerdiff.analysis.inspect import speed
from layerdiff.analysis.inspect.makeup import BITS, computing, describe, label_of, sentence
from layerdiff.analysis.inspect.sources import Reader, Source, kind_of, saved_times
from layerdiff.core.answers import EngineSummary, InspectReport
from layerdiff.core.errors import InputError
from layerdiff.core.hardware import fast_precisions, speed_sentence
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.report import Finding
from layerdiff.core.text import count, listing
from layerdiff.data.files import existing
from layerdiff.data.layers import UNKNOWN
from layerdiff.data.scratch import Scratch

_DETAILS = (
    "was built without details. Build it with `trtexec --profilingVerbosity=detailed`, or "
    "`config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED`."
)


def inspect(
    engines: Sequence[str],
    precisions: Sequence[str],
    profiles: Sequence[str],
    model: str | None,
    inputs: str | None,
    capability: str | None,
    options: Options,
    progress: Progress,
) -> InspectReport:
    """An empty string among `profiles` asks for timing on this GPU."""
    paths = [existing(each, "engine, description or model") for each in engines]
    sides = max(len(paths), len(precisions))
    saved = list(filter(None, profiles))
    if sides > 2 or (sides > len(paths) and kind_of(paths[0]) != "model"):
        raise InputError("Give at most two engines, each with one --precision, or one model with two.")
    if saved and len(saved) != sides:
        raise InputError(f"There are {count(sides, 'engine')} and {count(len(saved), 'profile')}. Give one for each.")
    if capability:
        fast_precisions(capability)
    makeups, notes = [], list[str]()
    with contextlib.closing(Scratch()) as scratch:
        reader = Reader(inputs, options, scratch)
        if model:
            reader.load(model)
        pairs = zip(itertools.cycle(paths), itertools.cycle(precisions or [None]), range(sides), strict=False)
        for path, precision, side in pairs:
            progress(f"Reading {path.name}")
            source = reader.read(path, precision, bool(profiles) and not saved)
            if saved:
                source.times = saved_times(saved[side])
            capability = capability or source.capability
            makeups.append(_makeup(source, reader, precision, notes))
    if sides == 2 and makeups[0].engine == makeups[1].engine:
        for makeup, path in zip(makeups, itertools.cycle(paths)):
            makeup.engine = str(path)
    return _concluded(makeups, notes, capability, reader.model.label if reader.model else paths[0].name)


def _makeup(source: Source, reader: Reader, precision: str | None, notes: list[str]) -> EngineSummary:
    model, work = reader.model, reader.work()
    for layer in source.layers if model else ():
        assert model
        if not layer.listed:  # split from its name, which also holds weights and helper layers
            layer.nodes = [name for name in layer.nodes if name in model.by_name]
    makeup = describe(source.label, source.layers, work, precision)
    if work and not makeup.work_shares:
        notes.append(
            f"The multiply-accumulates of {source.label} are not counted: "
            + (
                "it names none of the model's nodes."
                if any(work.values())
                else "the model's shapes cannot be inferred."
            )
        )
    for kernel in makeup.layers:
        kernel.time_ms = source.times.get(kernel.name)
    if source.times and all(kernel.time_ms is None for kernel in makeup.layers):
        raise InputError(f"The profile names no layer of {source.label}. Export both files from the same engine.")
    makeup.latency_ms = source.latency or sum(source.times.values()) or None
    return makeup


def _concluded(makeups: list[EngineSummary], notes: list[str], capability: str | None, model: str) -> InspectReport:
    report = InspectReport(command="inspect", model=model, other=next(iter(makeups[1:]), None), **vars(makeups[0]))
    report.notes = notes
    report.fast_precisions = fast_precisions(capability) if capability else None
    sentences, unsure = [], False
    for makeup in makeups:
        for layer in (
            makeup.layers if report.fast_precisions is not None and "tf32" not in report.fast_precisions else ()
        ):
            layer.tf32_possible = False
        report.findings += _mismatches(makeup, report.fast_precisions)
        report.notes += _limits(makeup)
        unknown = makeup.layer_shares.get(UNKNOWN, 0)
        unsure |= unknown == 1 or bool(unknown and makeup.precision)
        sentences.append(f"{makeup.engine}: " * (len(makeups) > 1) + sentence(makeup))
    if len(makeups) == 2:
        sentences.append(speed.gap(*makeups))
    elif report.latency_ms:
        sentences.append(speed.breakdown(report))
    report.notes.append("An engine's bindings do not show its precision: an INT8 engine takes and gives float32 too.")
    report.notes += [speed_sentence(capability)] if capability else []
    report.verdict = "failed" if report.findings else "inconclusive" if unsure else "ok"
    report.summary = " ".join(filter(None, sentences))
    return report


def _mismatches(makeup: EngineSummary, fast: list[str] | None) -> list[Finding]:
    if (asked := makeup.precision) is None:
        return []
    wanted = "fp32" if asked == "tf32" else asked
    judged = computing(makeup) or [each for each in makeup.layers if each.role == "other"]
    found = []
    for cause in ("lower-precision", "fallback"):
        layers = [
            each
            for each in judged
            if each.precision in BITS
            and each.precision != wanted
            and (BITS[each.precision] <= BITS[wanted]) == (cause != "fallback")
        ]
        if not layers:
            continue
        nodes = list(dict.fromkeys(name for each in layers for name in each.nodes))
        kinds = listing(dict.fromkeys(label_of(each.precision) for each in layers))
        message = (
            f"{makeup.engine} should compute in {asked.upper()}, "
            f"but {len(layers)} of its {count(len(judged), 'layer')} "
            f"that compute use {kinds}: {quoted([(each.nodes or [each.name])[0] for each in layers])}."
        )
        if cause != "fallback":
            advice = f"Look for a flag or a conversion to {kinds} in the build script."
        elif fast is not None and asked not in fast:
            advice = f"This GPU has no fast {asked.upper()}, so TensorRT chose another precision. Use one that it has."
        elif asked == "int8":
            advice = (
                "Put Q/DQ nodes before those layers, or calibrate them. "
                "With flags alone, TensorRT picks what is fastest."
            )
        else:
            advice = (
                f"Convert the model with `layerdiff fix --precision {asked}`. "
                "With flags alone, TensorRT picks what is fastest."
            )
        found.append(Finding(cause, nodes, message, advice))
    return found


def _limits(makeup: EngineSummary) -> list[str]:
    if not any(layer.kind for layer in makeup.layers):
        return [f"{makeup.engine} {_DETAILS}"]
    notes = []
    if opaque := [layer.name for layer in computing(makeup) if layer.precision == UNKNOWN]:
        notes.append(
            f"The description does not show what is inside {quoted(opaque, 2)}. Rebuild in TensorRT 10 or later with "
            "`--profilingVerbosity=detailed`, which lists a fused region's kernels, "
            "or let `layerdiff run` tell from the numbers."
        )
    if tf32 := sum(layer.tf32_possible for layer in makeup.layers):
        notes.append(
            f"{count(tf32, 'FP32 layer')} of {makeup.engine} may run in TF32 on compute capability 8.0 or later, "
            "which types do not show. `layerdiff run` tells from the numbers."
        )
    return notes
