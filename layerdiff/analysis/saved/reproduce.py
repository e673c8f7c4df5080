"""A reproducer for one node of a saved run."""

import contextlib
from pathlib import Path

import numpy as np

from layerdiff.analysis.bisect.bug_report import Failing, write_folder
from layerdiff.analysis.bisect.region import Region
from layerdiff.analysis.compare import compare
from layerdiff.analysis.job import open_job
from layerdiff.analysis.saved.detail import Values
from layerdiff.analysis.saved.folder import arguments_of
from layerdiff.analysis.saved.run import Run
from layerdiff.core.errors import InputError, LayerdiffError
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.report import Finding, Reproducer
from layerdiff.graph.cut import cut
from layerdiff.numerics.formats import is_unquantized_float


def reproduce(run: Run, tensor: str, folder: Path, progress: Progress) -> Reproducer:
    """Built and run where the node has a finding and the runtime is here. Else an extract of the saved tensors."""
    node, report = run.model.producer[tensor], run.report
    findings = run.findings_at(node) or [each for each in report.findings if not each.nodes]
    with contextlib.suppress(LayerdiffError):
        if findings:
            arguments = arguments_of(run)
            others = [each.nodes[0] for each in report.findings if each not in findings and each.nodes]
            arguments |= {"allow": [*arguments.get("allow", ()), *others], "repro": str(folder)}
            with open_job(arguments.pop("model"), arguments.pop("inputs", None), Options(**arguments), progress) as job:
                if reproducer := compare(job, bisecting=True)[0].reproducer:
                    return reproducer
    finding = findings[0] if findings else Finding("rounding", [node.name], f"{node} has no finding.")
    values = Values.of(run, tensor, finding.sample)
    if values.replay is None or values.actual is None or values.expected is None:
        raise InputError(f"No reproducer can be cut at {node}. {values.why_not}")
    unit, specs = values.replay.unit, run.model.specs
    inputs = {
        name: value.astype(specs[name].dtype or value.dtype)
        for name, value in values.replay.feeds.items()
        if value is not None
    }
    expected = (
        values.expected.astype(specs[tensor].dtype or np.float32)
        if is_unquantized_float(values.expected)
        else values.expected
    )
    region = Region(unit.nodes, cut(run.model, unit.nodes, inputs | {tensor: expected}, [tensor]), inputs)
    failing = Failing(region, {tensor: expected}, {tensor: values.actual})
    return write_folder(folder, region.model, failing, getattr(report, run.side_at(tensor)), finding)
