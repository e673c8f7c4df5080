"""TensorRT or TensorRT-RTX, whichever is installed: building from a model, or loading an engine."""

import importlib.util
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from layerdiff.backends.base import Traits
from layerdiff.backends.worker import Worker
from layerdiff.core.errors import BackendError, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.report import Side
from layerdiff.data.files import existing
from layerdiff.data.layers import EngineLayer, read_layers
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.engine import onnx_names
from layerdiff.graph.model import Model
from layerdiff.graph.retype import narrow_formats, retype

INSTALL = "Install it with `pip install tensorrt`, or `pip install tensorrt-rtx`."
_RTX_SWITCH = "POLYGRAPHY_USE_TENSORRT_RTX"


class NoTensorRT(BackendError):
    """It is not installed, or has no GPU."""


def installed() -> str | None:
    """The module to use: the classic one, unless Polygraphy's switch asks for RTX."""
    order = ["tensorrt", "tensorrt_rtx"][:: -1 if os.environ.get(_RTX_SWITCH, "0") != "0" else 1]
    return next((name for name in order if importlib.util.find_spec(name)), None)


@dataclass
class EngineFacts:
    """What the last run was asked to find out about its engine."""

    layers: str | None = None
    latency: float | None = None
    times: dict[str, float] | None = None

    @property
    def described(self) -> list[EngineLayer]:
        return read_layers(json.loads(self.layers or "{}", strict=False), "The engine's description")


class TensorRT:
    name = "trt"

    def __init__(self, options: Options, scratch: Scratch, precision: str | None) -> None:
        module = installed()
        if module is None:
            raise NoTensorRT(f"TensorRT is not installed. {INSTALL} Without a GPU, use --candidate emulate.")
        self.options, self.scratch, self.precision = options, scratch, precision
        self.plugins = [str(existing(plugin, "plugin library").resolve()) for plugin in options.plugins]
        self.rtx = module == "tensorrt_rtx"
        environment = {_RTX_SWITCH: str(int(self.rtx))}
        if precision == "fp32":
            environment["NVIDIA_TF32_OVERRIDE"] = "0"  # RTX ignores the builder flag
        self._worker = Worker("layerdiff.backends.trt_worker", "TensorRT", options.timeout, environment)
        self.prepared = cache(self._prepare)
        self.last = EngineFacts()

    @cached_property
    def facts(self) -> dict[str, Any]:
        try:
            return self._worker.call("describe")
        except RunFailure as error:
            raise BackendError(f"TensorRT cannot be imported: {error.words}\nRun `layerdiff doctor`.") from None

    def traits(self) -> Traits:
        version, gpu = self.facts["version"], self.facts["gpu"]
        if gpu is None:
            raise NoTensorRT(
                "TensorRT is installed, but there is no NVIDIA GPU or driver. Run `layerdiff doctor`, "
                "or use --candidate emulate."
            )
        title = f"TensorRT{'-RTX' * self.rtx} {version} on {gpu['name']}"
        title += f", {self.precision.upper()}" if self.precision else ""
        formats = set() if self.precision == "fp32" else {"tf32", self.precision or "tf32"}
        side = Side(self.name, title, version, gpu["name"], self.precision)
        return Traits(side, gpu=True, formats=formats, memory=gpu["memory"], debug_tensors=self.facts["debug_tensors"])

    def markable(self, model: Model) -> list[str]:
        return mark.markable_in_tensorrt(model)

    def _prepare(self, model: Model) -> Model:
        """The graph that is built: retyped, where no builder flag does that."""
        if self.precision == "bf16" and self.facts["flags"] == ["fp16"]:
            raise BackendError(f"TensorRT {self.facts['version']} has no BF16. Upgrade it, or use --candidate emulate.")
        if self.precision in ("fp16", "bf16") and self.precision not in self.facts["flags"]:
            return retype(model, str(self.precision), self.scratch.new("retyped"))
        if self.precision in ("fp32", "tf32") and narrow_formats(model):
            return retype(model, "fp32", self.scratch.new("retyped"))
        return model

    def _settings(self, model: Model, marks: Sequence[str], switches: dict[str, Any]) -> dict[str, Any]:
        prepared, options = self.prepared(model), self.options
        marks = [name for name in marks if name in prepared.producer]
        return {
            "model": mark.mark(prepared, marks, typed=True).SerializeToString(),
            "folder": str(prepared.folder),
            "precision": self.precision if self.precision in ("fp32", *self.facts["flags"]) else None,
            "narrow": sorted(narrow_formats(prepared)),
            "quantized": any(node.op == "DequantizeLinear" for node in prepared.nodes),
            "shapes": {"min": options.min_shapes, "opt": options.opt_shapes, "max": options.max_shapes},
            "workspace": options.workspace,
            "plugins": self.plugins,
            "cache": None if switches.get("fresh") else str(self.scratch.path / "timing.cache"),
            "debug": bool(switches.get("debug")),
        }

    def run(self, model: Model, inputs: Store, marks: Sequence[str] = (), **switches: Any) -> Store:
        """Switches: `fresh` (no timing cache), `debug` (unfused tensors), and those that fill `last`."""
        TensorRT.traits(self)
        target = self.scratch.new("tensors")
        asked = {name: bool(switches.get(name)) for name in ("describe", "timed", "profiled")}
        debug = bool(switches.get("debug")) or self.name == "engine"
        asked["describe"] |= debug
        settings = self._settings(model, marks, switches)
        self.last = EngineFacts(**self._call("run", inputs=inputs.folder, target=target, **asked, **settings))
        store = Store.open(target)
        if not debug or all(name in model.outputs for name in store.names):
            return store
        names = onnx_names(model, self.last.described)
        # Outputs and hand-marked debug tensors carry their ONNX names already.
        renamed = {names[name]: name for name in store.names if name in names}
        renamed |= {
            name: name
            for name in store.names
            if name in model.outputs or (self.name == "engine" and name in model.producer)
        }
        samples = (
            ((name, store.get(source, sample)) for name, source in renamed.items()) for sample in range(len(store))
        )
        return Store.write(self.scratch.new("tensors"), samples)

    def _call(self, function: str, **arguments: Any) -> Any:
        return self._worker.call(function, **arguments)

    def load(self, model: Model) -> None:
        """Parse only, which needs no GPU in TensorRT-RTX."""
        self._worker.call("parse", model=model.proto.SerializeToString(), folder=str(model.folder))

    def close(self) -> None:
        self._worker.close()


class Engine(TensorRT):
    """An engine that is already built. It gives its outputs and debug tensors, whatever is asked for."""

    name = "engine"

    def __init__(self, path: Path, options: Options, scratch: Scratch, precision: str | None) -> None:
        super().__init__(options, scratch, None)  # an engine only runs under the TF32 override it was built with
        self.path, self.believed = path, precision

    def traits(self) -> Traits:
        built = super().traits().side
        side = Side(self.name, f"{self.path.name} in {built.title}", built.version, built.device, self.believed)
        layers = self.examine(profiled=False).described
        formats = {self.believed or "", *(layer.precision for layer in layers)} & {"tf32", "fp16", "bf16", "int8"}
        built_in = Counter(layer.precision for layer in layers if layer.role == "compute")
        return Traits(side, live=False, gpu=True, formats=formats, built_in=built_in)

    def _settings(self, model: Model, marks: Sequence[str], switches: dict[str, Any]) -> dict[str, Any]:
        return {"engine": str(self.path.resolve()), "plugins": self.plugins}

    def examine(self, profiled: bool) -> EngineFacts:
        super().traits()
        return EngineFacts(
            **self._call("examine", profiled=profiled, engine=str(self.path.resolve()), plugins=self.plugins)
        )

    def _call(self, function: str, **arguments: Any) -> Any:
        try:
            return super()._call(function, **arguments)
        except RunFailure as error:
            if "deserialize" not in error.words:
                raise
            raise BackendError(
                f"{self.path} does not load in {TensorRT.traits(self).side.title}. An engine runs only in the version, "
                "and on the kind of GPU, that built it, with its plugins (--plugins). Rebuild it here, or run it "
                f"where it was built: `layerdiff mark` prints how. TensorRT said:\n{error.words}"
            ) from None
