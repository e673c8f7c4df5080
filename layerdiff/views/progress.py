"""Progress on standard error: a live line in a terminal, and an occasional plain one elsewhere."""

import contextlib
import time
from collections.abc import Iterator

from layerdiff.core.progress import Progress
from layerdiff.views.screen import errors

_QUIET = 10.0  # seconds between lines in a log


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    screen = errors()
    status = screen.console.status("") if screen.console.is_interactive else None
    last, shown = time.monotonic(), ""

    def report(activity: str, done: int = 0, total: int = 0) -> None:
        nonlocal last, shown
        waited = time.monotonic() - last
        if waited > _QUIET or (status and (activity != shown or waited > 0.1)):
            last, shown = time.monotonic(), activity
            text = f"{activity} {done:,}/{total:,}" if total else activity
            if status:
                status.update(screen.text(text))
            else:
                screen.line(text)

    with status or contextlib.nullcontext():
        yield report
