"""An engine's description and times, from the engine, from a saved description, or from a model that is built."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from layerdiff.analysis.samples import samples_for
from layerdiff.backends import select
from layerdiff.backends.trt import Engine, NoTensorRT, TensorRT
from layerdiff.core.errors import BackendError, InputError
from layerdiff.core.options import Options
from layerdiff.data import decode
from layerdiff.data.files import existing, head
from layerdiff.data.layers import EngineLayer, read_layers, read_profile
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import files
from layerdiff.graph.measure import multiply_accumulates
from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait
from layerdiff.graph.quantizers import is_quantized

_WITHOUT_A_GPU = (
    "Where the engine runs, `trtexec --exportLayerInfo=layers.json` writes a file that reads anywhere. "
    "Its model goes in --model."
)


@dataclass
class Source:
    label: str
    layers: list[EngineLayer]
    times: dict[str, float] = field(default_factory=dict)
    latency: float | None = None
    capability: str | None = None  # of the GPU that it was loaded on


def kind_of(path: Path) -> str:
    if select.is_engine(path):
        return "engine"
    text = head(path).lstrip(b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")
    return "description" if path.suffix == ".json" or text.startswith((b"{", b"[")) else "model"


def _document(path: Path) -> object:
    return next(decode.json_documents(path, strict=False))


def saved_times(profile: str) -> dict[str, float]:
    return read_profile(_document(existing(profile, "profile")), profile)


class Reader:
    def __init__(self, inputs: str | None, options: Options, scratch: Scratch) -> None:
        self.inputs, self.options, self.scratch = inputs, options, scratch
        self.model: Model | None = None

    def load(self, path: Path | str) -> Model:
        self.model = model = files.load(path, self.scratch.new("model"))
        self.samples = Store.write(
            self.scratch.new("inputs"), (sample.items() for sample in samples_for(model, self.inputs, self.options))
        )
        return model

    def work(self) -> dict[str, int]:
        """The multiply-accumulates of each product, on the first sample."""
        if self.model is None:
            return {}
        specs = self.model.infer({name: self.samples.shape(name) for name in self.samples.names})

        def shape_of(name: str) -> tuple[int, ...] | None:
            shape = specs[name].shape if name in specs else None
            sizes = tuple(size for size in shape or () if isinstance(size, int))
            return sizes if sizes == shape else None

        products = [
            node
            for node in self.model.nodes
            if node.has(Trait.WORK_COUNTED) and node.writes[0] not in self.model.static
        ]
        work = {node.name: multiply_accumulates(node, shape_of) for node in products}
        return work if all(work.values()) else dict.fromkeys(work, 0)  # a share of part of the work would mislead

    def read(self, path: Path, precision: str | None, profiled: bool) -> Source:
        if (kind := kind_of(path)) == "description":
            if profiled:
                raise InputError(
                    f"{path} only describes an engine, so it cannot be timed. Give `--profile FILE`, from "
                    "trtexec --exportProfile."
                )
            return Source(path.name, read_layers(_document(path), str(path)))
        model = self.load(path) if kind == "model" else None
        if model and precision in ("int8", "fp8") and not is_quantized(model):
            raise InputError(f"{path} has no Q/DQ nodes, and layerdiff does not calibrate. Give the engine itself.")
        try:
            backend = (
                TensorRT(self.options, self.scratch, None if precision in ("int8", "fp8") else precision)
                if model
                else Engine(path, self.options, self.scratch, None)
            )
            with contextlib.closing(backend):
                if isinstance(backend, Engine):
                    facts = backend.examine(profiled)
                else:
                    assert model
                    backend.run(model, self.samples, describe=True, timed=profiled, profiled=profiled)
                    facts = backend.last
                label = f"{path.name} in {precision.upper()}" if model and precision else path.name
                return Source(
                    label, facts.described, facts.times or {}, facts.latency, backend.facts["gpu"]["capability"]
                )
        except NoTensorRT:
            raise BackendError(
                f"Reading {path.name} needs TensorRT and its GPU: see `layerdiff doctor`. {_WITHOUT_A_GPU}"
            ) from None
