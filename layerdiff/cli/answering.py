"""The course of every command that keeps no run."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from layerdiff.core.progress import Progress
from layerdiff.core.report import Answer
from layerdiff.data.files import check_report_target, check_targets, write_text
from layerdiff.views.progress import progress
from layerdiff.views.screen import Screen

Reported = TypeVar("Reported", bound=Answer)


def answering(
    work: Callable[[Progress], Reported],
    show: Callable[[Screen, Reported, bool], None],
    json: str | None,
    everything: bool,
    read: Iterable[Any] = (),
    written: str | None = None,
) -> int:
    """Check the JSON's place, work, write, show, and give the exit code."""
    target = check_targets({"json": json, "output": written}, read).get("json")
    if target:
        check_report_target(target)
    with progress() as report_progress:
        report = work(report_progress)
    if target:
        write_text(target, report.to_json())
    show(Screen(), report, everything)
    return report.exit_code
