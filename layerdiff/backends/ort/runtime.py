"""What all of ONNX Runtime's providers share, and the two ways to run the CPU's."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import onnx

from layerdiff.backends import registry
from layerdiff.backends.base import Request, Runtime, Settings, Source, Traits
from layerdiff.backends.capabilities import (
    DefaultsToTF32,
    Loader,
    Optimization,
    OptimizedRun,
    Optimizer,
    Oracle,
    SaturatingKernels,
)
from layerdiff.backends.ort import installation
from layerdiff.backends.ort.passes import LEVELS, passes_in
from layerdiff.backends.recipes import MODEL, Expectation, PolygraphyRecipe, Recipe, ScriptRecipe, checking_flags
from layerdiff.core.answers import Component
from layerdiff.core.errors import Absent, RunFailure
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data import cache
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.emulate import round_for_real
from layerdiff.graph.files import weight_bytes, weight_files
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.graph.quantizers import is_quantized
from layerdiff.graph.retype import retype
from layerdiff.hosts.cargo import ModelBytes, Results, samples_of, weights_of

WORKER = "layerdiff.backends.ort.worker"
_NO_SUCH_KERNEL = re.compile("not a registered function/op|No Op registered|Could not find an implementation")
_CPU = "cpu"
# Bytes of weights. ONNX Runtime copies its matrices into another layout, at 1 to 2 s for each GiB, to make each
# run a little quicker. Smaller models keep that, and so add in the same order as they do under `ort`.
_TOO_LARGE_TO_PACK = 1 << 30


def _environment(precision: Precision | None) -> dict[str, str]:
    return {"NVIDIA_TF32_OVERRIDE": "0"} if precision is Precision.FP32 else {}


class OnnxRuntime(Loader, Runtime):
    """What all providers share. The name that it is opened under says which one runs."""

    label = "ONNX Runtime"
    level: ClassVar[str] = LEVELS[-1]
    carries_state = True
    runs_far = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        host = self.host
        if host.is_far and not host.has_module("onnxruntime"):
            raise Absent(f"ONNX Runtime is not installed{host.where}.", f"`{host.doctor}` says what is.")
        self._provider = registry.provider_in(settings.name) or _CPU
        self.provider_options = {**self._implied_options(), **settings.provider_options}
        self._libraries = tuple(host.file(each, "--ops file") for each in settings.options.op_libraries)
        self._worker = host.worker(WORKER, "ONNX Runtime", settings.options.timeout, _environment(settings.precision))

    def _implied_options(self) -> dict[str, str]:
        """The provider's options that --precision stands for."""
        return {}

    def _options_for(self, model: Model) -> dict[str, str]:
        """With those that this model needs."""
        return self.provider_options

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return self._worker.describe(provider=self._provider, options=self.provider_options)

    def _side(self) -> Side:
        facts, settings = self.facts, self.settings
        words = ["ONNX Runtime", facts["version"], facts["provider"], facts["plugin"]]
        title = " ".join(filter(None, words)) + (f" on {facts['device']}" if facts["device"] else "")
        title += ", unoptimized" if self.level == LEVELS[0] else ""
        device = facts["device"] if facts["plugin"] else facts["provider"]
        return Side(settings.name, title, facts["version"], device, settings.precision, options=self.provider_options)

    def _is_like(self, other: Source) -> bool:
        return isinstance(other, OnnxRuntime) and (other.label, other._provider) == (self.label, self._provider)

    def _sixteen_bit_formats(self) -> frozenset[Precision]:
        return frozenset(each for each in SIXTEEN_BIT if each is self.settings.precision)

    def caveats(self, model: Model) -> list[str]:
        clash = installation.clash(self.host)
        return [f"{clash}, so the files that ran may be of either. `doctor` has the cure."] if clash else []

    def too_old(self, failure: RunFailure) -> str | None:
        return installation.too_old(self.host, self.facts["version"], failure.words)

    def markable(self, model: Model) -> list[str]:
        kept = self.prepared(model).producer
        return [name for name in mark.markable(model) if name in kept]

    def prepare(self, model: Model) -> Model:
        precision = None if self.settings.converted_to else self.settings.precision
        if precision in SIXTEEN_BIT or (precision is Precision.FP32 and narrow_formats(model)):
            return retype(model, precision, self.settings.scratch.new("retyped"))
        return model

    def _session(self, model: Model, marks: Sequence[str], optimization: Optimization) -> dict[str, Any]:
        """The worker's arguments for a session."""
        _ = self.facts  # a missing provider is told apart from a refused model
        prepared = self.prepared(model)
        return {
            "model": ModelBytes(mark.marked_bytes(prepared, marks, typed=False)),
            "folder": weights_of(prepared),
            "provider": self._provider,
            "provider_options": self._options_for(prepared),
            "level": optimization.level or self.level,
            "disabled": list(optimization.disabled),
            "verbose": optimization.logged,
            "libraries": self._libraries,
        }

    def _call(self, request: Request, optimization: Optimization, **more: object) -> tuple[Store, Any]:
        """The run's tensors, and the worker's answer."""
        target = self.settings.scratch.new("tensors")
        session = self._session(request.model, request.marks, optimization) | more
        files = {"inputs": samples_of(request.inputs), "target": Results(target)}
        answer = self._worker.call("run", feedback=request.feedback, **files, **session)
        return Store.open(target), answer

    def _run(self, request: Request, optimization: Optimization, **more: object) -> Store:
        return self._call(request, optimization, **more)[0]

    def run(self, request: Request) -> Store:
        return self._run(request, Optimization())

    def load(self, model: Model) -> None:
        self._worker.call("load", **self._session(model, (), Optimization()))

    def self_test(self) -> None:
        self.run_trivial()

    def close(self) -> None:
        self._worker.close()

    @classmethod
    def recipe(cls, side: Side, expectation: Expectation) -> Recipe:
        """Polygraphy lets a provider fall back to the CPU, and a far interpreter may not have it."""
        provider = registry.provider_in(side.backend) or _CPU
        if provider == _CPU and not side.interpreter:
            building, running = checking_flags(expectation, "--onnx-outputs")
            return PolygraphyRecipe([["run", MODEL, "--onnxrt", "--providers", _CPU, *building, *running]], {})
        settings = [f"--provider={provider}", *(f"--option={key}={value}" for key, value in side.options.items())]
        settings += [f"--level={cls.level}"] if cls.level != LEVELS[-1] else []
        environment = _environment(side.precision) if issubclass(cls, DefaultsToTF32) else {}
        return ScriptRecipe("layerdiff.backends.ort", settings, expectation, environment)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        """Only the classes that stand for a provider have a line."""
        return []


class Optimized(OnnxRuntime, Optimizer):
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

    def run(self, request: Request) -> Store:
        """On one machine its results are the same every time, so those from the cache are as good as new."""
        if not (request.recurs and self.settings.options.cache) or self.host.is_far:
            return super().run(request)
        key, target = self._key(request), self.settings.scratch.new("tensors")
        if cache.fetch(key, target):
            return Store.open(target)
        results = super().run(request)
        if key == self._key(request):  # unless a file was changed during the run
            cache.keep(key, results.folder)
        return results

    def _key(self, request: Request) -> str:
        prepared, inputs = self.prepared(request.model), request.inputs
        made_by = (self.facts["version"], self.facts["installation"], self.level, request.feedback, request.marks)
        files = [*weight_files(prepared), *(inputs.folder / name for name in inputs.file_names)]
        libraries = [each.here() for each in self._libraries]
        return cache.key_of("results", made_by, prepared.proto.SerializeToString(), *files, *libraries)

    def prepare(self, model: Model) -> Model:
        model = super().prepare(model)
        return round_for_real(model) if Precision.BF16 in narrow_formats(model) else model

    def caveats(self, model: Model) -> list[str]:
        precision, found = self.settings.precision, super().caveats(model)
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

    def _session(self, model: Model, marks: Sequence[str], optimization: Optimization) -> dict[str, Any]:
        is_large = weight_bytes(model) > _TOO_LARGE_TO_PACK and not is_quantized(model)
        return super()._session(model, marks, optimization) | {"packed": not is_large}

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


class Cpu(_OnCpu, Optimized, SaturatingKernels):
    """`ort`: the CPU provider as it ships."""

    def run_without_saturation(self, request: Request) -> Store:
        return self._run(request, Optimization(), exact_integers=True)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        host = settings.host
        packages = installation.examine_packages(host, has_gpu)
        itself = cls.try_out(settings, None if packages else installation.cure(host, has_gpu))
        if not itself.ok:
            return [*packages, itself]
        packages += installation.examine_version(host)
        with contextlib.closing(host.worker(WORKER, cls.product, settings.options.timeout)) as worker:
            names = [name for each in worker.call("providers") if (name := f"ort:{each}") not in registry.names()]
        others = (registry.load(name).examine(dataclasses.replace(settings, name=name), has_gpu) for name in names)
        return [*packages, itself, *(component for each in others for component in each)]
