"""The screen of `fix`."""

from layerdiff.core.answers import FixReport
from layerdiff.core.text import count, figure, samples_or_steps
from layerdiff.core.vocabulary import Precision
from layerdiff.views import outputs
from layerdiff.views.screen import Screen

_ROWS = 12


def show(screen: Screen, report: FixReport, everything: bool) -> None:
    screen.paragraph(f"{report.model} · {samples_or_steps(report.samples, report.steps)} · {report.candidate.title}")
    for sentence in report.setup:
        screen.paragraph(sentence)
    screen.line()
    if report.kept and report.output:
        screen.line("  taken out" if report.precision is Precision.INT8 else "  kept in FP32", "dim")
        for kept in report.kept if everything else report.kept[:_ROWS]:
            ran = f" (ran in {kept.ran_in.upper()})" if kept.ran_in else ""
            screen.paragraph(f'{kept.op} "{kept.node}": {kept.reason}{ran}', "  -", indent=4)
        if len(report.kept) > _ROWS and not everything:
            screen.line(f"  … {len(report.kept) - _ROWS} more (--all)", "dim")
        screen.line()
    errors = f"{figure(report.error_before)} all in {report.precision.upper()}, {figure(report.error_after)} after"
    if report.held_back:
        held_back = count(report.held_back, "held-back step" if report.steps else "held-back sample")
        errors += f", {figure(report.error_held_back)} on {held_back}"
    screen.paragraph(errors, "  error", "dim", indent=11)
    if report.worst and report.worst.error and (report.samples > 1 or report.worst.part):
        screen.paragraph(outputs.worst_of(report.worst, report.samples, report.steps), "  worst", "dim", indent=11)
    if report.latency_ms:
        times = ", ".join(f"{time:.3g} ms {name.replace('fixed', 'after')}" for name, time in report.latency_ms.items())
        screen.paragraph(times, "  latency", "dim", indent=11)
    screen.paragraph(str(report.builds), "  builds", "dim", indent=11)
    outputs.requirements(screen, report.metrics, bool(report.steps))
    screen.line()
    if report.flags and (everything or len(report.kept) <= _ROWS):
        screen.line("  TensorRT 8.6 and 10 can pin the same nodes in the original model:", "dim")
        for line in report.flags.values():
            screen.line(f"  {line}")
        screen.line()
    screen.answer(report, everything)
