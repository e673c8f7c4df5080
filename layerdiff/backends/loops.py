"""What a framework offers for the study of a module's Python loops."""

from abc import ABC, abstractmethod

from layerdiff.data.capture import Capture, LoopChange
from layerdiff.data.store import Store


class LoopWatcher(ABC):
    """A framework that can tell in which step of which loop each operator ran."""

    @abstractmethod
    def watch_loops(self, inputs: Store, change: LoopChange | None, *, every_value: bool) -> tuple[Capture, Store]:
        """One pass on the first sample, with its `loops`. The values are its outputs', unless all are asked for."""
