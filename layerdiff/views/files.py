"""The files that a comparison was asked to write. They are checked before the work starts."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.job import Job
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.report import Answer, Report
from layerdiff.data.files import check_target, write_text
from layerdiff.graph.files import weight_files
from layerdiff.views.progress import progress
from layerdiff.views.screen import Screen

Reported = TypeVar("Reported", bound=Answer)


class Targets:
    def __init__(
        self, model: Any, inputs: Any, options: Options, json: Any = None, html: Any = None, save: Any = None
    ) -> None:
        self.files = {
            flag: target
            for flag, target in (("--json", json), ("--html", html), ("--workaround", options.workaround))
            if target
        }
        self._check([model, inputs, *options.files])

    def _check(self, protected: list[Any]) -> None:
        for flag, target in self.files.items():
            check_target(target, protected, flag)

    def protect(self, job: Job) -> None:
        """A model's weight files are known only once it is loaded."""
        self._check([*weight_files(job.model), *weight_files(job.candidate.model)])

    def write(self, report: Report, evidence: Evidence) -> None:
        if "--json" in self.files:
            write_text(Path(self.files["--json"]).expanduser(), report.to_json())


def answering(
    work: Callable[[Progress], Reported],
    show: Callable[[Screen, Reported, bool], None],
    json: str | None,
    everything: bool,
    read: Iterable[Any] = (),
    written: str | None = None,
) -> int:
    """For the commands that keep no run: check the JSON's place, work, write, show, and give the exit code."""
    target = check_target(json, read, "--json") if json else None
    if target and written and target.resolve() == Path(written).expanduser().resolve():
        raise InputError(f"--json and -o both name {written}. Give each a file of its own.")
    with progress() as report_progress:
        report = work(report_progress)
    if target:
        write_text(target, report.to_json())
    show(Screen(), report, everything)
    return report.exit_code
