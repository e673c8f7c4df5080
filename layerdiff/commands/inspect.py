"""`layerdiff inspect`: one engine or two, held against the precision that was expected of each."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layerdiff.commands.engine_sources import EngineReader, EngineSource, is_model, saved_times
from layerdiff.core.answers import EngineSummary, InspectReport
from layerdiff.core.errors import InputError
from layerdiff.core.hardware import fast_precisions, speed_sentence
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.text import count
from layerdiff.core.vocabulary import Precision, Verdict
from layerdiff.data.files import existing
from layerdiff.data.scratch import Scratch
from layerdiff.diagnosis.engines.summary import is_unsure, mismatches, summarize
from layerdiff.diagnosis.engines.timing import gap_between
from layerdiff.hosts.opening import open_host
from layerdiff.wording import engines as words
from layerdiff.wording.choices import sentences_for
from layerdiff.wording.report import finding_of


@dataclass(frozen=True)
class Question:
    """What is to be inspected. One model with two precisions is built twice."""

    engines: Sequence[str]  # engines, their descriptions, or models
    precisions: Sequence[Precision]  # none, one for all, or one for each
    profiles: Sequence[str]  # none, or one for each
    timed_here: bool
    model: str | None
    inputs: str | None
    capability: str | None


def inspect(question: Question, options: Options, progress: Progress) -> InspectReport:
    paths, precisions = _sides(question)
    capability = question.capability
    if capability:
        fast_precisions(capability)  # refuses a bad one before any engine is built
    engines, notes = [], []
    with contextlib.closing(Scratch()) as scratch, open_host(options.candidate_python) as host:
        reader = EngineReader(question.inputs, options, scratch, host)
        if question.model:
            reader.load(question.model)
        for index, (path, precision) in enumerate(zip(paths, precisions, strict=True)):
            progress(f"Reading {path.name}")
            source = reader.read(path, precision, timed=question.timed_here and not question.profiles)
            capability = capability or source.capability
            work = reader.work()
            engine = summarize(source.label, source.layers, reader.model, work, precision)
            if work and not engine.work_shares:
                notes.append(words.work_not_counted(source.label, shapes_known=any(work.values())))
            engine.runtime = source.runtime
            _add_times(engine, source, question.profiles[index] if question.profiles else None)
            engines.append(engine)
    if len(engines) == 2 and engines[0].engine == engines[1].engine:
        for engine, path in zip(engines, paths, strict=True):
            engine.engine = str(path)
    notes[:0] = dict.fromkeys(sentences_for(reader.departures))
    return _report(engines, notes, capability, reader.model.label if reader.model else paths[0].name)


def _sides(question: Question) -> tuple[list[Path], list[Precision | None]]:
    """For each side, its file and what it should compute in."""
    paths = [existing(each, "engine, description or model") for each in question.engines]
    precisions: list[Precision | None] = [*question.precisions] or [None]
    sides = max(len(paths), len(precisions))
    if sides > 2 or (sides > len(paths) and not is_model(paths[0])):
        raise InputError("Give at most two engines, each with one --precision, or one model with two.")
    if question.profiles and len(question.profiles) != sides:
        profiles = count(len(question.profiles), "profile")
        raise InputError(f"There are {count(sides, 'engine')} and {profiles}. Give one for each.")
    return paths * (sides // len(paths)), precisions * (sides // len(precisions))


def _add_times(engine: EngineSummary, source: EngineSource, profile: str | None) -> None:
    times = saved_times(profile) if profile else source.times
    for layer in engine.layers:
        layer.time_ms = times.get(layer.name)
    if times and all(layer.time_ms is None for layer in engine.layers):
        raise InputError(f"The profile names no layer of {source.label}. Export both files from the same engine.")
    engine.latency_ms = source.latency or sum(times.values()) or None


def _report(engines: list[EngineSummary], notes: list[str], capability: str | None, model: str) -> InspectReport:
    fast = fast_precisions(capability) if capability else None
    if fast is not None and Precision.TF32 not in fast:
        for engine in engines:
            for layer in engine.layers:
                layer.tf32_possible = layer.tf32
    first, other = engines[0], engines[1] if len(engines) == 2 else None
    report = InspectReport(command="inspect", model=model, other=other, fast_precisions=fast, **vars(first))
    report.findings = [finding_of(each) for engine in engines for each in mismatches(engine, fast)]
    report.notes = [*notes, *(note for engine in engines for note in words.limits_of(engine)), words.BINDINGS]
    if capability:
        report.notes.append(speed_sentence(capability))
    if report.findings:
        report.verdict = Verdict.FAILED
    else:
        report.verdict = Verdict.INCONCLUSIVE if any(map(is_unsure, engines)) else Verdict.OK
    report.summary = words.summary_of(engines, gap_between(first, other) if other else None)
    return report
