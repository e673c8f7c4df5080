"""The user's own Python files: running one, and saying where in it something failed."""

import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerdiff.core.errors import InputError


def run_file(path: Path, what: str) -> Mapping[str, Any]:
    """The names that it defines. `what` is what a message calls it, such as "--ops file"."""
    if not path.is_file():
        raise InputError(f"The {what} {path} is no regular file. Name a file.")
    module = types.ModuleType(f"layerdiff_script_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    beside = str(path.absolute().parent)
    sys.path.append(beside)  # so that it can import its neighbours
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        line = error.lineno if isinstance(error, SyntaxError) and error.filename == str(path) else None
        raise InputError(f"{place_of(path, error, line)}: this {what} does not load. {words_of(error)}") from None
    finally:
        sys.path.remove(beside)
    return vars(module)


def place_of(path: Path, error: BaseException | None, default: int | None = None) -> str:
    """The file, with its last line on the way to the error."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    line = next((frame.lineno for frame in reversed(frames) if frame.filename == str(path)), default)
    return f"{path}, line {line}" if line else str(path)


def words_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
