"""A file or a folder of saved outputs as one side."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerdiff.backends.base import Recording, Traits
from layerdiff.core.build import Build
from layerdiff.core.errors import InputError
from layerdiff.core.report import Side
from layerdiff.core.text import count, quoted
from layerdiff.core.vocabulary import COARSE_FLOATS, Precision, Role
from layerdiff.data.outputs import read_outputs
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph.model import Model


def _is_tensorrt(runner: str) -> bool:
    return runner.startswith("trt")


class SavedOutputs(Recording):
    """Read when it is opened. It holds at least one tensor of the model; `believed` is what the user says it ran in.

    `build` is how the user says that TensorRT built it.
    """

    def __init__(
        self,
        path: Path,
        model: Model,
        scratch: Scratch,
        role: Role,
        believed: Precision | None,
        build: Build | None = None,
    ) -> None:
        self._path, self._believed, self._scratch = path, believed, scratch
        self._build = build

        def is_meant(runner: str) -> bool:
            """In a file that holds both sides, TensorRT's is the candidate."""
            return _is_tensorrt(runner) == (role is Role.CANDIDATE)

        self._file = read_outputs(path, scratch.new("tensors"), lambda: model.specs, model.outputs, role, is_meant)
        if not self.markable(model):
            raise InputError(
                f"{path} holds {quoted(self._file.store.names, 4)}, and no tensor of {model.label}, whose outputs are "
                f"{quoted(model.outputs, 4)}. Nothing can be compared: save this model's outputs under their own names."
            )

    def for_samples(self, numbers: Sequence[int]) -> SavedOutputs:
        """A copy that holds only these samples, in this order."""
        chosen = copy.copy(self)
        chosen._file = replace(self._file, store=self._file.store.select(self._scratch.new("tensors"), numbers))
        return chosen

    def describe(self) -> Traits:
        by_tensorrt = _is_tensorrt(self._file.runner or "") or self._build is not None
        named = {self._believed, *(self._build.precisions if self._build else ())}
        title = f"{self._path.name} ({'saved TensorRT outputs' if by_tensorrt else 'saved outputs'})"
        return Traits(
            Side("file", title, precision=self._believed),
            frozenset(each for each in (*COARSE_FLOATS, Precision.INT8) if each in named),
            gpu=True if by_tensorrt else None,
            resolution=self._file.resolution,
            inputs_unchecked=True,
            marking_may_widen=True,
            tf32_default_of="TensorRT" if by_tensorrt else None,
        )

    def caveats(self, model: Model) -> list[str]:
        if not self._file.resolution:
            return []
        return [
            "trtexec prints six digits, so errors below about 1e-5 of a value are hidden, and FP32 rounding "
            "with them. From TensorRT 8.6 on, --dumpRawBindingsToFile keeps every bit."
        ]

    def tensors(self, model: Model, inputs: Store) -> Store:
        store = self._file.store
        if len(store) != len(inputs):
            raise InputError(
                f"{self._path} holds {count(len(store), 'sample')}, but the inputs hold {len(inputs)}. "
                "Give the inputs that these outputs were made from."
            )
        return store

    def markable(self, model: Model) -> list[str]:
        return [name for name in model.tensors if name in self._file.store]

    def is_as_shipped(self, model: Model, store: Store) -> bool:
        """Any inner tensor in the file shows that the model was marked."""
        return all(name in model.outputs for name in store.names if name in model.producer)
