"""How someone else runs a reproducer. Each recipe works in a folder that holds the three files named here."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from layerdiff.backends import reproduce
from layerdiff.core.options import Options
from layerdiff.core.report import Side
from layerdiff.core.text import command
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph.model import Model
from layerdiff.hosts.host import Host

MODEL, INPUTS, EXPECTED = "model.onnx", "inputs.json", "expected.json"
# Without torch, which Polygraphy would otherwise take seconds to import.
_POLYGRAPHY = (
    "import sys; sys.modules['torch'] = None; from layerdiff.backends import cuda; cuda.expose_runtime(); "
    "from polygraphy.tools._main import main; sys.exit(main())"
)
_SCRIPT, _RUNNER = "reproduce.py", "runner.py"


@dataclass(frozen=True)
class Reproduced:
    """A reproducer's model and its one sample, with the options of the run that it comes from."""

    model: Model
    inputs: Store
    options: Options


@dataclass(frozen=True)
class Expectation:
    """What a sound runtime does with a reproducer: it runs it and, if there is an `output`, gets that within `atol`."""

    of: Reproduced
    output: str | None = None
    atol: float = 0.0
    only_this_output: bool = False  # the model has others, and the failure does not need them


class Recipe(ABC):
    """A shell command for a bug report, and the means to see it fail."""

    converted_to: Precision | None = None  # the command has no flag for this format, so the model must be in it

    @property
    @abstractmethod
    def command(self) -> str: ...

    @property
    def files(self) -> Mapping[str, str]:
        """Further files that the command needs, with their text."""
        return {}

    @abstractmethod
    def fails(self, folder: Path, host: Host, timeout: float) -> bool:
        """Whether it was run there, and failed in the way that was meant and not for some other reason."""


def checking_flags(expectation: Expectation, choosing_outputs: str) -> tuple[list[str], list[str]]:
    """Polygraphy's: those that go with building, and those that go with running."""
    building, running = [], ["--load-inputs", INPUTS]
    if expectation.output is not None:
        running += ["--load-outputs", EXPECTED, "--atol", f"{expectation.atol:g}", "--rtol", "0"]
        if expectation.only_this_output:
            building += [choosing_outputs, expectation.output]
    return building, running


@dataclass(frozen=True)
class PolygraphyRecipe(Recipe):
    """Calls of Polygraphy alone, one after the other. `leaves` is a file that they write on the way."""

    steps: Sequence[Sequence[str]]
    environment: Mapping[str, str]
    leaves: str | None = None
    converted_to: Precision | None = None

    @property
    def lines(self) -> list[str]:
        return [command("polygraphy", *step, environment=self.environment) for step in self.steps]

    @property
    def command(self) -> str:
        return " && ".join(self.lines)

    def fails(self, folder: Path, host: Host, timeout: float) -> bool:
        try:
            result = host.run_python(
                [["-c", _POLYGRAPHY, *step] for step in self.steps], folder, timeout, self.environment
            )
            return result is not None and result.code != 0 and self._failed_as_meant(result.printed)
        finally:
            if self.leaves:
                (folder / self.leaves).unlink(missing_ok=True)

    def _failed_as_meant(self, log: str) -> bool:
        compared = "Comparing Output" in log
        if EXPECTED in self.steps[-1]:
            return compared
        return not compared and re.search(r"Activating|Configuring with|Could not parse", log) is not None


@dataclass(frozen=True)
class ScriptRecipe(Recipe):
    """A script that needs only the runtime and NumPy. `package` holds its runner.py, which takes these `settings`."""

    package: str
    settings: Sequence[str]
    expectation: Expectation
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def _arguments(self) -> list[str]:
        arguments = [_SCRIPT, *self.settings]
        if self.expectation.output is not None:
            arguments += [f"--output={self.expectation.output}", f"--atol={self.expectation.atol:g}"]
        return arguments

    @property
    def command(self) -> str:
        return command("python", *self._arguments, environment=self.environment)

    @property
    def files(self) -> Mapping[str, str]:
        homes = {_SCRIPT: "layerdiff.backends", _RUNNER: self.package}
        return {name: resources.files(home).joinpath(name).read_text(encoding="utf-8") for name, home in homes.items()}

    def fails(self, folder: Path, host: Host, timeout: float) -> bool:
        result = host.run_python([["-B", *self._arguments]], folder, timeout, self.environment)
        if result is None or not result.code:
            return False
        lines = result.printed.splitlines()
        if self.expectation.output is not None:
            return any(line.startswith(reproduce.WRONG) for line in lines)
        return reproduce.STARTED in lines and reproduce.RAN not in lines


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

    def fails(self, folder: Path, host: Host, timeout: float) -> bool:
        return False
