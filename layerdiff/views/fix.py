"""The screen of `fix`."""

from collections.abc import Mapping

from layerdiff.core.answers import FixReport
from layerdiff.core.text import count, figure, samples_or_steps
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.views import outputs
from layerdiff.views.screen import Screen
from layerdiff.wording.kept import VARIATIONS, pattern_title

_ROWS = 12


def show(screen: Screen, report: FixReport, everything: bool) -> None:
    screen.paragraph(f"{report.model} · {samples_or_steps(report.samples, report.steps)} · {report.candidate.title}")
    for sentence in report.setup:
        screen.paragraph(sentence)
    screen.line()
    if report.kept and report.output:
        _kept(screen, report, everything)
    screen.paragraph(_errors(report), "  error", "dim", indent=11)
    if report.variations:
        varied = ", ".join(f"{figure(each.error)} {VARIATIONS[each.kind]}" for each in report.variations)
        screen.paragraph(f"{varied} (made from the first sample, and emulated)", "  varied", "dim", indent=11)
    if report.worst and report.worst.error and (report.samples > 1 or report.worst.part):
        screen.paragraph(outputs.worst_of(report.worst, report.samples, report.steps), "  worst", "dim", indent=11)
    if report.latency_ms:
        times = ", ".join(f"{time:.3g} ms {name.replace('fixed', 'after')}" for name, time in report.latency_ms.items())
        screen.paragraph(times, "  latency", "dim", indent=11)
    screen.paragraph(str(report.builds), "  builds", "dim", indent=11)
    outputs.requirements(screen, report.metrics, bool(report.steps))
    screen.line()
    if everything or len(report.kept) <= _ROWS:
        _commands(screen, "It was verified as these build it:", report.build)
        can = "pin the same nodes in" if report.kept else "do the same with"
        versions = "TensorRT 10" if report.precision is Precision.BF16 else "TensorRT 8.6 and 10"
        _commands(screen, f"{versions} can {can} the original model:", report.flags)
    screen.answer(report, everything)


def _commands(screen: Screen, title: str, by_tool: Mapping[str, str]) -> None:
    if by_tool:
        screen.line(f"  {title}", "dim")
        for line in by_tool.values():
            screen.line(f"  {line}")
        screen.line()


def _kept(screen: Screen, report: FixReport, everything: bool) -> None:
    screen.line("  kept in FP32" if report.precision in SIXTEEN_BIT else "  taken out", "dim")
    if report.patterns and len(report.kept) > _ROWS and not everything:
        rows = [f"{pattern_title(each)}: {each.reason}" for each in report.patterns]
    elif report.precision not in SIXTEEN_BIT and not everything:
        rows = [f"{each.op} {each.reason}" for each in report.kept]
    else:
        rows = [
            f'{each.op} "{each.node}": {each.reason}' + (f" (ran in {each.ran_in.upper()})" if each.ran_in else "")
            for each in report.kept
        ]
    for row in rows if everything else rows[:_ROWS]:
        screen.paragraph(row, "  -", indent=4)
    if len(report.kept) > _ROWS and not everything:
        more = f"{len(rows) - _ROWS} more; " if len(rows) > _ROWS else ""
        screen.line(f"  … {more}--all lists each of the {len(report.kept):,}", "dim")
    screen.line()


def _errors(report: FixReport) -> str:
    is_float = report.precision in SIXTEEN_BIT
    errors = [f"{figure(report.error_before)} {'with nothing kept' if is_float else 'with every quantizer'}"]
    if report.error_floor:
        errors.append(f"{figure(report.error_floor)} {'all in FP32' if is_float else 'without any quantizer'}")
    if report.output:
        errors.append(f"{figure(report.error_after)} after")
    if report.held_back:
        held_back = count(report.held_back, "held-back step" if report.steps else "held-back sample")
        errors.append(f"{figure(report.error_held_back)} on {held_back}")
    return ", ".join(errors)
