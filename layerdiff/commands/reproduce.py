"""A reproducer for one node of a saved run."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from layerdiff.commands.compare import compare
from layerdiff.core.errors import InputError, LayerdiffError
from layerdiff.core.options import Options
from layerdiff.core.report import Finding, Reproducer
from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.bisect.region import Region
from layerdiff.diagnosis.bisect.reproducer import Failing
from layerdiff.graph.cut import cut_for_values
from layerdiff.graph.mark import likely_type
from layerdiff.numerics.formats import is_unquantized_float
from layerdiff.runs import reproducer
from layerdiff.runs.detail import Values
from layerdiff.runs.run import Run


def reproduce(run: Run, tensor: str, folder: Path, interpreters: Mapping[str, str]) -> Reproducer:
    """Built and run where the node has a finding and the runtime is at hand. Else an extract of the saved tensors."""
    findings = run.findings_at(run.model.producer[tensor]) or [each for each in run.report.findings if not each.nodes]
    if findings:
        with contextlib.suppress(LayerdiffError):
            if made := _by_bisecting(run, findings, folder, interpreters):
                return made
    return _extract(run, tensor, findings[0] if findings else None, folder)


def _by_bisecting(
    run: Run, findings: Sequence[Finding], folder: Path, interpreters: Mapping[str, str]
) -> Reproducer | None:
    """The other findings are allowed, so that these come first."""
    arguments = run.arguments(interpreters)
    model, inputs = arguments.pop("model"), arguments.pop("inputs", None)
    others = [each.nodes[0] for each in run.report.findings if each not in findings and each.nodes]
    arguments |= {"allow": [*arguments.get("allow", ()), *others], "repro": str(folder)}
    return compare(model, inputs, Options(**arguments), {}, bisecting=True).reproducer


def _extract(run: Run, tensor: str, finding: Finding | None, folder: Path) -> Reproducer:
    model, values = run.model, Values.of(run, tensor, run.position_of(finding.sample) if finding else 0)
    if values.replay is None or values.actual is None or values.expected is None:
        raise InputError(f"No reproducer can be cut at {model.producer[tensor]}. {values.why_not}")
    feeds = {name: value for name, value in values.replay.feeds.items() if value is not None}
    inputs = {name: value.astype(model.specs[name].dtype or value.dtype) for name, value in feeds.items()}
    expected = values.expected
    if is_unquantized_float(expected):
        expected = expected.astype(likely_type(model, tensor))
    nodes = values.replay.stretch.nodes
    region = Region(nodes, cut_for_values(model, nodes, inputs | {tensor: expected}, [tensor]), inputs)
    side, options = run.report.candidate, _options_of(run)
    if run.side_at(tensor) is Role.REFERENCE:
        side, options = run.report.reference, options.for_reference()
    failing = Failing(region, {tensor: expected}, {tensor: values.actual})
    return reproducer.write(folder, region.model, failing, side, finding, options)


def _options_of(run: Run) -> Options:
    given = run.origin.arguments or {}
    return Options(**{name: value for name, value in given.items() if name not in ("model", "inputs")})
