"""`trt`: building an engine from a model, and running it."""

import contextlib
from pathlib import Path

from layerdiff.backends.base import Request, Settings, Traits
from layerdiff.backends.capabilities import DefaultsToTF32, EngineBuilder, EngineRun, Loader, Measures, PrebuiltEngine
from layerdiff.backends.recipes import MODEL, Expectation, Recipe, polygraphy_flags
from layerdiff.backends.survey import NEEDS_A_GPU
from layerdiff.backends.tensorrt import installation
from layerdiff.backends.tensorrt.commands import polygraphy_recipe
from layerdiff.backends.tensorrt.engine import Engine
from layerdiff.backends.tensorrt.library import RTX_TITLE, Library, installed
from layerdiff.backends.tensorrt.markable import RETURNABLE
from layerdiff.backends.tensorrt.unfused import under_onnx_names
from layerdiff.core.answers import Component
from layerdiff.core.errors import BackendError, Unavailable
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data.files import head
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.graph.retype import retype
from layerdiff.hosts.cargo import ModelBytes, Results, Spare, samples_of, weights_of


class TensorRT(EngineBuilder, Loader, DefaultsToTF32):
    """TF32 is on unless FP32 is asked for, as it is where the model ships."""

    label = "TensorRT"
    reference_precision = Precision.FP32
    honours_types = True
    carries_state = True
    runs_far = True
    quantizes_symmetrically = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._library = Library(settings, tf32=settings.precision is not Precision.FP32)

    def describe(self) -> Traits:
        library, precision = self._library, self.settings.precision
        title = library.title
        if precision:
            title += ", TF32 off" if self.settings.converted_to else f", {precision.upper()}"
        formats = set() if precision is Precision.FP32 else {Precision.TF32, precision or Precision.TF32}
        return Traits(
            Side(self.settings.name, title, library.version, library.gpu()["name"], precision),
            frozenset(formats),
            gpu=True,
            memory=library.gpu()["memory"],
            tf32_default_of=self.label,
        )

    @property
    def tf32_switch(self) -> str:
        return "NVIDIA_TF32_OVERRIDE=0" if self._library.facts["rtx"] else "--noTF32"  # RTX ignores the builder's flag

    def markable(self, model: Model) -> list[str]:
        return mark.markable_in_compiler(model, RETURNABLE)

    def prepare(self, model: Model) -> Model:
        """Retyped, where no builder flag does that."""
        precision, flags = self.settings.precision, self._library.facts["flags"]
        if self.settings.converted_to:
            return model
        if precision is Precision.BF16 and flags == [Precision.FP16]:
            raise BackendError(f"TensorRT {self._library.version} has no BF16. Upgrade it, or use --candidate emulate.")
        if precision in SIXTEEN_BIT and precision not in flags:
            return retype(model, precision, self.settings.scratch.new("retyped"))
        if precision in (Precision.FP32, Precision.TF32) and narrow_formats(model):
            return retype(model, Precision.FP32, self.settings.scratch.new("retyped"))
        return model

    def _build_and_run(self, request: Request, measures: Measures, *, unfused: bool = False) -> EngineRun:
        self._library.gpu()
        options, scratch, precision = self.settings.options, self.settings.scratch, self.settings.precision
        model, target = self.prepared(request.model), scratch.new("tensors")
        has_flag = precision in (Precision.FP32, *self._library.facts["flags"])
        shapes = {"min": options.min_shapes, "opt": options.opt_shapes, "max": options.max_shapes}
        marks = [name for name in request.marks if name in model.producer]
        facts = self._library.measure(
            "run",
            inputs=samples_of(request.inputs),
            target=Results(target),
            feedback=request.feedback,
            describe=measures.layers,
            timed=measures.latency,
            profiled=measures.layer_times,
            model=ModelBytes(mark.marked_bytes(model, marks, typed=True)),
            folder=weights_of(model),
            precision=precision if has_flag else None,
            narrow=sorted(narrow_formats(model)),
            quantized=any(node.op == "DequantizeLinear" for node in model.nodes),
            shapes={bound: {} for bound in shapes} if request.is_part else shapes,
            workspace=options.workspace,
            cache=None if request.fresh else Spare(scratch.path / "timing.cache"),
            debug=unfused,
        )
        return EngineRun(Store.open(target), facts)

    def run(self, request: Request) -> Store:
        return self._build_and_run(request, Measures()).outputs

    def run_measured(self, request: Request, measures: Measures) -> EngineRun:
        return self._build_and_run(request, measures)

    @property
    def shows_unfused_tensors(self) -> bool:
        return self._library.facts["debug_tensors"]

    def run_with_unfused_tensors(self, request: Request) -> Store:
        model, run = request.model, self._build_and_run(request, Measures(layers=True), unfused=True)
        folder = self.settings.scratch.new("tensors")
        return under_onnx_names(model, run.outputs, run.facts.layers, model.outputs, folder)

    @property
    def loader_title(self) -> str:
        return self.host.titled(f"TensorRT {self._library.version}'s parser")

    def load(self, model: Model) -> None:
        """Parse only, which needs no GPU in TensorRT-RTX."""
        self._library.worker.call("parse", model=ModelBytes(model.proto.SerializeToString()), folder=weights_of(model))

    def self_test(self) -> None:
        self.run_trivial()

    def close(self) -> None:
        self._library.worker.close()

    @classmethod
    def is_engine(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        return path.suffix in (".engine", ".plan", ".trt") or head(path).startswith((b"ptrt", b"ftrt"))

    @classmethod
    def open_engine(cls, path: Path, settings: Settings) -> PrebuiltEngine:
        return Engine(path, settings)

    @classmethod
    def recipe(cls, side: Side, expectation: Expectation) -> Recipe:
        building, running = polygraphy_flags(expectation, "--trt-outputs")  # which needs no `onnx` there
        rtx = RTX_TITLE in side.title
        return polygraphy_recipe(MODEL, side.precision, building, running, rtx=rtx, typed=expectation.typed)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        return [*installation.examine_packages(settings.host), *cls._examine_installation(settings, has_gpu)]

    @classmethod
    def _examine_installation(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        host, facts = settings.host, None
        if (module := installed(host)) is None:
            state, fix = installation.when_missing(host)
            return [Component(settings.name, state if has_gpu else f"{state}, and {NEEDS_A_GPU}", False, fix)]
        with contextlib.closing(cls(settings)) as runtime, contextlib.suppress(Unavailable):
            facts = runtime._library.facts
        if facts and not facts["gpu"]:
            return [Component(settings.name, f"{facts['version']} is installed, but {NEEDS_A_GPU}", False)]
        cudart = installation.examine_cuda_runtime(host, facts["gpu"]["cuda"], facts["cudart"]) if facts else []
        # One that imports and then cannot build is seldom cured by installing it again.
        fix_import = None if facts else installation.when_broken(host, rtx=module == "tensorrt_rtx")
        itself = cls.try_out(settings, fix_import)
        return [itself, *(each for each in cudart if each.ok or not itself.ok)]
