"""`emulate`: unoptimized ONNX Runtime on a graph that spells each rounding out."""

from layerdiff.backends.base import Traits
from layerdiff.backends.ort.passes import LEVELS
from layerdiff.backends.ort.runtime import OnnxRuntime
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import Precision
from layerdiff.graph.emulate import emulated, round_for_real
from layerdiff.graph.model import Model


class Emulator(OnnxRuntime):
    """Shows what rounding to nearest costs, and nothing of any GPU's kernels. Left alone it emulates TF32."""

    label = "The emulator"
    level = LEVELS[0]
    reference_precision = Precision.FP32
    honours_types = True

    def describe(self) -> Traits:
        precision = self.settings.converted_to or self.settings.precision or Precision.TF32
        title = f"{precision.upper()} emulated on the CPU"
        side = Side(self.settings.name, title, self._side().version, "CPU", precision)
        formats = frozenset() if self.settings.converted_to else frozenset({precision} - {Precision.FP32})
        return Traits(side, formats, rounds_once=True, oracle_kernels=True)

    def prepare(self, model: Model) -> Model:
        if self.settings.converted_to:  # what is FP32 in such a model was meant to be, and is not made TF32
            return round_for_real(model)
        return emulated(model, self.settings.precision, self.settings.scratch.new("retyped"))
