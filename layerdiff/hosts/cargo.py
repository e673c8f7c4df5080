"""The arguments of a worker's call that stand for files. A far host carries them across; this one needs not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from layerdiff.data.store import Store
from layerdiff.graph import weights, wire
from layerdiff.graph.model import Model

# For each file, where the weights lie in it, as offset and size. Those are what later files are likely to repeat.
Contents = Mapping[str, Sequence[tuple[int, int]]]


class Cargo(ABC):
    """The worker's function gets a path in its place, or the bytes of a `ModelBytes`."""

    @abstractmethod
    def here(self) -> Path | bytes: ...


@dataclass(frozen=True)
class ModelBytes(Cargo):
    """A serialized model."""

    data: bytes

    def here(self) -> bytes:
        return self.data


@dataclass(frozen=True)
class Files(Cargo):
    """Some files of one folder, to be read. It stands for the one that is called `name`, or else for the folder."""

    folder: Path
    contents: Callable[[], Contents]  # asked only for a far host
    name: str = ""

    def here(self) -> Path:
        return self.folder / self.name


@dataclass(frozen=True)
class FarFile(Cargo):
    """A file that only the far machine has."""

    path: Path

    def here(self) -> Path:
        return self.path


@dataclass(frozen=True)
class Results(Cargo):
    """The folder of a store that the worker writes."""

    folder: Path

    def here(self) -> Path:
        return self.folder


@dataclass(frozen=True)
class Spare(Cargo):
    """A path for the worker's own use, which lasts from call to call."""

    path: Path

    def here(self) -> Path:
        return self.path


def samples_of(store: Store) -> Files:
    return Files(store.folder, lambda: dict.fromkeys(store.file_names, ()))


def one_file(path: Path) -> Files:
    path = path.absolute()
    return Files(path.parent, lambda: {path.name: ()}, path.name)


def weights_of(model: Model) -> Files:
    return Files(model.folder, lambda: _weight_files(model.proto))


def saved_model(path: Path) -> Files:
    """An ONNX file, with the weights that lie beside it."""

    def contents() -> Contents:
        data = path.read_bytes()
        return {path.name: wire.large_parts(data), **_weight_files(onnx.ModelProto.FromString(data))}

    return Files(path.parent, contents, path.name)


def _weight_files(proto: onnx.ModelProto) -> Contents:
    found: dict[str, list[tuple[int, int]]] = {}
    for tensor in filter(weights.is_external, proto.graph.initializer):
        name, offset = weights.whereabouts(tensor)
        found.setdefault(name, []).append((offset, weights.nbytes(tensor)))
    return found
