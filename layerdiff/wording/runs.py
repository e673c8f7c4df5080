"""Notes on keeping a run, and on looking at a kept one."""

from collections.abc import Sequence
from pathlib import Path

from layerdiff.core.text import dims
from layerdiff.judge.judgement import Reason
from layerdiff.wording.phrases import because

WEIGHTS_GONE = "The model's weight files are gone or changed, so no node can be replayed."
NOT_KEPT = "Its tensors were not kept; --save keeps all."
SOUND_WHEN_MARKED = (
    "These figures are of the marked run, which is right. None of them shows the fault of the unmarked model."
)
NOT_OBSERVED = "It was not observed, and was judged with the nodes after it."


def file_changed(path: str) -> str:
    return f"{path} has changed since this run, which shows it as it was."


def not_replayed(reason: Reason) -> str:
    return f"It cannot be replayed, because {because(reason)}."


def wrong_shape(actual: Sequence[int], expected: Sequence[int]) -> str:
    return f"Its shape is {dims(actual)}, where {dims(expected)} belongs."


def not_saved(folder: Path, error: OSError) -> str:
    return f"This run could not be saved in {folder}: {error.strerror}."


def not_in_history(folder: Path, error: OSError) -> str:
    return (
        f"This run could not be kept in {folder} ({error.strerror}), so `show`, `triage` and a bare "
        "`bisect` do not know it."
    )


def exported_to(path: str) -> str:
    return f"Its tensors are in {path}."


def page_is(path: str) -> str:
    return f"The page is {path}."
