"""The order of a repair: search on some samples, verify on all, write the file, and say what it costs."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from layerdiff.analysis import observe
from layerdiff.analysis.fix import engine
from layerdiff.analysis.fix.floats import Floats
from layerdiff.analysis.fix.integers import Integers
from layerdiff.analysis.fix.trials import score
from layerdiff.analysis.job import BudgetSpent, Job, Subject, open_job
from layerdiff.backends import select
from layerdiff.backends.emulate import Emulator
from layerdiff.backends.trt import TensorRT
from layerdiff.core.answers import FixReport
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.text import count, figure, percent
from layerdiff.graph import files
from layerdiff.graph.model import Model


def fix(model: Any, inputs: Any, options: Options, target: Path, progress: Progress) -> FixReport:
    precision = str(options.precision)
    _check(options, precision)
    # Every trial is strongly typed, so the backend must not convert anything itself.
    with open_job(
        model, inputs, dataclasses.replace(options, precision=None), progress, emulate=precision != "int8"
    ) as job:
        read = [*files.weight_files(job.model), *files.weight_files(job.candidate.model)]
        files.check_output(target, read)
        if precision == "int8" and not job.quantized:
            raise InputError("--precision int8 needs a float MODEL, and its quantized form as --candidate-model.")
        if isinstance(job.candidate.backend, Emulator):
            job.candidate.backend.as_typed("fp32" if precision == "int8" else precision)
        side = job.candidate.traits.side
        report = FixReport(command="fix", model=job.model.label, precision=precision, candidate=side, setup=job.setup)
        report.samples = len(job.inputs)
        held_back = max(report.samples // 4, 1) if report.samples > 1 else 0
        if not _attempt(job, report, target, held_back):
            report.notes.append("The first cure missed the held-back samples, so the search was repeated on all.")
            _attempt(job, report, target, 0)
        report.builds = job.builds
        return report


def _check(options: Options, precision: str) -> None:
    if options.candidate is not None and not select.is_name(options.candidate):
        raise InputError(f"`fix` builds new models, so --candidate must be one of {', '.join(select.NAMES)}.")
    if precision != "int8" and options.candidate in ("ort", "ort:plain"):
        raise InputError(
            f"ONNX Runtime's CPU provider does not round as {precision.upper()} does, so it cannot verify a cure. "
            "Use --candidate emulate."
        )
    if precision != "int8" and options.candidate_model is not None:
        raise InputError("--candidate-model goes with --precision int8. For FP16 or BF16, give the FP32 model alone.")


def _attempt(job: Job, report: FixReport, target: Path, held_back: int) -> bool:
    """False if a cure was found that fails on the samples that the search did not see."""
    everything, candidate, searched = job.inputs, job.candidate, report.samples - held_back
    job.inputs, job.budget = job.store(*map(everything.sample, range(searched))), job.options.max_builds
    job.reference = Subject("reference", job.reference.backend, job.model)
    job.progress("Running the reference")
    observe.check_disk(job)
    observe.observe(job, job.reference, job.model.outputs if report.precision == "int8" else None)
    plan = Integers(job) if report.precision == "int8" else Floats(job, report.precision)
    kept = None
    with contextlib.suppress(BudgetSpent):
        report.error_before = plan.trials.outcome([]).error
        kept = plan.search()
    job.inputs, job.candidate, job.budget = everything, candidate, None
    if plan.trials.stopped:
        report.notes.append("The search was stopped early, so fewer may do. Raise --max-builds to go on.")
    if kept is None:
        _give_up(job, report, plan)
        return True
    model = plan.trials.make(kept)
    job.progress("Verifying the cure")
    on_gpu = isinstance(candidate.backend, TensorRT)
    results = job.build(model=model, describe=on_gpu, timed=on_gpu)
    reference = job.reference.backend.run(job.model, everything)
    whole = score(job, results, reference, range(report.samples))
    held = score(job, results, reference, range(searched, report.samples)) if held_back else whole
    if held_back and not (held.meets and whole.meets):
        return False
    report.error_after, report.kept = whole.error, plan.describe(kept)
    if not whole.meets:
        report.verdict = "failed"
        report.summary = f"The cure did not hold in a second build ({figure(whole.error)}). Nothing was written."
        return True
    report.held_back, report.error_held_back = held_back, held.error if held_back else None
    if isinstance(plan, Floats):
        work = plan.work()
        low = sum(size for name, size in work.items() if name in plan.nodes and name not in kept)
        report.low_precision_share = low / sum(work.values()) if any(work.values()) else None
        report.flags = engine.pinning_flags(job.model, report.precision, kept)
        if any(work.get(name) for name in kept):
            report.notes.append(engine.tf32_note(on_gpu))
    if on_gpu:
        engine.measure(job, report, model, plan.trials.make([]) if kept else None)
    _write(model, report, target)
    return True


def _give_up(job: Job, report: FixReport, plan: Floats | Integers) -> None:
    options, outcomes = job.options, plan.trials.outcomes
    missing = {key: outcome.error for key, outcome in outcomes.items() if not outcome.meets} or {frozenset(): 0.0}
    best = min(missing, key=missing.__getitem__)
    report.verdict, report.error_after, report.kept = "failed", missing[best], plan.describe(list(best))
    goal = "the given tolerance" if options.tolerance_given else f"--max-error {options.max_error:g}"
    what = (
        f"{count(len(best), 'quantizer')} taken out"
        if report.precision == "int8"
        else f"{count(len(best), 'node')} in FP32"
    )
    report.summary = (
        f"No mix with {report.precision.upper()} {'that was tried ' * plan.trials.stopped}meets {goal}. The best "
        f"reached {figure(report.error_after)}, with {what}. Nothing was written."
    )


def _write(model: Model, report: FixReport, target: Path) -> None:
    files.save(model, target)
    report.verdict, report.output, label = "fixed", str(target), report.precision.upper()
    if report.precision == "int8":
        what = f"has {count(len(report.kept), 'quantizer')} taken out" if report.kept else "keeps every quantizer"
    else:
        what = f"keeps {count(len(report.kept), 'node')} in FP32" if report.kept else f"is converted whole to {label}"
        if report.kept and report.low_precision_share is not None:
            what += f", and {percent(report.low_precision_share)} of its multiply-accumulates in {label}"
    report.summary = (
        f"{target} {what}. Its error is {figure(report.error_after)}, verified by {report.candidate.title}."
    )
