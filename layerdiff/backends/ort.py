"""ONNX Runtime and its execution providers."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx

from layerdiff.backends.base import Traits
from layerdiff.backends.worker import Worker
from layerdiff.core.errors import BackendError, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.report import Side
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import mark
from layerdiff.graph.emulate import round_for_real
from layerdiff.graph.model import Model
from layerdiff.graph.retype import narrow_formats, retype

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
PROVIDERS = {"ort:cuda": ["CUDA", "CPU"], "ort:tensorrt": ["Tensorrt", "CUDA", "CPU"]}
# Rewrite rules run inside one transformer, whose log does not name them. Unknown names do no harm.
_RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout", "ExpandElimination"),
    *("CastElimination", "CastChainElimination", "PreShapeNodeElimination", "NoopElimination", "DivMulFusion"),
    *("FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion", "ConvMulFusion"),
    *("ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ClipQuantRewrite"),
    "ReluQuantRewrite",
)


class OnnxRuntime:
    def __init__(self, name: str, options: Options, scratch: Scratch, precision: str | None = None) -> None:
        self.name, self.options, self.scratch, self.precision = name, options, scratch, precision
        self.level = "none" if name == "ort:plain" else "all"
        self.providers = [(f"{each}ExecutionProvider", self._settings(each)) for each in PROVIDERS.get(name, ["CPU"])]
        environment = {"NVIDIA_TF32_OVERRIDE": "0"} if precision == "fp32" else {}
        self._worker = Worker("layerdiff.backends.ort_worker", "ONNX Runtime", options.timeout, environment)
        self._traits: Traits | None = None
        self.prepared = cache(self._prepare)

    def _settings(self, provider: str) -> dict[str, str]:
        if provider == "CUDA" and self.precision == "fp32":
            return {"use_tf32": "0"}
        if provider == "Tensorrt" and self.precision in ("fp16", "bf16"):
            return {f"trt_{self.precision}_enable": "True"}
        return {}

    def traits(self) -> Traits:
        if self._traits is None:
            try:
                facts = self._worker.call("describe")
            except RunFailure as error:
                raise BackendError(f"ONNX Runtime cannot be imported: {error.words}\nRun `layerdiff doctor`.") from None
            provider = self.providers[0][0]
            if provider not in facts["providers"]:
                raise BackendError(
                    f"This ONNX Runtime has no {provider}. Run `layerdiff doctor` to see what to install."
                )
            device, gpu = provider.removesuffix("ExecutionProvider"), self.name in PROVIDERS
            title = f"ONNX Runtime {facts['version']} {device}" + (", unoptimized" if self.level == "none" else "")
            self._traits = Traits(Side(self.name, title, facts["version"], device, self.precision), gpu=gpu)
            if gpu and self.precision != "fp32":
                self._traits.formats.add("tf32")
            if self.precision in ("fp16", "bf16"):
                self._traits.formats.add(self.precision)
            if not gpu and self.precision in ("tf32", "fp16"):
                self._traits.notes.append(
                    f"On the CPU, ONNX Runtime computes in FP32 much of what is asked for in {self.precision.upper()}. "
                    "--candidate emulate rounds for real."
                )
        return self._traits

    def markable(self, model: Model) -> list[str]:
        if self.name == "ort:tensorrt":
            return mark.markable_in_tensorrt(model)
        kept = self.prepared(model).producer
        return [name for name in mark.markable(model) if name in kept]

    def _prepare(self, model: Model) -> Model:
        """The graph that really runs."""
        lowered = self.precision in ("fp16", "bf16") and self.name != "ort:tensorrt"
        if self.precision and (lowered or (self.precision == "fp32" and narrow_formats(model))):
            model = retype(model, self.precision, self.scratch.new("retyped"))
        if self.name not in PROVIDERS and "bf16" in narrow_formats(model):
            note = (
                "ONNX Runtime has no BF16 arithmetic on the CPU, so it computed those nodes in FP32 and rounded them."
            )
            if note not in (notes := self.traits().notes):
                notes.append(note)
            return round_for_real(model)
        return model

    def _settings_for(self, model: Model, marks: Sequence[str], switches: Mapping[str, Any]) -> dict[str, Any]:
        prepared = self.prepared(model)
        return {
            "model": mark.mark(prepared, marks, typed=False).SerializeToString(),
            "folder": str(prepared.folder),
            "providers": self.providers,
            "level": LEVELS[switches.get("level", self.level)],
            "disabled": switches.get("disabled", ()),
            "verbose": switches.get("verbose", False),
            "exact_integers": switches.get("exact_integers", False),
        }

    def run(self, model: Model, inputs: Store, marks: Sequence[str] = (), **switches: Any) -> Store:
        """Switches: `level`, `disabled` for the names of passes, `verbose` and `exact_integers`."""
        self.traits()
        target = self.scratch.new("tensors")
        self._worker.call("run", inputs=inputs.folder, target=target, **self._settings_for(model, marks, switches))
        return Store.open(target)

    def load(self, model: Model) -> None:
        self.traits()
        self._worker.call("load", **self._settings_for(model, (), {}))

    def passes(self) -> tuple[list[str], list[str]]:
        """From the last verbose run's log: the passes that changed the model, and the other known ones."""
        applied = re.findall(r"GraphTransformer (\w+) modified: (\d)", self._worker.log)
        changed = list(dict.fromkeys(name for name, modified in applied if modified == "1"))
        # A rule is a finer cure than the transformer that holds it.
        changed = [name for name in changed if "RuleBased" not in name]
        return changed, [
            name for name in dict.fromkeys((*_RULES, *(name for name, _ in applied))) if name not in changed
        ]

    def evaluate(self, proto: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """A small graph on values in memory, unoptimized, on the CPU."""
        return self._worker.call("evaluate", model=proto.SerializeToString(), feeds=feeds)

    def close(self) -> None:
        self._worker.close()
