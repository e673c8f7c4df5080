"""What `run`, `bisect` and `demo` share: one comparison, from arguments to the screen."""

from typing import Any

from layerdiff.analysis import compare as analysis
from layerdiff.analysis.job import open_job
from layerdiff.cli.shared import given
from layerdiff.core.options import Options
from layerdiff.views import comparison
from layerdiff.views.files import Targets
from layerdiff.views.progress import progress
from layerdiff.views.screen import Screen


def compare(model: str, values: dict[str, Any], *, bisecting: bool = False) -> int:
    inputs, everything = values.pop("inputs", None), values.pop("everything", False)
    files = {name: values.pop(name, None) for name in ("json", "html", "save")}
    options = Options(**given(values))
    targets = Targets(model, inputs, options, **files)
    with progress() as report_progress, open_job(model, inputs, options, report_progress) as job:
        targets.protect(job)
        report, evidence = analysis.compare(job, bisecting=bisecting)
        targets.write(report, evidence)
    comparison.show(Screen(), report, everything)
    return report.exit_code
