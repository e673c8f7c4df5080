"""Progress on standard error: a live line in a terminal, and an occasional plain one elsewhere."""

import contextlib
import math
import time
from collections.abc import Iterator

from layerdiff.core.progress import Progress
from layerdiff.views.screen import errors

_QUIET = 10.0  # seconds between lines in a log
_SETTLED = 3.0  # seconds of an activity, before which its pace says little


class Pace:
    """How long the present activity will still take, if it goes on as it has."""

    def __init__(self) -> None:
        self._activity, self._done, self._began = "", 0, 0.0

    def seconds_left(self, activity: str, done: int, total: int, now: float) -> float | None:
        if activity != self._activity or done < self._done:
            self._activity, self._done, self._began = activity, done, now
        if now - self._began < _SETTLED or not self._done < done < total:
            return None
        return (now - self._began) * (total - done) / (done - self._done)


def _roughly(seconds: float) -> str:
    return f"about {math.ceil(seconds / 60)} min" if seconds > 90 else f"about {5 * math.ceil(seconds / 5)} s"


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    screen = errors()
    status = screen.console.status("") if screen.console.is_interactive else None
    last, shown, pace = time.monotonic(), "", Pace()

    def report(activity: str, done: int = 0, total: int = 0) -> None:
        nonlocal last, shown
        waited, left = time.monotonic() - last, pace.seconds_left(activity, done, total, time.monotonic())
        if waited > _QUIET or (status and (activity != shown or waited > 0.1)):
            last, shown = time.monotonic(), activity
            text = f"{activity} {done:,}/{total:,}" if total else activity
            text += "" if left is None else f", {_roughly(left)} left"
            if status:
                status.update(screen.text(text))
            else:
                screen.line(text)

    with status or contextlib.nullcontext():
        yield report
