"""One comparison, from an open job to its report."""

from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.job import Job
from layerdiff.analysis.run import blank_report, explain, gather
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Report


def compare(job: Job, *, bisecting: bool = False) -> tuple[Report, Evidence]:
    try:
        if bisecting or job.options.repro:
            from layerdiff.analysis.bisect.flow import bisect

            return bisect(job)
        return explain(evidence := gather(job)), evidence
    except RunFailure as failure:
        from layerdiff.analysis.refused import explain_failure

        return explain_failure(job, blank_report(job, "bisect" if bisecting else "run"), failure), Evidence(job)
