"""A model that the candidate refuses or crashes on, narrowed to the nodes that do it."""

from typing import Any

from layerdiff.analysis.bisect.passes import name_passes
from layerdiff.analysis.bisect.region import Region, refuses_alike
from layerdiff.analysis.findings.case import quoted
from layerdiff.analysis.job import Job
from layerdiff.analysis.search import shrink
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding, Report
from layerdiff.core.text import count
from layerdiff.graph.model import Node


def narrow(job: Job, report: Report, failure: RunFailure) -> None:
    what = "crashes on" if failure.kind == "crashed" else "refuses"
    said = f" It says: {failure.words.splitlines()[0]}" if failure.words else ""
    finding = Finding(
        "fault", [], "", "Rewrite those nodes with other operators, or try another version of the runtime."
    )
    report.verdict, report.findings = "diverged", [finding]

    def keep(nodes: list[Node]) -> None:
        finding.nodes = [node.name for node in nodes]
        finding.message = (
            f"The candidate {what} {count(len(nodes), 'node')} that the reference runs: "
            f"{quoted(finding.nodes, 10)}.{said}"
        )
        report.summary = f"The candidate {what} {quoted(finding.nodes)}."

    def fails(nodes: list[Node]) -> bool:
        job.progress(f"Building {count(len(nodes), 'node')} (build {job.builds + 1})")
        return refuses_alike(job, Region.of(job, nodes, 0), failure)

    def runs(**switches: Any) -> bool:
        try:
            job.build(**switches)
        except RunFailure:
            return False
        return True

    nodes = [node for node in job.candidate.model.nodes if node.op != "Constant"]
    keep(nodes)
    for fewer in shrink(nodes, fails):
        keep(fewer)
    report.steps.append(f"Of {count(len(nodes), 'node')}, {len(finding.nodes)} fail the same way on their own.")
    if job.candidate.backend.name in ("ort", "ort:cuda", "ort:tensorrt"):
        name_passes(job, report, finding, runs)
        if finding.level:
            finding.cause = "optimization"
