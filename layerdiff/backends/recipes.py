"""How someone else runs a reproducer. Each recipe works in a folder that holds the three files named here."""

import os
import re
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerdiff.core.report import Side
from layerdiff.core.text import command

MODEL, INPUTS, EXPECTED = "model.onnx", "inputs.json", "expected.json"
# Without torch, which Polygraphy would otherwise take seconds to import.
_POLYGRAPHY = "import sys; sys.modules['torch'] = None; from polygraphy.tools._main import main; sys.exit(main())"


@dataclass(frozen=True)
class Expectation:
    """What a sound runtime does with a reproducer: it runs it and, if there is an `output`, gets that within `atol`."""

    output: str | None = None
    atol: float = 0.0
    only_this_output: bool = False  # the model has others, and the failure does not need them
    typed: bool = False  # the model's own types set its precision


class Recipe(ABC):
    """A shell command for a bug report, and the means to see it fail."""

    @property
    @abstractmethod
    def command(self) -> str: ...

    @property
    def files(self) -> Mapping[str, str]:
        """Further files that the command needs, with their text."""
        return {}

    @abstractmethod
    def fails(self, folder: Path, timeout: float) -> bool:
        """Whether it was run there, and failed in the way that was meant and not for some other reason."""


def run_python(
    arguments: Sequence[str], folder: Path, timeout: float, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes] | None:
    """In a new interpreter that finds what this one does. None if it does not end in time."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return None


def polygraphy_flags(expectation: Expectation) -> tuple[list[str], list[str]]:
    """Those that go with building, and those that go with running."""
    building, running = [], ["--load-inputs", INPUTS]
    if expectation.output is not None:
        running += ["--load-outputs", EXPECTED, "--atol", f"{expectation.atol:g}", "--rtol", "0"]
        if expectation.only_this_output:
            building += ["--onnx-outputs", expectation.output]
    return building, running


@dataclass(frozen=True)
class PolygraphyRecipe(Recipe):
    """Calls of Polygraphy alone, one after the other. `leaves` is a file that they write on the way."""

    steps: Sequence[Sequence[str]]
    environment: Mapping[str, str]
    leaves: str | None = None

    @property
    def lines(self) -> list[str]:
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        return [command(*settings, "polygraphy", *step) for step in self.steps]

    @property
    def command(self) -> str:
        return " && ".join(self.lines)

    def fails(self, folder: Path, timeout: float) -> bool:
        try:
            for step in self.steps:
                result = run_python(["-c", _POLYGRAPHY, *step], folder, timeout, self.environment)
                if result is None:
                    return False
                if result.returncode:
                    return self._failed_as_meant(result.stdout)
            return False
        finally:
            if self.leaves:
                (folder / self.leaves).unlink(missing_ok=True)

    def _failed_as_meant(self, log: bytes) -> bool:
        compared = b"Comparing Output" in log
        if EXPECTED in self.steps[-1]:
            return compared
        return not compared and re.search(rb"Activating|Configuring with|Could not parse", log) is not None


@dataclass(frozen=True)
class LayerdiffRecipe(Recipe):
    """For a runtime with no recipe of its own. Only a tool besides layerdiff can bear it out, so it is never run."""

    side: Side
    expectation: Expectation

    @property
    def command(self) -> str:
        words = ["layerdiff", "run", MODEL, "--inputs", INPUTS, "--candidate", self.side.backend]
        if self.side.precision:
            words += ["--precision", self.side.precision]
        if self.expectation.output is not None:
            words += ["--reference", EXPECTED, "--atol", f"{self.expectation.atol:g}", "--rtol", "0"]
        return command(*words)

    def fails(self, folder: Path, timeout: float) -> bool:
        return False
