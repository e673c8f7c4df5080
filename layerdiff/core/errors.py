"""Errors that a user can act on. Each message names the cause and the fix."""

import errno

from layerdiff.core.vocabulary import Word


class LayerdiffError(Exception):
    """Base of every error that layerdiff raises on purpose."""

    exit_code = 2


class InputError(LayerdiffError):
    """A file or an option cannot be used as given."""

    @classmethod
    def for_full_disk(cls, error: OSError) -> "InputError | None":
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return None
        return cls(f"The tensors do not fit on the disk ({error.strerror}). Free some room, or use fewer samples.")


class BackendError(LayerdiffError):
    """A runtime is missing, or it failed."""

    exit_code = 3


class Failure(Word):
    """How a run went wrong."""

    REFUSED = "refused"
    CRASHED = "crashed"
    HUNG = "hung"


class RunFailure(BackendError):
    """A runtime that is present refused a model, crashed on it or hung. `words` are its own last ones."""

    def __init__(self, message: str, kind: Failure = Failure.REFUSED, words: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.words = words
