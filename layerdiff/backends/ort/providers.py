"""`ort:NAME`: the providers besides the CPU's, which leave to another the nodes that they do not take."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from layerdiff.backends.base import Request, Settings, Traits
from layerdiff.backends.capabilities import DefaultsToTF32, HandsOver, Optimization, Placement
from layerdiff.backends.ort import installation
from layerdiff.backends.ort.placement import placement_of
from layerdiff.backends.ort.runtime import Optimized
from layerdiff.backends.survey import NEEDS_A_GPU
from layerdiff.backends.tensorrt.markable import RETURNABLE
from layerdiff.core.answers import Component
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.hosts.cargo import Spare

_MENTIONS = {Precision.FP16: re.compile("(?<!b)fp?16", re.I), Precision.BF16: re.compile("bf(loat)?16", re.I)}
_OFF = ("0", "false", "off", "no")


def formats_switched_on(options: Mapping[str, str]) -> frozenset[Precision]:
    """Each provider has its own words, as `trt_fp16_enable=1` or `precision=FP16`, but all name the format."""
    settings = [f"{key}={value}" for key, value in options.items() if value.lower() not in _OFF]
    return frozenset(name for name, pattern in _MENTIONS.items() if any(map(pattern.search, settings)))


class Provider(Optimized, HandsOver):
    """One of which nothing is known: it may compile the graph, run on any device, and pick its own formats."""

    label = "That provider"
    honours_types = True
    takes_options = True
    compiles: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        self._placements: dict[Path, Placement] = {}  # by the folder of a run's tensors
        super().__init__(settings)

    def _formats(self) -> frozenset[Precision]:
        return self._sixteen_bit_formats() | formats_switched_on(self.provider_options)

    def describe(self) -> Traits:
        return Traits(self._side(), self._formats(), gpu=None, unknown_formats=True, oracle_can_resume=True)

    def markable(self, model: Model) -> list[str]:
        names = super().markable(model)
        safe = set(mark.markable_in_compiler(model, RETURNABLE) if self.compiles else names)
        return [name for name in names if name in safe]

    def _run(self, request: Request, optimization: Optimization, **more: object) -> Store:
        store, kernels = self._call(request, optimization, profile=Spare(self.settings.scratch.new("profile")), **more)
        self._placements[store.folder] = placement_of(self.prepared(request.model), kernels, self.facts["provider"])
        return store

    def placement_in(self, results: Store) -> Placement | None:
        return self._placements.get(results.folder)

    def formats_on_cpu(self, model: Model) -> frozenset[Precision]:
        return frozenset(narrow_formats(self.prepared(model)))

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        return [cls.try_out(settings, None)]


class TypedGpu(Provider):
    """`ort:webgpu` and its like: a GPU kernel for each node, which computes as the node's types say."""

    compiles = False

    def describe(self) -> Traits:
        return Traits(self._side(), self._formats(), gpu=True, oracle_can_resume=True)


class OpenVINOProvider(Provider):
    """`ort:openvino`. It picks each node's format itself, and takes BF16 as an option."""

    label = "OpenVINO's provider"
    honours_types = False

    def describe(self) -> Traits:
        on_cpu = (self.facts["kind"] or self.provider_options.get("device_type", "CPU")) == "CPU"
        return dataclasses.replace(super().describe(), widens_fp16=on_cpu)

    def _implied_options(self) -> dict[str, str]:
        if self.settings.precision is not Precision.BF16:
            return {}
        return {"load_config": json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": "bf16"}})}

    def prepare(self, model: Model) -> Model:
        return model if self.settings.precision is Precision.BF16 else super().prepare(model)


class _Nvidia(Provider, DefaultsToTF32):
    """It uses TF32 unless it is told not to."""

    reference_precision = Precision.FP32

    def describe(self) -> Traits:
        formats = self._formats() | ({Precision.TF32} if self.settings.precision is not Precision.FP32 else set())
        return Traits(self._side(), formats, gpu=True, memory=self.facts["memory"], oracle_can_resume=True)

    @property
    def tf32_switch(self) -> str:
        return "NVIDIA_TF32_OVERRIDE=0"


class Cuda(_Nvidia):
    """`ort:cuda`."""

    compiles = False

    def _implied_options(self) -> dict[str, str]:
        return {"use_tf32": "0"} if self.settings.precision is Precision.FP32 else {}

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        if not has_gpu:
            return [Component(settings.name, NEEDS_A_GPU, False)]
        return [cls.try_out(settings, installation.cure_for_cuda(settings.host))]


class TensorRTProvider(_Nvidia):
    """`ort:tensorrt`. FP16 and BF16 are options of this provider, so the graph keeps its types."""

    def _implied_options(self) -> dict[str, str]:
        precision = self.settings.precision
        return {f"trt_{precision}_enable": "True"} if precision in SIXTEEN_BIT else {}

    def prepare(self, model: Model) -> Model:
        return model if self.settings.precision in SIXTEEN_BIT else super().prepare(model)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        if not has_gpu:
            return [Component(settings.name, NEEDS_A_GPU, False)]
        found = cls.try_out(settings, None)
        return [found if found.ok else installation.without_tensorrt(settings.host, found)]
