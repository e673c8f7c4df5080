"""Outputs that were saved elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerdiff.backends.base import Traits
from layerdiff.core.errors import InputError
from layerdiff.core.report import Side
from layerdiff.core.text import count
from layerdiff.data.outputs import read_outputs
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph.model import Model


class Saved:
    """Gives what its file holds, whatever is asked for."""

    name = "file"

    def __init__(self, path: Path, model: Model, scratch: Scratch, role: str, precision: str | None) -> None:
        self.path = path
        saved = read_outputs(path, scratch.new("tensors"), lambda: model.specs, role)
        self.store = saved.store
        by_tensorrt = (saved.runner or "").startswith("trt")
        title = f"{path.name} (saved{' TensorRT' if by_tensorrt else ''} outputs)"
        self._traits = Traits(
            Side(self.name, title, precision=precision),
            live=False,
            gpu=by_tensorrt or None,
            formats={precision} - {"fp32"} if precision else set(),
            resolution=saved.resolution,
        )
        if saved.resolution:
            self._traits.notes.append(
                "trtexec prints six digits, so errors below about 1e-5 of a value are hidden, and FP32 rounding "
                "with them. --dumpRawBindingsToFile keeps every bit."
            )

    def traits(self) -> Traits:
        return self._traits

    def markable(self, model: Model) -> list[str]:
        return [name for name in model.tensors if name in self.store]

    def run(self, model: Model, inputs: Store, marks: Sequence[str] = (), **switches: Any) -> Store:
        if len(self.store) != len(inputs):
            raise InputError(
                f"{self.path} holds {count(len(self.store), 'sample')}, but the inputs hold {len(inputs)}. "
                "Give the inputs that these outputs were made from."
            )
        return self.store

    def close(self) -> None:
        """Nothing is held open."""
