"""Arguments, results and errors as JSON. Decoding makes only the types that are listed here, and runs nothing."""

from __future__ import annotations

import dataclasses
import importlib
from enum import Enum
from typing import Any, Callable

from layerdiff.core.errors import (
    Absent,
    BackendError,
    DiskFull,
    Failure,
    InputError,
    LayerdiffError,
    RunFailure,
    Unavailable,
)

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
# By module. They are imported when one is met, since the far end must start without NumPy to say that it lacks it.
_RECORDS = {
    "Build": "layerdiff.core.build",
    **dict.fromkeys(("Feedback", "Greedy"), "layerdiff.data.feedback"),
    **dict.fromkeys(("Capture", "Step", "Loop", "Recount", "Reassign", "Instability"), "layerdiff.data.capture"),
}
_ERRORS = {each.__name__: each for each in (DiskFull, InputError, RunFailure, Absent, Unavailable, BackendError)}

Hook = Callable[[Any], Any]


def _refuse(value: Any) -> Any:
    raise TypeError(f"A {type(value).__name__} cannot cross a link.")


def encode(value: Any, other: Hook = _refuse) -> Any:
    """`other` gives JSON for a value of any other type. `decode` hands that to its own hook."""
    kind = type(value).__name__
    if kind in _RECORDS and isinstance(value, Enum):
        return {kind: value.value}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, list):
        return [encode(item, other) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item, other)] for key, item in value.items()]}
    if kind in _COLLECTIONS:
        return {kind: [encode(item, other) for item in value]}
    if kind in _RECORDS:
        return {kind: {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}}
    return {"other": other(value)}


def decode(value: Any, other: Hook = _refuse) -> Any:
    """Raises KeyError, TypeError or ValueError for what `encode` cannot have made."""
    if isinstance(value, list):
        return [decode(item, other) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "other":
        return other(content)
    if kind == "dict":
        return {decode(key): decode(item, other) for key, item in content}
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(item, other) for item in content)
    record = getattr(importlib.import_module(_RECORDS[kind]), kind)
    if issubclass(record, Enum):
        return record(content)
    return record(**{name: decode(item) for name, item in dict(content).items()})


def encode_error(error: LayerdiffError) -> list[Any]:
    kind = next((name for name, each in _ERRORS.items() if isinstance(error, each)), BackendError.__name__)
    if isinstance(error, RunFailure):
        return [kind, str(error), error.kind, error.words, error.sample]
    return [kind, *map(str, error.args)]


def decode_error(encoded: list[Any]) -> LayerdiffError:
    kind, *arguments = encoded
    if kind == RunFailure.__name__:
        message, failure, words, sample = arguments
        return RunFailure(str(message), Failure(failure), str(words), None if sample is None else int(sample))
    error: Callable[..., LayerdiffError] = _ERRORS[kind]
    return error(*map(str, arguments))
