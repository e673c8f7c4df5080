"""What one forward pass of a PyTorch module did, as plain data. The values lie in a store, under these keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Union

from layerdiff.core.vocabulary import Word
from layerdiff.data.store import Store


class Instability(Word):
    """Why another pass may give something else."""

    TRAINING = "training"
    STATE = "state"  # the module changes its own buffers
    RANDOM = "random"


@dataclass
class Step:
    """One tensor that an operator computed."""

    key: str  # the same in every pass that takes the same way
    op: str
    module: str
    source: str | None
    parents: list[str]
    weights: list[str]  # the parameters and buffers that it read
    settings: dict[str, Any] = field(default_factory=dict)  # a quantizer's grid, a batch norm's epsilon
    unstable: Instability | None = None
    decided_at: str | None = None  # the line at which Python last read a value that depends on the inputs

    @property
    def quantizes(self) -> bool:
        return "quant_min" in self.settings


@dataclass(frozen=True)
class Loop:
    """One run of a loop in the module's Python code."""

    line: str
    module: str
    turns: list[list[str]]  # the steps of each turn that computed something

    @property
    def place(self) -> tuple[str, str]:
        return self.line, self.module

    @property
    def count(self) -> int:
        return len(self.turns)


@dataclass(frozen=True)
class Recount:
    """An experiment: each `range` at these lines has `count` numbers, from its own start or up to its own end."""

    lines: frozenset[str]
    count: int
    keeps_end: bool


@dataclass(frozen=True)
class Reassign:
    """An experiment: this module's integer attributes that equal `old` are `new` for one pass."""

    module: str
    old: int
    new: int


LoopChange = Union[Recount, Reassign]


@dataclass
class Capture:
    """One forward pass: its steps by key, in the order in which they ran."""

    steps: dict[str, Step] = field(default_factory=dict)
    leaves: dict[str, list[str]] = field(default_factory=dict)  # what each leaf module computed, over its calls
    outputs: list[tuple[str, str]] = field(default_factory=list)  # the name that the module gave it, if any, and key
    training: set[str] = field(default_factory=set)  # modules in training mode
    loops: list[Loop] = field(default_factory=list)  # only from a pass that watched for them


@dataclass(frozen=True)
class Paired:
    """One sample's capture, tied to an ONNX model."""

    capture: Capture
    sample: int
    keys: dict[str, str]  # ONNX tensor to step
    tensors: dict[str, str]  # step to ONNX tensor
    exported: Store | None  # the ONNX model's own outputs, if it runs
    stuck: str | None  # the first node that could not run

    def span(self, tensor: str) -> list[Step]:
        """What PyTorch did to get this tensor from the paired ones before it, in order."""
        steps, found = self.capture.steps, set[str]()
        pending = [self.keys[tensor]]
        while pending:
            key = pending.pop()
            if not found or (key in steps and key not in found and self.tensors.get(key, tensor) == tensor):
                found.add(key)
                pending += steps[key].parents
        return [step for key, step in steps.items() if key in found]
