"""The far end of a link. It imports no runtime, so it outlives their crashes, and it leaves nothing behind."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NoReturn

from layerdiff.core.errors import BackendError, InputError, LayerdiffError
from layerdiff.hosts import machine, values
from layerdiff.hosts.frames import PULSE_EVERY, Channel, blocks_of
from layerdiff.hosts.steps import StepRunner
from layerdiff.hosts.worker import Worker

_ABANDONED = 600.0  # seconds without a pulse, after which the link is gone. A command that is suspended may come back.
# If this process is killed outright, its end of a pipe closes. The pause lets its workers notice first.
_JANITOR = "import os, shutil, sys, time; os.read(0, 1); time.sleep(0.5); shutil.rmtree(sys.argv[1], True)"


class Server:
    """Answers one request at a time. Each public method is a kind of request, and its files lie under `folder`."""

    def __init__(self, channel: Channel, folder: Path) -> None:
        self._channel, self._folder = channel, folder
        self._workers: dict[int, Worker] = {}
        self._scripts = StepRunner()
        self._busy = False
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, str(folder)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def listen(self) -> None:
        """Until the link ends. Long work runs beside this loop, so that the end is noticed at once."""
        threading.Thread(target=self._keep_in_touch, daemon=True).start()
        while True:
            message = self._channel.receive()
            self._busy = True
            if message["request"] in ("call", "run_python", "fetch"):
                threading.Thread(target=self._answer, args=(message,), daemon=True).start()
            else:
                self._answer(message)

    def _keep_in_touch(self) -> None:
        def pulse() -> None:
            with contextlib.suppress(OSError):
                while True:
                    time.sleep(PULSE_EVERY)
                    if self._busy:
                        self._channel.pulse()

        threading.Thread(target=pulse, daemon=True).start()  # apart, since a dead link blocks it
        while time.monotonic() - self._channel.last_sign < _ABANDONED:
            time.sleep(PULSE_EVERY)
        self.leave()

    def _answer(self, message: dict[str, Any]) -> None:
        files: list[Path] = []
        try:
            result = getattr(self, message["request"])(**message["arguments"])
            if message["request"] == "fetch":
                files, result = result, [file.stat().st_size for file in result]
            answer = {"result": values.encode(result)}
        except LayerdiffError as error:
            answer = {"error": values.encode_error(error)}
        except EOFError:
            raise
        except Exception as error:
            full = InputError.for_full_disk(error) if isinstance(error, OSError) else None
            answer = {"error": values.encode_error(full or BackendError(f"{type(error).__name__}: {error}"))}
        self._busy = False
        try:
            self._channel.send(answer, _contents(files))
        except OSError:
            self.leave()

    def leave(self) -> NoReturn:
        try:
            for worker in list(self._workers.values()):
                worker.kill()
            self._scripts.kill()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._janitor.kill()
            self._janitor.wait()
        finally:
            os._exit(0)

    def ask(self, function: str, arguments: list[Any]) -> Any:
        return getattr(machine, function)(*arguments)

    def disk(self) -> tuple[str, int]:
        """Where its files go, and the bytes that are free there."""
        return str(self._folder.parent), shutil.disk_usage(self._folder).free

    def write(self, name: str, sent: list[list[int]], copied: list[list[Any]]) -> None:
        """Make a file of the bytes that follow, and of stretches of files that are here already."""
        blocks = ((at, self._channel.blocks(size)) for at, size in sent)
        incoming = (each for at, stretch in blocks for each in _placed(at, stretch))
        path = self._folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                _write_all(file, incoming)
                for at, size, source, start in copied:
                    with open(self._folder / source, "rb") as held:
                        _write_all(file, _placed(at, blocks_of(held, start, size)))
        finally:
            for _ in incoming:  # after an error too, or they would be read as the next request
                pass

    def remove(self, names: list[str]) -> None:
        for name in names:
            shutil.rmtree(self._folder / name, ignore_errors=True)

    def fetch(self, name: str) -> list[Path]:
        """A store's files: the index, and then the samples."""
        folder = self._folder / name
        samples = sorted(folder.glob("*.bin"), key=lambda file: int(file.stem))
        return [*folder.glob("*.jsonl"), *samples]

    def start(self, number: int, module: str, title: str, timeout: float, environment: dict[str, str]) -> None:
        self._workers[number] = Worker(module, title, timeout, environment)

    def stop(self, number: int) -> None:
        self._workers.pop(number).close()

    def call(self, number: int, function: str, arguments: Any) -> Any:
        return self._workers[number].call(function, **values.decode(arguments, self._unpacked))

    def log(self, number: int) -> str:
        return self._workers[number].log

    def _unpacked(self, cargo: dict[str, str]) -> Path | bytes:
        if "shared" in cargo:
            return Path(cargo["shared"])
        if "bytes" in cargo:
            return (self._folder / cargo["bytes"]).read_bytes()
        path = self._folder / cargo["path"]
        (self._folder / Path(cargo["path"]).parts[0]).mkdir(exist_ok=True)
        return path

    def run_python(self, steps: list[list[str]], name: str, timeout: float, environment: dict[str, str]) -> Any:
        return self._scripts.run(steps, self._folder / name, timeout, environment)


def _placed(at: int, blocks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    for block in blocks:
        yield at, block
        at += len(block)


def _write_all(file: BinaryIO, blocks: Iterator[tuple[int, bytes]]) -> None:
    for at, block in blocks:
        file.seek(at)
        file.write(block)


def _contents(files: list[Path]) -> Iterator[bytes]:
    for path in files:
        with open(path, "rb") as file:
            yield from blocks_of(file, 0, path.stat().st_size)


def serve(folder: str) -> None:
    """The link takes private copies of standard input and output, where nothing else can read or print."""
    channel = Channel(os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    temporary = Path(folder, "tmp")
    temporary.mkdir()
    # What a runtime leaves in its temporary folder goes with ours, and Polygraphy installs nothing.
    os.environ.update(TMPDIR=str(temporary), POLYGRAPHY_AUTOINSTALL_DEPS="0")
    server = Server(channel, Path(folder))
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: sys.exit())
    try:
        channel.send({"result": None})
        server.listen()
    finally:
        server.leave()
