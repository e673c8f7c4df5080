"""A model that did not run: say why, as `check` would, or blame its export."""

from layerdiff.analysis.check.flow import explanation
from layerdiff.analysis.findings.export import frozen_shape
from layerdiff.analysis.job import Job
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Report


def explain_failure(job: Job, report: Report, failure: RunFailure) -> Report:
    """Raises the failure again, with its cause and the next step, unless it is a finding."""
    if failure.kind == "hung":
        raise failure
    if finding := frozen_shape(job, failure):
        report.verdict, report.findings = "diverged", [finding]
        report.summary = f'1 finding: export, at "{finding.nodes[0]}".'
        return report
    advice = explanation(job.candidate.model) or (
        explanation(job.model) if job.model is not job.candidate.model else ""
    )
    if not advice and job.reference.trace.owners and job.candidate.traits.live:
        advice = "\nThe reference runs it. `layerdiff bisect`, with these arguments, finds the nodes that do this."
    advice = advice or "\nSee that the inputs suit the model. `layerdiff check` lists what the runtimes do not support."
    raise RunFailure(f"{failure}{advice}", failure.kind, failure.words) from None
