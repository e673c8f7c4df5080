"""For `inspect`: an engine's layers and times, from the engine, from a saved description, or from a model."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from layerdiff.backends import select
from layerdiff.backends.base import Request
from layerdiff.backends.capabilities import Departure, EngineFacts, Measures
from layerdiff.core.errors import Absent, BackendError, InputError
from layerdiff.core.options import Options
from layerdiff.core.vocabulary import Precision
from layerdiff.data import decode
from layerdiff.data.files import existing, head
from layerdiff.data.layers import EngineLayer, read_layers, read_profile
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.diagnosis.engines.summary import work_of
from layerdiff.graph import files
from layerdiff.graph.model import Model
from layerdiff.graph.quantizers import is_quantized
from layerdiff.hosts.host import Host
from layerdiff.session.samples import stored_samples

_QUANTIZED = (Precision.INT8, Precision.FP8)


@dataclass(frozen=True)
class EngineSource:
    """What was read of one engine. Times are in milliseconds."""

    label: str
    layers: Sequence[EngineLayer]
    times: Mapping[str, float] = field(default_factory=dict)
    latency: float | None = None
    capability: str | None = None  # of the GPU that it was loaded on
    runtime: str | None = None  # that loaded it


def _is_description(path: Path) -> bool:
    if select.is_engine(path):
        return False
    text = head(path).lstrip(b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")
    return path.suffix == ".json" or text.startswith((b"{", b"["))


def is_model(path: Path) -> bool:
    return not select.is_engine(path) and not _is_description(path)


def _document(path: Path) -> object:
    return next(decode.json_documents(path, strict=False))


def saved_times(profile: str) -> dict[str, float]:
    return read_profile(_document(existing(profile, "profile")), profile)


class EngineReader:
    """Reads engines one after the other. `model` is the last that it was given or built, if any."""

    _samples: Store

    def __init__(self, inputs: str | None, options: Options, scratch: Scratch, host: Host) -> None:
        self._inputs, self._options, self._scratch, self._host = inputs, options, scratch, host
        self.model: Model | None = None
        self.departures: list[Departure] = []  # of its builds, from --like-trtexec

    def load(self, path: Path | str) -> Model:
        self.model = files.load(path, self._scratch.new("model"))
        self._samples = stored_samples(self.model, self._inputs, self._options, self._scratch, path).store
        return self.model

    def work(self) -> dict[str, int]:
        """The multiply-accumulates of each of the model's products, on the first sample."""
        if self.model is None:
            return {}
        return work_of(self.model, {name: self._samples.shape(name) for name in self._samples.names})

    def read(self, path: Path, precision: Precision | None, *, timed: bool) -> EngineSource:
        if _is_description(path):
            if timed:
                raise InputError(
                    f"{path} only describes an engine, so it cannot be timed. Give `--profile FILE`, from "
                    "trtexec --exportProfile."
                )
            return EngineSource(path.name, read_layers(_document(path), str(path)))
        try:
            facts = self._build(path, precision, timed) if is_model(path) else self._open(path, timed)
        except Absent:
            raise BackendError(
                f"Reading {path.name} needs TensorRT and its GPU{self._host.where}: see `{self._host.doctor}`. "
                "Where the engine runs, "
                "`trtexec --exportLayerInfo=layers.json` writes a file that reads anywhere. Its model goes in --model."
            ) from None
        label = f"{path.name} in {precision.upper()}" if precision and is_model(path) else path.name
        return EngineSource(label, facts.layers, facts.layer_times, facts.latency, facts.capability, facts.runtime)

    def _open(self, path: Path, timed: bool) -> EngineFacts:
        with contextlib.closing(select.open_engine(path, self._options, self._scratch, self._host, None)) as engine:
            return engine.examine(timed=timed)

    def _build(self, path: Path, precision: Precision | None, timed: bool) -> EngineFacts:
        model = self.load(path)
        floats = self._options.precision if precision in (None, *_QUANTIZED) else precision  # that of --like-trtexec
        if precision in _QUANTIZED and not is_quantized(model) and floats is not Precision.INT8:
            raise InputError(f"{path} has no Q/DQ nodes, and layerdiff does not calibrate. Give the engine itself.")
        with contextlib.closing(
            select.open_engine_builder(self._options, self._scratch, self._host, floats)
        ) as builder:
            self.departures += builder.departures(model)
            measures = Measures(layers=True, latency=timed, layer_times=timed)
            return builder.run_measured(Request(model, self._samples), measures).facts
