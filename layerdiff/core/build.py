"""How a TensorRT engine is built. Our own build, Polygraphy's flags and trtexec's are all made from one `Build`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Mapping, Sequence, TypeVar

Value = TypeVar("Value")
BOUNDS = ("min", "opt", "max")
WORKSPACE = "workspace"
# By trtexec's names, TensorRT's for the memory pools, and Polygraphy's for the types.
POOLS = {
    WORKSPACE: "WORKSPACE",
    "dlaSRAM": "DLA_MANAGED_SRAM",
    "dlaLocalDRAM": "DLA_LOCAL_DRAM",
    "dlaGlobalDRAM": "DLA_GLOBAL_DRAM",
}
TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8", "int32": "int32"}
PRECISION_FLAGS = ("fp16", "bf16", "int8", "fp8", "int4")


@dataclass(frozen=True)
class Build:
    """The defaults are trtexec's. A layer is named after its ONNX node, and a layer's name may hold a wildcard."""

    strongly_typed: bool = False
    precisions: Sequence[str] = ()  # of `PRECISION_FLAGS`: those that the builder may choose besides FP32
    tf32: bool = True
    constraints: str | None = None  # "obey" or "prefer"; without either, no layer is pinned
    layer_precisions: Mapping[str, str] = field(default_factory=dict)
    layer_output_types: Mapping[str, Sequence[str]] = field(default_factory=dict)  # one for all outputs, or one each
    input_types: Sequence[str] = ()  # one for all of the network's inputs, or one each
    output_types: Sequence[str] = ()  # likewise
    shapes: Mapping[str, Mapping[str, Sequence[int]]] = field(default_factory=dict)  # by bound, and then by input
    pools: Mapping[str, int] = field(default_factory=dict)  # bytes
    plugins: Sequence[str] = ()
    calibration_cache: str | None = None
    sparse_weights: bool = False
    optimization_level: int | None = None
    dla_core: int | None = None
    gpu_fallback: bool = False

    @property
    def own_output_types(self) -> list[str]:
        """The layers whose results get another type than they would by their precision alone."""
        pins = self.layer_output_types
        return [name for name, types in pins.items() if set(types) != {entry_for(self.layer_precisions, name)}]


def matches(pattern: str, name: str) -> bool:
    """As in trtexec: the first `*` stands for any text, and nothing else is special."""
    start, star, end = pattern.partition("*")
    return name == pattern or (bool(star) and name.startswith(start) and name[len(start) :].endswith(end))


def entry_for(entries: Mapping[str, Value], name: str) -> Value | None:
    """A name's own entry comes before a wildcard's."""
    if name in entries:
        return entries[name]
    return next((value for pattern, value in entries.items() if "*" in pattern and matches(pattern, name)), None)


def by_name(entries: Mapping[str, Value], names: Iterable[str]) -> dict[str, Value]:
    """Each wildcard gives way to the names that it matches. An entry that matches none stays, to be reported."""
    found = {name: value for name in names if (value := entry_for(entries, name)) is not None}
    return {**found, **{key: x for key, x in entries.items() if key not in found and not _matches_any(key, found)}}


def _matches_any(pattern: str, names: Iterable[str]) -> bool:
    return any(matches(pattern, name) for name in names)


def one_each(types: Sequence[str], count: int) -> Sequence[str]:
    return [*types] * count if len(types) == 1 else types
