"""`openvino`: compiling a model for the CPU, in FP32 or BF16."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from layerdiff.backends.base import Request, Runtime, Settings, Traits
from layerdiff.backends.recipes import Expectation, Recipe, run_python
from layerdiff.backends.worker import Worker
from layerdiff.core.answers import Component
from layerdiff.core.errors import Absent, InputError, Unavailable
from layerdiff.core.report import Side
from layerdiff.core.text import command
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.model import Model

_HINTS = {Precision.FP32: "f32", Precision.BF16: "bf16"}  # the values of INFERENCE_PRECISION_HINT
_PRECISIONS = {"f32": Precision.FP32, "bf16": Precision.BF16, "f16": Precision.FP16}
_RETURNABLE = ("float32", "float16", "bfloat16", "float64", "int32", "int64", "bool")
_SCRIPT = "reproduce.py"


class OpenVINO(Runtime):
    """Left alone it computes as it ships: in BF16 or FP16 on a CPU that has instructions for one, and else in FP32."""

    label = "OpenVINO"
    reference_precision = Precision.FP32
    picks_own_formats = True
    carries_state = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.precision is not None and settings.precision not in _HINTS:
            raise InputError(
                f"OpenVINO is run in fp32 or bf16, and --precision is {settings.precision}. "
                "Give one of those, or use --candidate emulate."
            )
        if not importlib.util.find_spec("openvino"):
            raise Absent("OpenVINO is not installed.", "Install it with `pip install openvino`.")
        self._hint = _HINTS[settings.precision] if settings.precision else None
        self._worker = Worker("layerdiff.backends.openvino.worker", "OpenVINO", settings.options.timeout)

    def describe(self) -> Traits:
        facts, asked = self._worker.describe(), self.settings.precision
        if asked is Precision.BF16 and not facts["has_bf16"]:
            raise Unavailable(
                f"OpenVINO has no BF16 kernels for {facts['device']}, and would compute in another precision.",
                "Use a CPU with AVX-512, or --candidate emulate.",
            )
        precision = asked or _PRECISIONS[facts["default"]]
        title = f"OpenVINO {facts['version']} CPU, {precision.upper()}"
        side = Side(self.settings.name, title, facts["version"], facts["device"], asked)
        return Traits(side, frozenset({precision} - {Precision.FP32}), recomputes=True)

    def caveats(self, model: Model) -> list[str]:
        if self.settings.precision is not None:
            return []
        return [
            f"On this CPU, OpenVINO computes in {precision.upper()} by default. --precision fp32 turns that off."
            for precision in self.traits.formats
        ]

    def markable(self, model: Model) -> list[str]:
        """It holds int64 in 32 bits, so a marked constant such as a Slice's open end would look wrong."""
        return mark.markable_in_compiler(model, _RETURNABLE)

    def run(self, request: Request) -> Store:
        _ = self.traits  # a CPU without BF16 is told apart from a refused model
        model, target = request.model, self.settings.scratch.new("tensors")
        declared = [value.name for value in model.proto.graph.output]
        self._worker.call(
            "run",
            model=mark.marked_bytes(model, request.marks, typed=False),
            folder=str(model.folder),
            outputs=[*declared, *mark.new_outputs(model, request.marks)],
            hint=self._hint,
            inputs=request.inputs.folder,
            target=target,
            feedback=request.feedback,
        )
        return Store.open(target)

    def close(self) -> None:
        self._worker.close()

    @classmethod
    def recipe(cls, side: Side, expectation: Expectation) -> Recipe:
        return ScriptRecipe(_HINTS.get(side.precision) if side.precision else None, expectation)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        if not importlib.util.find_spec("openvino"):
            return [Component(settings.name, "not installed", False, "pip install openvino")]
        return [cls.try_out(settings, "pip install --force-reinstall openvino")]


@dataclass(frozen=True)
class ScriptRecipe(Recipe):
    """Polygraphy has no runner for OpenVINO, so the reproducer gets a script that needs only that and NumPy."""

    hint: str | None
    expectation: Expectation

    @property
    def _arguments(self) -> list[str]:
        arguments = [_SCRIPT, f"--precision={self.hint}"] if self.hint else [_SCRIPT]
        if self.expectation.output is not None:
            arguments += [f"--output={self.expectation.output}", f"--atol={self.expectation.atol:g}"]
        return arguments

    @property
    def command(self) -> str:
        return command("python", *self._arguments)

    @property
    def files(self) -> Mapping[str, str]:
        return {_SCRIPT: resources.files(__package__).joinpath(_SCRIPT).read_text(encoding="utf-8")}

    def fails(self, folder: Path, timeout: float) -> bool:
        result = run_python(["-u", *self._arguments], folder, timeout)
        if result is None or not result.returncode:
            return False
        lines = result.stdout.splitlines()
        if self.expectation.output is not None:
            return any(line.startswith(b"WRONG") for line in lines)
        return b"Compiling and running" in lines and b"It ran" not in lines
