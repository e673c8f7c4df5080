"""What the analysis asks of a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from layerdiff.core.report import Side
from layerdiff.data.store import Store
from layerdiff.graph.model import Model


@dataclass
class Traits:
    """What is known of a side before its numbers are read."""

    side: Side
    live: bool = True  # it can run any model, marked in any way
    gpu: bool | None = False  # None for a file of unknown origin
    formats: set[str] = field(default_factory=set)  # coarser than FP32, and permitted by its settings
    built_in: dict[str, int] = field(default_factory=dict)  # an engine's compute layers, by their declared precision
    resolution: float = 0.0  # relative error of the values as they were written down
    memory: int | None = None  # free on its device
    debug_tensors: bool = False
    notes: list[str] = field(default_factory=list)


class Backend(Protocol):
    name: str

    def traits(self) -> Traits:
        """Raises BackendError if the runtime is missing."""

    def markable(self, model: Model) -> list[str]:
        """The tensors worth asking for, in graph order."""

    def run(self, model: Model, inputs: Store, marks: Sequence[str] = (), **switches: Any) -> Store:
        """The model's outputs and the marked tensors for each sample. Raises RunFailure."""

    def close(self) -> None: ...
