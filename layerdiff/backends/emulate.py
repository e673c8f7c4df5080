"""TF32, FP16 and BF16 with real rounding, on the CPU."""

from layerdiff.backends.base import Traits
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.core.options import Options
from layerdiff.core.report import Side
from layerdiff.data.scratch import Scratch
from layerdiff.graph.emulate import round_for_real, round_products
from layerdiff.graph.model import Model
from layerdiff.graph.retype import narrow_formats, retype


def emulated(model: Model, precision: str | None, scratch: Scratch) -> Model:
    """A graph that an FP32 runtime turns into `precision`. With none, the model's own types decide, and TF32."""
    if precision in ("fp16", "bf16") or (precision == "fp32" and narrow_formats(model)):
        model = retype(model, str(precision), scratch.new("retyped"))
    if precision in (None, "tf32"):
        model = round_products(model)
    return round_for_real(model) if narrow_formats(model) else model


class Emulator(OnnxRuntime):
    def __init__(self, options: Options, scratch: Scratch, precision: str | None) -> None:
        super().__init__("ort:plain", options, scratch)
        self.name, self.target = "emulate", precision
        self._converting = True

    def as_typed(self, precision: str) -> None:
        """From now on, models are already converted to `precision`, and their FP32 is FP32."""
        self.target, self._converting = precision, False

    def traits(self) -> Traits:
        version, precision = super().traits().side.version, self.target or "tf32"
        side = Side(self.name, f"{precision.upper()} emulated on the CPU", version, "CPU", precision)
        return Traits(side, formats={precision} - {"fp32"})

    def _prepare(self, model: Model) -> Model:
        return emulated(model, self.target, self.scratch) if self._converting else round_for_real(model)
