"""The screen of `check`."""

from layerdiff.core.answers import CheckReport
from layerdiff.core.text import count
from layerdiff.views.screen import Screen


def show(screen: Screen, report: CheckReport, everything: bool) -> None:
    screen.paragraph(f"{report.model} · {count(report.nodes, 'node')} · opset {report.opset}")
    screen.line()
    screen.answer(report, everything or len(report.findings) <= 12)
