"""How long work says what it is doing."""

from typing import Protocol


class Progress(Protocol):
    """Told what is being done now and, where that is known, how much of it is done."""

    def __call__(self, activity: str, done: int = 0, total: int = 0) -> None: ...


def silent(activity: str, done: int = 0, total: int = 0) -> None:
    """The progress of a caller who wants none."""
