"""The screen of `doctor`."""

from layerdiff.core.answers import DoctorReport
from layerdiff.views.screen import Screen
from layerdiff.wording.doctor import specimen_title


def show(screen: Screen, report: DoctorReport, everything: bool) -> None:
    for each in report.components:
        screen.paragraph(
            each.state, f"{'ok' if each.ok else '--'}  {each.name}", "green" if each.ok else "yellow", indent=18
        )
        if each.fix:
            screen.line(f"{'':18}{each.fix}", "bold")
    for trial in report.selftest:
        mark, style = {True: ("ok", "green"), False: ("no", "red"), None: ("--", "yellow")}[trial.holds]
        answer = trial.answer if trial.holds is not None or everything else "not run (--all says why)"
        screen.paragraph(answer, f"{mark}  {specimen_title(trial.model, trial.precision)}", style, indent=35)
    screen.line()
    screen.answer(report, everything)
