"""The user's own Python files: running one, and saying where in it something failed."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from layerdiff.core.errors import InputError

_FRAME = re.compile(r'^ +File "(.+)", line (\d+).*\n(?:    .*\n)*', re.MULTILINE)
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent), "site-packages", "dist-packages")
_LIBRARY = re.compile("|".join(["^<frozen ", *(re.escape(folder + os.sep) for folder in _LIBRARIES)]))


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


class Script:
    """A file whose code runs as if it were a program of its own, a step at a time, without disturbing this one."""

    def __init__(self, path: Path) -> None:
        self._path, self._absolute, self._folder = path, path.absolute(), Path.cwd()
        # Under its own name, the worker processes that it starts can import it.
        self._module = types.ModuleType(f"layerdiff_script_{path.stem}" if path.stem in sys.modules else path.stem)
        self._module.__file__ = str(self._absolute)

    def load(self) -> Mapping[str, Any]:
        """The names that it defines. Call it while `running`."""
        exec(compile(self._absolute.read_bytes(), str(self._path), "exec", dont_inherit=True), vars(self._module))
        return vars(self._module)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Its neighbours come first among imports, it has no arguments, and it prints to standard error."""
        beside, arguments, folder = str(self._absolute.parent), sys.argv, Path.cwd()
        os.chdir(self._folder)
        sys.path.insert(0, beside)
        sys.argv = [str(self._path)]
        sys.modules[self._module.__name__] = self._module
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            sys.modules.pop(self._module.__name__, None)
            sys.argv, self._folder = arguments, Path.cwd()
            with contextlib.suppress(ValueError):
                sys.path.remove(beside)
            os.chdir(folder)


def failure(error: BaseException, what: str, default: str) -> str:
    """A message with the last line on the way to the error that is in no library, or else with `default`."""
    lines = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    words = words_of(error)
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno or 0))
    if quoted := list(_FRAME.finditer(words)):  # a worker process's error arrives with its traceback as text
        lines += [(frame[1], int(frame[2])) for frame in quoted]
        words = words[quoted[-1].end() :].strip()
    if isinstance(error, SystemExit):
        words = f"It exits with {error.code!r}. Let it run without arguments, and return when it is done."
    own = [(file, line) for file, line in lines if not _LIBRARY.search(file)]
    if not own:
        return f"{default}: {what}. {words}"
    file, line = own[-1]
    linecache.checkcache(file)
    return f"{file}, line {line}: {what}. {words}\n    {linecache.getline(file, line).strip()}".rstrip()


def place_of(path: Path, error: BaseException | None, default: int | None = None) -> str:
    """The file, with its last line on the way to the error."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    line = next((frame.lineno for frame in reversed(frames) if frame.filename == str(path)), default)
    return f"{path}, line {line}" if line else str(path)


def words_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
