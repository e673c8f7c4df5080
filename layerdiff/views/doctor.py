"""The screen of `doctor`."""

from layerdiff.core.answers import DoctorReport
from layerdiff.views.screen import Screen


def show(screen: Screen, report: DoctorReport, everything: bool) -> None:
    for each in report.components:
        screen.paragraph(
            each.state, f"{'ok' if each.ok else '--'}  {each.name}", "green" if each.ok else "yellow", indent=18
        )
        if each.fix:
            screen.line(f"{'':18}{each.fix}", "bold")
    screen.line()
    screen.answer(report, everything)
