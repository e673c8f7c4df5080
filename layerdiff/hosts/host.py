"""What backends ask of the interpreter that their runtime lives in, and the answers of this one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from layerdiff.core.report import Interpreter
from layerdiff.data.files import existing
from layerdiff.hosts import machine
from layerdiff.hosts.cargo import Cargo, one_file
from layerdiff.hosts.steps import StepRunner
from layerdiff.hosts.worker import Worker

Steps = Sequence[Sequence[str]]  # for each, the arguments of a new interpreter


class Package(NamedTuple):
    """An installed distribution, and the folder of packages that holds it."""

    name: str
    version: str
    folder: str


@dataclass(frozen=True)
class Machine:
    """An interpreter, and what it runs on."""

    name: str
    platform: str
    python: str
    executable: str
    memory: int | None  # bytes that were free when it was first asked
    is_jetson: bool
    made_by_uv: bool
    packages: Sequence[Package]  # in the order of the import path

    def version_of(self, package: str) -> str | None:
        return next((each.version for each in self.packages if each.name == package), None)


class Calls(Protocol):
    """A worker, wherever it runs. `worker.Worker` says what the methods do. An argument may be `Cargo`."""

    @property
    def log(self) -> str: ...

    def call(self, function: str, **arguments: Any) -> Any: ...

    def describe(self, **arguments: Any) -> Any: ...

    def close(self) -> None: ...


class Finished(NamedTuple):
    """How a script ended."""

    code: int
    printed: str


class Host(ABC):
    """An interpreter in which workers run. `where` and `doctor` are for messages."""

    is_far = False
    where = ""  # such as " in `ssh jetson python3`"
    doctor = "layerdiff doctor"

    @abstractmethod
    def ask(self, function: str, *arguments: Any) -> Any:
        """The answer there of one of the functions in `machine.py`."""

    @abstractmethod
    def worker(self, module: str, title: str, timeout: float, environment: Mapping[str, str] | None = None) -> Calls:
        """It starts at once. For a far host, the module must be one that runs in Python 3.8."""

    @abstractmethod
    def run_python(self, steps: Steps, folder: Path, timeout: float, environment: Mapping[str, str]) -> Finished | None:
        """Among the files of this folder, up to the first step that fails. None if one does not end in time."""

    @abstractmethod
    def file(self, path: Any, what: str) -> Cargo:
        """A file that the user named for its runtime. Raises InputError if there is none."""

    @functools.cached_property
    def machine(self) -> Machine:
        facts = self.ask("describe")
        return Machine(**{**facts, "packages": [Package(*each) for each in facts["packages"]]})

    @property
    def interpreter(self) -> Interpreter | None:
        """For a report, which says nothing of this one."""
        return Interpreter(self.machine.python, self.machine.name, self.machine.platform) if self.is_far else None

    def titled(self, runtime: str) -> str:
        """A runtime's title, with where it runs if that is not here."""
        return f"{runtime} (Python {self.machine.python} on {self.machine.name})" if self.is_far else runtime

    def has_module(self, name: str) -> bool:
        return bool(self.ask("has_module", name))

    def close(self) -> None:  # noqa: B027
        """End its link, if it has one."""


class LocalWorker(Worker):
    """It reads and writes our files where they lie."""

    def call(self, function: str, **arguments: Any) -> Any:
        return super().call(function, **unpacked(arguments))


def unpacked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As a function in this interpreter takes them."""
    return {name: _unpacked(value) for name, value in arguments.items()}


def _unpacked(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_unpacked, value))
    return value.here() if isinstance(value, Cargo) else value


class ThisHost(Host):
    """The interpreter that layerdiff itself runs in."""

    def ask(self, function: str, *arguments: Any) -> Any:
        return getattr(machine, function)(*arguments)

    def worker(self, module: str, title: str, timeout: float, environment: Mapping[str, str] | None = None) -> Calls:
        return LocalWorker(module, title, timeout, environment)

    def run_python(self, steps: Steps, folder: Path, timeout: float, environment: Mapping[str, str]) -> Finished | None:
        result = StepRunner().run(steps, folder, timeout, environment)
        return result and Finished(*result)

    def file(self, path: Any, what: str) -> Cargo:
        return one_file(existing(path, what).resolve())
