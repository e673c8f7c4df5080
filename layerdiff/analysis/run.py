"""`layerdiff run`: observe both sides, measure, conclude."""

from concurrent.futures import Future
from typing import Any

from layerdiff.analysis import emulation, observe, tables
from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.findings.verdict import conclude
from layerdiff.analysis.job import Job
from layerdiff.analysis.parallel import in_background
from layerdiff.analysis.pytorch import pairing
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Report, Tolerance
from layerdiff.graph.retype import narrow_formats


def blank_report(job: Job, command: str) -> Report:
    options = job.options
    return Report(
        command=command,
        model=job.model.label,
        candidate=job.candidate.traits.side,
        reference=job.reference.traits.side,
        samples=len(job.inputs),
        tolerance=Tolerance(*options.tolerance),
        max_error=None if options.tolerance_given else options.max_error,
        setup=job.setup,
        builds=job.builds,
    )


def start_reference(job: Job) -> "Future[Any]":
    """The reference runs in the background, while the candidate builds."""
    observe.check_disk(job)
    reference = job.reference

    def work() -> None:
        if reference.backend.name == "pytorch":
            pairing.observe_module(job)
            return
        observe.observe(job, reference)
        # With no optimization to break, the marked run is the plain one; but FP16 outputs make it round more.
        if reference.backend.name != "ort:plain" or narrow_formats(reference.model):
            observe.run_plain(job, reference)
        if job.candidate.backend.name == "trt":  # the cores are idle while the engine builds
            emulation.outputs(job, job.options.precision or "tf32")

    return in_background(work)


def gather(job: Job) -> Evidence:
    reference = start_reference(job)
    job.progress("Running both sides with their tensors marked")
    try:
        observe.observe(job, job.candidate)
    except RunFailure:
        reference.result()  # a model that nothing can run is the model's problem
        raise
    plain = in_background(lambda: observe.run_plain(job, job.candidate))
    evidence = Evidence(job)
    evidence.candidate.judge()  # needs nothing of the reference
    reference.result()
    evidence.measure()
    job.progress("Running the unmarked model")
    plain.result()
    return evidence


def explain(evidence: Evidence, command: str = "run") -> Report:
    job = evidence.job
    report = blank_report(job, command)
    conclude(evidence, report)
    suggesting = report.verdict in ("match", "rounding") and not report.allowed
    report.layers = tables.layers(evidence, suggesting=suggesting)
    report.first_divergence = tables.first_divergence(report.layers)
    report.outputs = tables.outputs(evidence, suggesting=suggesting)
    if evidence.complete:
        sweep = evidence.candidate
        report.unobserved = [name for name in sweep.model.tensors if name not in sweep.judgements]
    report.emulated = emulation.costs(evidence)
    report.builds = job.builds
    return report
