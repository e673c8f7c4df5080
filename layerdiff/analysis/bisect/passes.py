"""ONNX Runtime's lowest failing optimization level, and the fewest passes to switch off."""

from collections.abc import Callable

from layerdiff.analysis.job import Job
from layerdiff.analysis.search import shrink
from layerdiff.backends.ort import LEVELS, OnnxRuntime
from layerdiff.core.report import Finding, Report
from layerdiff.core.text import listing

_ROUNDS = 5


def name_passes(job: Job, report: Report, finding: Finding, is_right: Callable[..., bool]) -> None:
    """`is_right` runs the whole model with the given switches, so every cure named here has been seen to work."""
    backend = job.candidate.backend
    assert isinstance(backend, OnnxRuntime)
    job.progress("Trying optimization levels")
    levels = list(LEVELS)
    failing = next((level for level in levels[:-1] if not is_right(level=level)), levels[-1])
    if failing == "none":
        report.steps.append("It fails with ONNX Runtime's optimizations off too, so the provider itself is at fault.")
        return
    finding.level = LEVELS[failing]
    report.steps.append(f"The lowest optimization level that fails is {finding.level}.")
    lower = LEVELS[levels[levels.index(failing) - 1]]
    by_level = f"`options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{lower}`"
    finding.advice = f"Set {by_level}."
    job.progress("Switching passes off")
    # With one pass off, another may match the same pattern, so the log is read again until nothing new shows.
    disabled: list[str] = []
    for _ in range(_ROUNDS):
        if is_right(disabled=disabled, verbose=True):
            break
        changing, others = backend.passes()
        new = [name for name in changing if name not in disabled] or [name for name in others if name not in disabled]
        if not new:
            return
        disabled += new
    else:
        return
    finding.passes = disabled
    try:
        for fewer in shrink(disabled, lambda names: is_right(disabled=names)):
            finding.passes = fewer
    finally:
        names = ", ".join(f'"{name}"' for name in finding.passes)
        finding.advice = (
            f"Switch off {listing(finding.passes)}: "
            f"`onnxruntime.InferenceSession(path, disabled_optimizers=[{names}])`. "
            f"Or set {by_level}."
        )
    report.steps.append(f"With {listing(finding.passes)} off, it is right.")
