"""What `run`, `bisect` and `demo` share: one comparison, from arguments to the screen."""

from typing import Any

from layerdiff.cli.shared import given
from layerdiff.commands import compare as flow
from layerdiff.core.options import Options
from layerdiff.views import comparison
from layerdiff.views.progress import progress
from layerdiff.views.screen import Screen


def compare(model: str, values: dict[str, Any], *, bisecting: bool = False, screen: Screen | None = None) -> int:
    inputs, everything = values.pop("inputs", None), values.pop("everything", False)
    targets = {name: values.pop(name, None) for name in flow.FILES}
    options = Options(**given(values))
    with progress() as say:
        report = flow.compare(model, inputs, options, targets, bisecting=bisecting, progress=say, keeping=True)
    comparison.show(screen or Screen(), report, everything)
    return report.exit_code
