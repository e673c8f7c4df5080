"""The user's function, inside a worker."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from layerdiff.backends.samples import run_announced
from layerdiff.core.errors import InputError, LayerdiffError
from layerdiff.core.text import near_miss, quoted
from layerdiff.data.feedback import Feed, Feedback
from layerdiff.data.scripts import failure, run_file
from layerdiff.data.store import Store

_CONTRACT = (
    "It must take an ONNX file's path, and return a Polygraphy runner or a callable from a feed to named outputs."
)


@functools.lru_cache(maxsize=None)
def _function(source: bytes | tuple[Path, str]) -> Callable[[str], Any]:
    if isinstance(source, bytes):
        return pickle.loads(source)
    file, name = source
    sys.path.insert(0, str(file.parent))  # its neighbours may be imported as late as the first run
    defined = run_file(file, "candidate")
    if not callable(defined.get(name)):
        hint = near_miss(name, (each for each, value in defined.items() if callable(value))) or f" {_CONTRACT}"
        raise InputError(f'{file} has no function "{name}".{hint}')
    return defined[name]


def describe(source: bytes | tuple[Path, str]) -> None:
    function = _function(source)
    try:
        inspect.signature(function).bind("model.onnx")
    except ValueError:  # a compiled one has no signature
        pass
    except TypeError:
        raise InputError(
            f"The candidate cannot be called with one path. {_CONTRACT} A PyTorch module can only be the reference."
        ) from None


@contextlib.contextmanager
def _opened(function: Callable[[str], Any], path: Path) -> Iterator[Callable[[dict[str, Any]], Any]]:
    made = function(str(path))
    if hasattr(made, "activate") and hasattr(made, "infer"):
        with contextlib.nullcontext() if getattr(made, "is_active", False) else made:
            yield made.infer
    elif callable(made):
        yield made
    else:
        raise InputError(f"The candidate returned a {type(made).__name__}. {_CONTRACT}")


def _as_numpy(name: str, value: Any) -> Any:
    if hasattr(value, "detach"):  # PyTorch's, which NumPy takes neither from a GPU nor in BF16
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if value is None or isinstance(value, list):  # an optional, or a sequence
        return value
    array = np.asarray(value)
    if array.dtype.kind == "O" and not all(isinstance(each, (str, bytes)) for each in array.flat):
        raise InputError(f'The candidate gave "{name}" as a {type(value).__name__}. Return NumPy arrays.')
    return array


def _named(results: Any, outputs: Sequence[str], marks: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """By exact names only. A marked tensor that is left out goes unobserved."""
    if not isinstance(results, Mapping):
        raise InputError(f"The candidate gave its outputs as a {type(results).__name__}. Return a dict by their names.")
    if missing := [name for name in outputs if name not in results]:
        raise RuntimeError(
            f"It gave {quoted(map(str, results)) or 'nothing'}, and not {quoted(missing)}. "
            "It must run the file whose path it gets, and return each output under its name."
        )
    return ((name, _as_numpy(name, results[name])) for name in (*outputs, *marks) if name in results)


def run(
    source: bytes | tuple[Path, str],
    model: Path,
    takes: Sequence[str],
    outputs: Sequence[str],
    marks: Sequence[str],
    inputs: Path,
    target: Path,
    feedback: Feedback | None,
) -> None:
    """`takes` names the model's inputs. The function gets copies of them, which it may write to."""
    with _own_errors():
        stack = contextlib.ExitStack()
        infer = stack.enter_context(_opened(_function(source), model))

    def results(feed: Feed) -> Iterator[tuple[str, Any]]:
        with _own_errors():
            given = infer({name: np.array(feed[name]) for name in takes if name in feed})
        return _named(given, outputs, marks)

    with stack:
        run_announced(results, Store.open(inputs), target, feedback)


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """With the line of the user's code. It counts as a refusal of the model, as any runtime's error does."""
    try:
        yield
    except LayerdiffError:
        raise
    except (Exception, SystemExit) as error:
        raise RuntimeError(failure(error, "it failed", "The candidate")) from None
