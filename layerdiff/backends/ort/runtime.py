"""A class for each way to run ONNX Runtime."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import onnx

from layerdiff.backends.base import Request, Runtime, Settings, Traits
from layerdiff.backends.capabilities import (
    DefaultsToTF32,
    Loader,
    Optimization,
    OptimizedRun,
    Optimizer,
    Oracle,
    SaturatingKernels,
)
from layerdiff.backends.ort.passes import LEVELS, passes_in
from layerdiff.backends.recipes import MODEL, Expectation, PolygraphyRecipe, Recipe, polygraphy_flags
from layerdiff.backends.survey import NEEDS_A_GPU, version_of
from layerdiff.backends.tensorrt.markable import RETURNABLE
from layerdiff.backends.worker import Worker
from layerdiff.core.answers import Component
from layerdiff.core.errors import RunFailure, Unavailable
from layerdiff.core.report import Side
from layerdiff.core.text import listing
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data.files import existing
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.emulate import round_for_real
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model, trivial_model
from layerdiff.graph.retype import retype

_NO_SUCH_KERNEL = re.compile("not a registered function/op|No Op registered|Could not find an implementation")
_PACKAGES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-training")


class OnnxRuntime(Loader, Runtime):
    """What all providers share. A subclass names its providers, the preferred one first."""

    label = "ONNX Runtime"
    providers: ClassVar[Sequence[str]] = ("CPU",)
    level: ClassVar[str] = LEVELS[-1]
    carries_state = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._libraries = tuple(str(existing(each, "--ops file").absolute()) for each in settings.options.op_libraries)
        environment = {"NVIDIA_TF32_OVERRIDE": "0"} if settings.precision is Precision.FP32 else {}
        self._worker = Worker("layerdiff.backends.ort.worker", "ONNX Runtime", settings.options.timeout, environment)

    def _side(self) -> Side:
        facts, device = self._worker.describe(), self.providers[0]
        if f"{device}ExecutionProvider" not in facts["providers"]:
            raise Unavailable(
                f"This ONNX Runtime has no {device}ExecutionProvider.", "Run `layerdiff doctor` to see what to install."
            )
        title = f"ONNX Runtime {facts['version']} {device}" + (", unoptimized" if self.level == LEVELS[0] else "")
        return Side(self.settings.name, title, facts["version"], device, self.settings.precision)

    def _sixteen_bit_formats(self) -> frozenset[Precision]:
        return frozenset(each for each in SIXTEEN_BIT if each is self.settings.precision)

    def markable(self, model: Model) -> list[str]:
        kept = self.prepared(model).producer
        return [name for name in mark.markable(model) if name in kept]

    def prepare(self, model: Model) -> Model:
        precision = None if self.settings.converted_to else self.settings.precision
        if precision in SIXTEEN_BIT or (precision is Precision.FP32 and narrow_formats(model)):
            return retype(model, precision, self.settings.scratch.new("retyped"))
        return model

    def _provider_options(self, provider: str) -> dict[str, str]:
        precision = self.settings.precision
        if provider == "CUDA" and precision is Precision.FP32:
            return {"use_tf32": "0"}
        if provider == "Tensorrt" and precision in SIXTEEN_BIT:
            return {f"trt_{precision}_enable": "True"}
        return {}

    def _session(self, model: Model, marks: Sequence[str], optimization: Optimization) -> dict[str, Any]:
        """The worker's arguments for a session."""
        _ = self.traits  # a missing provider is told apart from a refused model
        prepared = self.prepared(model)
        return {
            "model": mark.marked_bytes(prepared, marks, typed=False),
            "folder": str(prepared.folder),
            "providers": [(f"{each}ExecutionProvider", self._provider_options(each)) for each in self.providers],
            "level": optimization.level or self.level,
            "disabled": list(optimization.disabled),
            "verbose": optimization.logged,
            "libraries": self._libraries,
        }

    def _run(self, request: Request, optimization: Optimization, **switches: bool) -> Store:
        session = self._session(request.model, request.marks, optimization)
        target = self.settings.scratch.new("tensors")
        session |= switches
        self._worker.call("run", inputs=request.inputs.folder, target=target, feedback=request.feedback, **session)
        return Store.open(target)

    def run(self, request: Request) -> Store:
        return self._run(request, Optimization())

    def load(self, model: Model) -> None:
        self._worker.call("load", **self._session(model, (), Optimization()))

    def self_test(self) -> None:
        self.load(trivial_model())

    def close(self) -> None:
        self._worker.close()

    @classmethod
    def recipe(cls, side: Side, expectation: Expectation) -> Recipe:
        building, running = polygraphy_flags(expectation)
        providers = [name.lower() for name in cls.providers]
        return PolygraphyRecipe([["run", MODEL, "--onnxrt", "--providers", *providers, *building, *running]], {})

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        """Only the classes that stand for a provider have a line."""
        return []


class _Optimized(OnnxRuntime, Optimizer):
    """A provider with the graph optimizations that it has by default."""

    product = "ONNX Runtime"
    levels = LEVELS

    def run_optimized(self, request: Request, optimization: Optimization) -> OptimizedRun:
        try:
            outputs = self._run(request, optimization)
        except RunFailure:
            outputs = None
        return OptimizedRun(outputs, *passes_in(self._worker.log)) if optimization.logged else OptimizedRun(outputs)

    def code_for_level(self, level: str) -> str:
        return f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}"

    def code_for_disabling(self, passes: Sequence[str]) -> str:
        names = ", ".join(f'"{name}"' for name in passes)
        return f"onnxruntime.InferenceSession(path, disabled_optimizers=[{names}])"


class _OnCpu(OnnxRuntime):
    """The CPU provider, which has no BF16 arithmetic and little FP16."""

    label = "ONNX Runtime's CPU provider"

    def describe(self) -> Traits:
        return Traits(
            self._side(),
            self._sixteen_bit_formats(),
            widens_fp16=True,
            literal=self.level == LEVELS[0],
            oracle_kernels=True,
            oracle_can_resume=True,
        )

    def prepare(self, model: Model) -> Model:
        model = super().prepare(model)
        return round_for_real(model) if Precision.BF16 in narrow_formats(model) else model

    def caveats(self, model: Model) -> list[str]:
        precision, found = self.settings.precision, []
        if precision in (Precision.TF32, Precision.FP16):
            found.append(
                f"On the CPU, ONNX Runtime computes in FP32 much of what is asked for in {precision.upper()}. "
                "--candidate emulate rounds for real."
            )
        if Precision.BF16 in narrow_formats(self.prepared(model)):
            found.append(
                "ONNX Runtime has no BF16 arithmetic on the CPU, so it computed those nodes in FP32 and rounded them."
            )
        return found


class Plain(_OnCpu, Oracle):
    """`ort:plain`: the CPU provider with no optimization, so that each node runs as it stands."""

    level = LEVELS[0]

    def evaluate(self, proto: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._worker.call("evaluate", model=proto.SerializeToString(), feeds=feeds, libraries=self._libraries)

    def run_trials(self, request: Request, *, optimized: bool) -> Store:
        """The basic level gives most of the speed."""
        return self._run(request, Optimization(LEVELS[1] if optimized else None), repeated=True)

    def lacks(self, alone: onnx.ModelProto) -> bool:
        _ = self.traits
        try:
            self._worker.call("load", model=alone.SerializeToString(), libraries=self._libraries)
        except RunFailure as failure:
            # It has old schemas for some of TensorRT's plugins, and may refuse a node by those first.
            return alone.graph.node[0].op_type.endswith("_TRT") or bool(_NO_SUCH_KERNEL.search(failure.words))
        return False


class Cpu(_OnCpu, _Optimized, SaturatingKernels):
    """`ort`: the CPU provider as it ships."""

    def run_without_saturation(self, request: Request) -> Store:
        return self._run(request, Optimization(), exact_integers=True)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        found, present = [], [name for name in _PACKAGES if version_of(name)]
        if len(present) > 1:
            keep = "onnxruntime-gpu" if "onnxruntime-gpu" in present else present[0]
            fix = f"pip uninstall -y {' '.join(present)} && pip install {keep}"
            found.append(Component("packages", f"{listing(present)} clash: they install the same module", False, fix))
        return [*found, cls.try_out(settings, "pip install --force-reinstall onnxruntime-gpu")]


class _OnGpu(_Optimized, DefaultsToTF32):
    """A provider for NVIDIA's GPUs. It uses TF32 unless it is told not to."""

    reference_precision = Precision.FP32
    honours_types = True
    install: ClassVar[str]

    def describe(self) -> Traits:
        formats = self._sixteen_bit_formats()
        if self.settings.precision is not Precision.FP32:
            formats |= {Precision.TF32}
        return Traits(self._side(), formats, gpu=True, oracle_can_resume=True)

    @property
    def tf32_switch(self) -> str:
        return "NVIDIA_TF32_OVERRIDE=0"

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        return [cls.try_out(settings, cls.install) if has_gpu else Component(settings.name, NEEDS_A_GPU, False)]


class Cuda(_OnGpu):
    """`ort:cuda`."""

    providers = ("CUDA", "CPU")
    install = 'pip uninstall -y onnxruntime; pip install "onnxruntime-gpu[cuda,cudnn]"'


class TensorRTProvider(_OnGpu):
    """`ort:tensorrt`. FP16 and BF16 are options of this provider, so the graph keeps its types."""

    providers = ("Tensorrt", "CUDA", "CPU")
    install = "pip install onnxruntime-gpu tensorrt, and put TensorRT's libraries on the loader's path"

    def markable(self, model: Model) -> list[str]:
        return mark.markable_in_compiler(model, RETURNABLE)

    def prepare(self, model: Model) -> Model:
        return model if self.settings.precision in SIXTEEN_BIT else super().prepare(model)
