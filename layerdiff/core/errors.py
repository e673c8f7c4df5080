"""Errors that a user can act on. Each message names the cause and the fix."""

from __future__ import annotations

import errno

from layerdiff.core.vocabulary import Word


class LayerdiffError(Exception):
    """Base of every error that layerdiff raises on purpose."""

    exit_code = 2


class InputError(LayerdiffError):
    """A file or an option cannot be used as given."""

    @classmethod
    def for_full_disk(cls, error: OSError) -> InputError | None:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return None
        return DiskFull(str(error.strerror))


class DiskFull(InputError):
    """There is no room for a run's files."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"The tensors do not fit on the disk ({self.cause}). Free some room, or use fewer samples."


class BackendError(LayerdiffError):
    """A runtime is missing, or it failed."""

    exit_code = 3


class Unavailable(BackendError):
    """A runtime cannot start, whatever the model. `words` are its own."""

    def __init__(self, problem: str, advice: str, words: str = "") -> None:
        super().__init__(problem, advice, words)  # so that it can be pickled out of a worker
        self.problem, self.advice, self.words = problem, advice, words

    def __str__(self) -> str:
        return f"{self.problem} {self.words}\n{self.advice}" if self.words else f"{self.problem} {self.advice}"


class Absent(Unavailable):
    """A runtime is not installed, or its device is not there."""


class LinkError(BackendError):
    """A far interpreter cannot be reached, or no longer. That says nothing of a model or a runtime."""


class Failure(Word):
    """How a run went wrong."""

    REFUSED = "refused"
    CRASHED = "crashed"
    HUNG = "hung"


class RunFailure(BackendError):
    """A runtime that is present refused a model, crashed on it or hung. `words` are its own last ones.

    `sample` is the one that it was at, among those of its request, if that is known.
    """

    def __init__(
        self, message: str, kind: Failure = Failure.REFUSED, words: str = "", sample: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.words = words
        self.sample = sample
