"""`openvino`: compiling a model for the CPU, in FP32 or BF16."""

from layerdiff.backends.base import Request, Runtime, Settings, Traits
from layerdiff.backends.cures import reinstall
from layerdiff.backends.recipes import Expectation, Recipe, ScriptRecipe
from layerdiff.core.answers import Component
from layerdiff.core.errors import Absent, InputError, Unavailable
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.model import Model
from layerdiff.hosts.cargo import ModelBytes, Results, samples_of, weights_of

_HINTS = {Precision.FP32: "f32", Precision.BF16: "bf16"}  # the values of INFERENCE_PRECISION_HINT
_PRECISIONS = {"f32": Precision.FP32, "bf16": Precision.BF16, "f16": Precision.FP16}
_RETURNABLE = ("float32", "float16", "bfloat16", "float64", "int32", "int64", "bool")


class OpenVINO(Runtime):
    """Left alone it computes as it ships: in BF16 or FP16 on a CPU that has instructions for one, and else in FP32."""

    label = "OpenVINO"
    reference_precision = Precision.FP32
    picks_own_formats = True
    carries_state = True
    runs_far = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.precision is not None and settings.precision not in _HINTS:
            raise InputError(
                f"OpenVINO is run in fp32 or bf16, and --precision is {settings.precision}. "
                "Give one of those, or use --candidate emulate."
            )
        if not self.host.has_module("openvino"):
            raise Absent(f"OpenVINO is not installed{self.host.where}.", "Install it with `pip install openvino`.")
        self._hint = _HINTS[settings.precision] if settings.precision else None
        self._worker = self.host.worker("layerdiff.backends.openvino.worker", "OpenVINO", settings.options.timeout)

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
            model=ModelBytes(mark.marked_bytes(model, request.marks, typed=False)),
            folder=weights_of(model),
            outputs=[*declared, *mark.new_outputs(model, request.marks)],
            hint=self._hint,
            inputs=samples_of(request.inputs),
            target=Results(target),
            feedback=request.feedback,
        )
        return Store.open(target)

    def self_test(self) -> None:
        self.run_trivial()

    def close(self) -> None:
        self._worker.close()

    @classmethod
    def recipe(cls, side: Side, expectation: Expectation) -> Recipe:
        settings = [f"--precision={_HINTS[side.precision]}"] if side.precision in _HINTS else []
        return ScriptRecipe("layerdiff.backends.openvino", settings, expectation)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        fix = reinstall(settings.host, "openvino")
        if not settings.host.has_module("openvino"):
            return [Component(settings.name, "not installed", False, fix)]
        return [cls.try_out(settings, fix)]
