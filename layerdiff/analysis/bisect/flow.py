"""The order of a bisection: layers, then confirmation, then whatever hid from both, then a reproducer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerdiff.analysis import observe
from layerdiff.analysis.bisect import inside, layers, refusal, reproducer
from layerdiff.analysis.bisect.hidden import HiddenFault
from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.job import BudgetSpent, Job
from layerdiff.analysis.run import blank_report, explain, start_reference
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Report
from layerdiff.core.text import count
from layerdiff.data.files import check_folder


def bisect(job: Job) -> tuple[Report, Evidence]:
    folder = check_folder(job.options.repro, "--repro") if job.options.repro else None
    evidence, steps, stops = Evidence(job), list[str](), list[str]()
    reference = start_reference(job)
    job.progress("Running the unmarked model")
    try:
        observe.run_plain(job, job.candidate)
    except RunFailure as failure:
        reference.result()
        if failure.kind == "hung" or not job.candidate.traits.live or (job.paired and job.paired.exported is None):
            raise
        return _narrow_refusal(job, evidence, failure, folder), evidence
    job.budget = job.options.max_builds
    with _until_stopped(job, stops):
        layers.search(evidence, reference, steps)
    reference.result()
    report = explain(evidence, "bisect")
    report.steps = steps
    if not stops:
        with _until_stopped(job, stops):
            _follow_up(evidence, report, folder)
    elif not report.findings:
        report.verdict = "inconclusive"
        report.summary = f"No fault in the first {count(len(report.layers), 'tensor')}; the rest were not looked at."
        for row in (*report.layers, *report.outputs):
            row.suggested = None
    report.notes += stops
    report.builds = job.builds
    return report, evidence


def _follow_up(evidence: Evidence, report: Report, folder: Path | None) -> None:
    job = evidence.job
    if job.candidate.traits.live:
        hidden = next((finding for finding in report.findings if finding.cause == "optimization"), None)
        if hidden is None:
            layers.confirm(evidence, report)
            layers.blame_passes(evidence, report)
        if job.candidate.traits.debug_tensors:
            inside.look(evidence, report, hidden)
        if hidden:
            HiddenFault(evidence, report, hidden).narrow(folder)
    if folder and report.findings:
        reproducer.write(evidence, report, report.findings[0], folder)
    elif folder:
        report.notes.append("There is no finding, so no reproducer was written.")


def _narrow_refusal(job: Job, evidence: Evidence, failure: RunFailure, folder: Path | None) -> Report:
    report, stops = blank_report(job, "bisect"), list[str]()
    job.budget = job.options.max_builds
    with _until_stopped(job, stops):
        refusal.narrow(job, report, failure)
        if folder:
            reproducer.write(evidence, report, report.findings[0], folder, failure)
    report.notes += stops
    report.builds = job.builds
    return report


@contextmanager
def _until_stopped(job: Job, notes: list[str]) -> Iterator[None]:
    """Each search keeps its best result in the report as it goes, so it can end at any build."""
    try:
        yield
    except BudgetSpent:
        notes.append(f"Stopped at --max-builds {job.options.max_builds}. This is the best result so far.")
    except KeyboardInterrupt:
        notes.append("Interrupted. This is the best result so far.")
