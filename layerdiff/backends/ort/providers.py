"""`ort:NAME`: the providers besides the CPU's, which leave to another the nodes that they do not take."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from layerdiff.backends.base import Request, Settings, Traits
from layerdiff.backends.capabilities import DefaultsToTF32, HandsOver, Optimization, Placement
from layerdiff.backends.ort import installation, probe
from layerdiff.backends.ort.placement import placement_of
from layerdiff.backends.ort.runtime import Optimized
from layerdiff.backends.survey import NEEDS_A_GPU
from layerdiff.backends.tensorrt.markable import RETURNABLE
from layerdiff.backends.tensorrt.plan import codes_in
from layerdiff.core.answers import Component
from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.hosts.cargo import Spare

_MENTIONS = {Precision.FP16: re.compile("(?<!b)fp?16", re.I), Precision.BF16: re.compile("bf(loat)?16", re.I)}
_HINTS = {Precision.FP32: "f32", Precision.FP16: "f16", Precision.BF16: "bf16"}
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
        self._probe = probe.probe_model()
        super().__init__(settings)

    def _formats(self) -> frozenset[Precision]:
        return self._sixteen_bit_formats() | formats_switched_on(self.provider_options)

    def describe(self) -> Traits:
        formats = self._formats() | ({self._seen_format} - {Precision.FP32})
        return Traits(self._side(), formats, gpu=None, unknown_formats=True, shader=True, oracle_can_resume=True)

    @functools.cached_property
    def _seen_format(self) -> Precision:
        """That of one FP32 product. A provider may pass over a precision that its device lacks."""
        inputs = Store.write(self.settings.scratch.new("inputs"), [[("x", probe.probe_input())]])
        try:
            return probe.format_shown_by(self.run(Request(self._probe, inputs)).get("y"))
        except RunFailure:
            return Precision.FP32

    def prepare(self, model: Model) -> Model:
        return model if model is self._probe else super().prepare(model)

    def caveats(self, model: Model) -> list[str]:
        found, expected = super().caveats(model), formats_switched_on(self.provider_options) or {Precision.FP32}
        if self.traits.unknown_formats and self._seen_format not in expected:
            found.append(f"Here, {self.facts['provider']} computes matrix products in {self._seen_format.upper()}.")
        return found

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
        return Traits(self._side(), self._formats(), gpu=True, shader=True, oracle_can_resume=True)


class OpenVINOProvider(Provider):
    """`ort:openvino`. It picks each node's format itself, after a hint. Left alone, that may be BF16 or FP16."""

    label = "OpenVINO's provider"
    reference_precision = Precision.FP32
    honours_types = False

    def describe(self) -> Traits:
        on_cpu = (self.facts["kind"] or self.provider_options.get("device_type", "CPU")) == "CPU"
        return dataclasses.replace(super().describe(), widens_fp16=on_cpu, shader=not on_cpu)

    def _implied_options(self) -> dict[str, str]:
        precision, device = self.settings.precision, self.settings.provider_options.get("device_type", "CPU")
        if precision not in _HINTS:
            return {}
        # A CPU without FP16 instructions would pass over that hint, and might compute FP16 tensors in BF16.
        hint = _HINTS[Precision.FP32 if precision is Precision.FP16 and device == "CPU" else precision]
        config = {"INFERENCE_PRECISION_HINT": hint}
        if hint == _HINTS[Precision.FP32]:  # or operands of quantized weights are rounded to 8 bits
            config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        # A plugin would otherwise take its first device, which need not be the one that the hint is for.
        return {"device_type": device, "load_config": json.dumps({device: config}, separators=(",", ":"))}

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

    def describe(self) -> Traits:
        traits = super().describe()
        return dataclasses.replace(traits, marking_may_widen=not traits.formats.isdisjoint(SIXTEEN_BIT))

    def _implied_options(self) -> dict[str, str]:
        """Over TensorRT 8 it computes in FP32 without them, whatever the types say, and refuses Q/DQ nodes."""
        settings = self.settings
        formats = [each for each in (settings.precision, settings.converted_to) if each in SIXTEEN_BIT]
        return {f"trt_{each}_enable": "True" for each in formats}

    def _options_for(self, model: Model) -> dict[str, str]:
        switch = {"trt_int8_enable": "True"} if Precision.INT8 in codes_in(model) else {}
        return switch | self.provider_options

    def caveats_of_a_mix(self) -> list[str]:
        switched_on = [f"trt_{each}_enable" for each in formats_switched_on(self.provider_options)]
        return [
            f"With {each}, this provider may narrow the nodes that are kept, as it cannot pin them. "
            f"Over TensorRT 10, it keeps a file's types with --provider-option {each}=False."
            for each in sorted(switched_on)
        ]

    def prepare(self, model: Model) -> Model:
        return model if self.settings.precision in SIXTEEN_BIT else super().prepare(model)

    @classmethod
    def examine(cls, settings: Settings, has_gpu: bool) -> list[Component]:
        if not has_gpu:
            return [Component(settings.name, NEEDS_A_GPU, False)]
        found = cls.try_out(settings, None)
        return [found if found.ok else installation.without_tensorrt(settings.host, found)]
