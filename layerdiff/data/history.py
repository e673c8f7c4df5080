"""`.layerdiff/`: the runs made in this folder. A run appears, and goes, by one rename, so it is whole or absent."""

import contextlib
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from layerdiff.core.errors import InputError
from layerdiff.core.options import parse_size

FOLDER = Path(".layerdiff")
MOST_RUNS = 20
_BUDGET = "4G"
_RUN = re.compile(r"run-(\d+)-\w+")
_WORK = re.compile(r"work-(\w+)-(\d+)-\w+")
_ABANDONED_AFTER = 7 * 86400  # seconds; for work on another host, whose process cannot be asked
_ROOMY = 16 << 30  # bytes free; with this much, a larger temporary folder is not worth a copy of every tensor


def budget() -> int:
    return parse_size(os.environ.get("LAYERDIFF_DISK") or _BUDGET, "LAYERDIFF_DISK") or 0


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _work_name() -> str:
    return f"work-{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


def runs() -> list[Path]:
    """The oldest first."""
    try:
        found = [(int(match[1]), path) for path in FOLDER.iterdir() if (match := _RUN.fullmatch(path.name))]
    except OSError:
        return []
    return [path for _, path in sorted(found)]


def last() -> Path:
    if not (found := runs()):
        raise InputError(
            f"There is no saved run in {FOLDER.absolute()}. Start with `layerdiff run MODEL --inputs FILE`, "
            "or name a saved one with --run."
        )
    return found[-1]


def next_name() -> Path:
    """Numbered, as a clock can go back."""
    number = 1 + max((int(path.name.split("-")[1]) for path in runs()), default=0)
    return FOLDER / f"run-{number}-{uuid.uuid4().hex[:8]}"


@contextlib.contextmanager
def workplace() -> Iterator[Path | OSError]:
    """A folder of this process's own beside the runs, or why there can be none."""
    try:
        FOLDER.mkdir(exist_ok=True)
        if not (ignore := FOLDER / ".gitignore").exists() or not ignore.stat().st_size:
            ignore.write_text("*\n")
        _clear_abandoned()
        (folder := FOLDER.absolute() / _work_name()).mkdir()
    except OSError as error:
        yield error
        return
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def has_room(folder: Path) -> bool:
    """Whether tensors are as well off here, where keeping them costs no copy, as in the temporary folder."""
    return shutil.disk_usage(folder).free >= min(0.9 * shutil.disk_usage(tempfile.gettempdir()).free, _ROOMY)


def _clear_abandoned() -> None:
    for path in FOLDER.iterdir():
        with contextlib.suppress(OSError):
            if match := _WORK.fullmatch(path.name):
                old = time.time() - path.stat().st_mtime > _ABANDONED_AFTER
                abandoned = not psutil.pid_exists(int(match[2])) if match[1] == _host() else old
                if abandoned:
                    shutil.rmtree(path)


def prune() -> None:
    """The newest run always stays."""
    room = budget()
    for age, run in enumerate(reversed(runs())):
        with contextlib.suppress(OSError):  # another command may be pruning too
            room -= sum(path.stat().st_size for path in run.rglob("*"))
            if age and (room < 0 or age >= MOST_RUNS):
                shutil.rmtree(run.rename(FOLDER / _work_name()))
