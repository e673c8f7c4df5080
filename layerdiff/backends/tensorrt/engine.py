"""An engine that is built already."""

from collections import Counter
from pathlib import Path
from typing import Any

from layerdiff.backends.base import Settings, Traits
from layerdiff.backends.capabilities import EngineFacts, PrebuiltEngine
from layerdiff.backends.tensorrt.library import Library
from layerdiff.backends.tensorrt.markable import RETURNABLE
from layerdiff.backends.tensorrt.unfused import under_onnx_names
from layerdiff.core.errors import BackendError, RunFailure
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import COARSE_FLOATS, LayerRole, Precision
from layerdiff.data.calibration import read_scales
from layerdiff.data.feedback import Feedback
from layerdiff.data.store import Store
from layerdiff.graph.engine import step_at_edge
from layerdiff.graph.float_types import format_of
from layerdiff.graph.mark import markable_in_compiler
from layerdiff.graph.model import Model
from layerdiff.hosts.cargo import Results, one_file, samples_of


class Engine(PrebuiltEngine):
    """It gives its outputs, and the debug tensors that it was built with."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path, self._settings, self.host = path, settings, settings.host
        # An engine only runs under the TF32 override that it was built with, so none is set.
        self._library = Library(settings, tf32=True)

    def describe(self) -> Traits:
        library, believed = self._library, self._settings.precision
        title = f"{self._path.name} in {library.title}"
        layers = self.examine(timed=False).layers
        command = self._settings.options.trtexec
        seen = {believed, *(command.build.precisions if command else ()), *(layer.precision for layer in layers)}
        return Traits(
            Side(self._settings.name, title, library.version, library.gpu()["name"], believed),
            frozenset(each for each in (*COARSE_FLOATS, Precision.INT8) if each in seen),
            gpu=True,
            tf32_default_of="TensorRT",
            layer_precisions=Counter(layer.precision for layer in layers if layer.role is LayerRole.COMPUTE),
        )

    def tensors(self, model: Model, inputs: Store) -> Store:
        return self.tensors_in_steps(model, inputs, None)

    def tensors_in_steps(self, model: Model, inputs: Store, feedback: Feedback | None) -> Store:
        scratch = self._settings.scratch
        target = scratch.new("tensors")
        files = {"inputs": samples_of(inputs), "target": Results(target)}
        measures = {"describe": True, "timed": False, "profiled": False}
        facts = self._measure("run", feedback=feedback, scales=self._scales(model), **measures, **files)
        by_hand = {*model.outputs, *model.producer}  # debug tensors that were marked by hand keep their ONNX names
        return under_onnx_names(model, Store.open(target), facts.layers, by_hand, scratch.new("tensors"))

    def _scales(self, model: Model) -> dict[str, float | None]:
        """For each float input and output, the step that it has if the engine holds it as INT8."""
        cache = self._settings.options.calibration_cache
        calibrated = read_scales(cache) if cache else {}
        edge = [name for name in (*(spec.name for spec in model.inputs), *model.outputs) if format_of(model, name)]
        return {name: calibrated.get(name) or step_at_edge(model, name) for name in edge}

    def markable(self, model: Model) -> list[str]:
        return markable_in_compiler(model, RETURNABLE)

    def is_as_shipped(self, model: Model, store: Store) -> bool:
        return True

    def examine(self, *, timed: bool) -> EngineFacts:
        return self._measure("examine", profiled=timed)

    def _measure(self, function: str, **arguments: Any) -> EngineFacts:
        try:
            return self._library.measure(function, engine=one_file(self._path.resolve()), **arguments)
        except RunFailure as error:
            if "deserialize" not in error.words:
                raise
            raise BackendError(
                f"{self._path} does not load in {self._library.title}. An engine runs only in the version, "
                "and on the kind of GPU, that built it, with its plugins (--plugins). Rebuild it here, or run it "
                f"where it was built, with --candidate-python. TensorRT said:\n{error.words}"
            ) from None

    def close(self) -> None:
        self._library.worker.close()
