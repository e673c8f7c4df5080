"""`layerdiff run`: observe both sides, measure, conclude."""

from concurrent.futures import Future
from typing import Any

from layerdiff.analysis import observe, tables
from layerdiff.analysis.evidence import Evidence, final
from layerdiff.analysis.findings.verdict import conclude
from layerdiff.analysis.job import Job
from layerdiff.analysis.parallel import in_background
from layerdiff.analysis.pytorch import pairing
from layerdiff.backends.emulate import emulated
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Report, Tolerance
from layerdiff.data.store import Store
from layerdiff.graph.retype import narrow_formats
from layerdiff.numerics.formats import is_wide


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
            _emulation(job, job.options.precision or "tf32")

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
    report.emulated = _emulated_costs(evidence)
    report.builds = job.builds
    return report


def _emulated_costs(evidence: Evidence) -> dict[str, float]:
    """What an honest run would cost the outputs: in the engine's precision, or in each where that is unknown."""
    job, candidate = evidence.job, evidence.job.candidate
    blind = not candidate.traits.live and all(name in job.model.outputs for name in evidence.totals)
    precisions = ["tf32", "fp16", "bf16"] if blind or candidate.backend.name == "engine" else [evidence.format.name]
    reference, costs = final(job.reference), {}
    names = [name for name in evidence.outputs if is_wide(reference.get(name))]
    for precision in precisions if names else ():
        job.progress("Emulating the rounding")
        if results := _emulation(job, precision):
            costs[precision] = max(evidence.tally(name, results, reference).rel_l2 for name in names)
    return costs


def _emulation(job: Job, precision: str) -> Store | None:
    """None where there is nothing to learn: the CPU was the candidate, or the model itself says how it rounds."""
    if job.candidate.traits.gpu is False or job.quantized or narrow_formats(job.model) or precision == "fp32":
        return None
    if precision not in job.emulations:
        try:
            job.emulations[precision] = job.oracle.run(emulated(job.model, precision, job.scratch), job.inputs)
        except RunFailure:
            job.emulations[precision] = None
    return job.emulations[precision]
