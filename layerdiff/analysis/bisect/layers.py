"""The first layer outside the tolerance, and the first faulty one, with part of the graph marked at a time."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from layerdiff.analysis import observe
from layerdiff.analysis.bisect.passes import name_passes
from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.search import first_failing
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Report
from layerdiff.core.text import count


def search(evidence: Evidence, reference: "Future[Any]", steps: list[str]) -> None:
    """A fault can lie below the first divergence, or inside the tolerance, so each gets its own search."""
    job, sweep = evidence.job, evidence.candidate
    candidate, allowed = job.candidate, job.options.allow
    tensors = observe.wanted(job, candidate)
    seen: set[str] = set()
    shown: set[str] = set()
    live = {node.index for node in sweep.model.behind(sweep.model.outputs)}
    evidence.complete = False

    def outside(name: str) -> bool:
        return name in evidence.totals and bool(evidence.totals[name].outside)

    def faulty(name: str) -> bool:
        if name not in sweep.judgements or sweep.judgements[name].status != "fault":
            return False
        return sweep.units[name].last.index in live and all(
            node.name not in allowed for node in sweep.units[name].working
        )

    def look(names: list[str]) -> None:
        if new := [name for name in names if name not in seen]:
            job.progress(f"Looking at {count(len(new), 'tensor')}")
            observe.observe(job, candidate, new if candidate.traits.live else None)
            reference.result()
            evidence.measure(new if candidate.traits.live else None)
            seen.update(new if candidate.traits.live else tensors)

    def asking(test: Callable[[str], bool]) -> Callable[[range], bool]:
        def any_fails(window: range) -> bool:
            names = [tensors[index] for index in window]
            look(names)
            if not shown.issuperset(names):
                shown.update(names)
                found = [
                    f"{n} {what}"
                    for what, each in (("outside the tolerance", outside), ("faulty", faulty))
                    if (n := sum(map(each, names)))
                ]
                steps.append(
                    f"Tensors {window.start + 1} to {window.stop} of {len(tensors)}: {', '.join(found) or 'all pass'}."
                )
            return any(map(test, names))

        return any_fails

    first_failing(len(tensors), asking(outside))
    while (index := first_failing(len(tensors), asking(faulty))) is not None:
        # Its readers show whether this is a fault, or a name that means something else in the candidate.
        readers = {name for node in sweep.model.consumers.get(tensors[index], ()) for name in node.writes}
        look([name for name in tensors if name in readers])
        if faulty(tensors[index]):
            break
    evidence.complete = seen.issuperset(tensors)
    if evidence.complete and candidate.plain is not None:
        candidate.trace.add(candidate.plain, candidate.model.outputs)
    observe.run_plain(job, candidate)


def confirm(evidence: Evidence, report: Report) -> None:
    """One more build, with only the suspects' own inputs and outputs marked."""
    job, sweep = evidence.job, evidence.candidate
    first = report.first_divergence.tensor if report.first_divergence else None
    faults = [finding for finding in report.findings if finding.cause == "fault" and finding.side == "candidate"]
    units = [sweep.units[name] for name in (first, *(finding.tensor for finding in faults)) if name]
    if not units:
        return
    job.progress("Confirming with a second build")
    try:
        store = job.build(
            [name for unit in units for name in (*unit.sources, *unit.targets) if name not in job.inputs], fresh=True
        )
    except RunFailure:
        report.steps.append("The build that was to confirm this failed.")
        return
    if first:
        reference = job.reference.trace
        failing = [
            name
            for name in (*units[0].sources, first)
            if name in store and name in reference and evidence.tally(name, store, reference).outside
        ]
        result = (
            "its inputs pass and its output fails"
            if failing == [first]
            else "this does not repeat: it depends on what else is marked"
        )
        report.steps.append(f"With only {units[0].last} marked, {result}.")
    for finding in faults:
        name = str(finding.tensor)
        if sweep.judged([sweep.unit([name], store)])[0][name].status == "fault":
            report.steps.append(f"A second build shows the same fault at {sweep.units[name].last}.")
        else:
            finding.intermittent = True
            finding.message += " A second build, with less marked, did not show it: the fault comes and goes."


def blame_passes(evidence: Evidence, report: Report) -> None:
    """An optimizer may spoil a node even while its tensors are returned."""
    job, sweep = evidence.job, evidence.candidate
    finding = next((each for each in report.findings if each.cause == "fault" and each.side == "candidate"), None)
    if finding is None or job.candidate.backend.name != "ort" or job.candidate.model is not job.model:
        return
    name = str(finding.tensor)
    marks = [each for each in (*sweep.units[name].sources, name) if each not in job.inputs]

    def is_right(**switches: Any) -> bool:
        try:
            return sweep.judged([sweep.unit([name], job.build(marks, **switches))])[0][name].status == "sound"
        except RunFailure:
            return False

    name_passes(job, report, finding, is_right)
