"""The screen of `mark`."""

from layerdiff.core.answers import MarkReport
from layerdiff.views.screen import Screen


def show(screen: Screen, report: MarkReport, everything: bool) -> None:
    for title, commands in report.commands.items():
        screen.line(f"{title}:", "dim")
        for line in commands:
            screen.line(f"  {line}")
    screen.line()
    if everything:
        screen.paragraph(", ".join(report.tensors), "marked", "dim")
        screen.line()
    screen.answer(report, everything)
