"""`layerdiff doctor --selftest`: whether the verdicts on known models hold on the user's own runtime."""

import contextlib
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from layerdiff.backends import registry, select
from layerdiff.backends.capabilities import DefaultsToTF32
from layerdiff.commands.compare import compare
from layerdiff.core.answers import DoctorReport, Trial
from layerdiff.core.errors import BackendError, Failure, InputError, LinkError, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.vocabulary import Precision, Verdict
from layerdiff.data.files import unused
from layerdiff.data.scratch import Scratch
from layerdiff.diagnosis.specimens import Specimen, specimens
from layerdiff.hosts.opening import open_host
from layerdiff.wording import doctor as words

_RECORDING = "layerdiff-selftest"


def selftest(options: Options, progress: Progress) -> DoctorReport:
    """`options` name the candidate, and where it runs."""
    with contextlib.closing(Scratch()) as scratch:
        options, title, precisions = _subject(options, scratch)
        report, failed = DoctorReport(command="doctor"), []
        for specimen in specimens(precisions):
            progress(f"Trying {words.specimen_title(specimen.kind, specimen.precision)}")
            folder = scratch.path / f"{specimen.precision}-{specimen.kind.value}"
            report.selftest.append(trial := _try(specimen, options, folder))
            failed += [folder] if trial.holds is False else []
        held = any(trial.holds for trial in report.selftest)
        report.verdict = Verdict.FAILED if failed else Verdict.OK if held else Verdict.UNUSABLE
        if failed:
            try:
                report.recording = str(_record(failed))
            except OSError as error:
                report.notes.append(words.not_recorded(error))
    report.summary = words.selftest_summary(report, title)
    return report


def _subject(options: Options, scratch: Scratch) -> tuple[Options, str, list[Precision]]:
    """With the candidate named, so that no other takes its place for one precision. Raises if it cannot start."""
    name = options.candidate if registry.is_name(options.candidate) else registry.name_of_own(options.candidate)
    if options.candidate is not None and name is None:
        known = ", ".join(registry.names())
        raise InputError(f"--selftest runs models, so --candidate must be one of {known}, or FILE.py:FUNCTION.")
    with open_host(options.candidate_python) as host:
        if name:
            runtime = select.open_candidate(name, options, scratch, host)
        else:
            runtime, _ = select.open_default(options, scratch, host)
        with contextlib.closing(runtime):
            title = runtime.traits.side.title
    tf32 = [Precision.TF32] if isinstance(runtime, DefaultsToTF32) else []
    precisions = [Precision.FP32, *tf32, Precision.FP16, Precision.BF16, Precision.INT8]
    return replace(options, candidate=options.candidate or runtime.settings.name), title, precisions


def _try(specimen: Specimen, options: Options, folder: Path) -> Trial:
    """A precision that the runtime refuses says nothing of our verdicts. `folder` gets all that repeats the trial."""
    folder.mkdir()
    np.savez(folder / "inputs.npz", **specimen.inputs)
    onnx.save(specimen.model, folder / "model.onnx")
    if specimen.candidate_model:
        onnx.save(specimen.candidate_model, folder / "candidate-model.onnx")
    trial = Trial(specimen.kind.value, specimen.precision)
    precision = None if specimen.precision is Precision.INT8 else specimen.precision
    options = replace(options, precision=precision, candidate_model=specimen.candidate_model)
    try:
        report = compare(specimen.model, specimen.inputs, options, {"save": folder / "run"}, bisecting=False)
    except LinkError:
        raise
    except (BackendError, InputError) as error:
        broke = isinstance(error, RunFailure) and error.kind is not Failure.REFUSED
        said = error.words if isinstance(error, RunFailure) and not broke else str(error)
        return replace(trial, holds=False if broke else None, answer=" ".join(said.split()))
    return replace(trial, holds=specimen.is_answered_by(report), answer=words.answer_of(report))


def _record(folders: Sequence[Path]) -> Path:
    path = unused(_RECORDING, ".zip")
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for folder in folders:
            for file in sorted(filter(Path.is_file, folder.rglob("*"))):
                archive.write(file, file.relative_to(folder.parent))
    return path
