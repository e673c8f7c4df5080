"""An engine's description and profile, as TensorRT's inspector and trtexec write them."""

import re
from dataclasses import dataclass
from typing import Any

from layerdiff.core.errors import InputError

# In order: the first pattern that a type's spelling or its prose matches.
_TYPES = (
    ("bf16", r"bf16|bfloat"),
    ("fp8", r"fp8|e4m3|float8"),
    ("fp4", r"fp4|e2m1|float4"),
    ("fp16", r"fp16|half|float16"),
    ("uint8", r"uint8"),
    ("int8", r"int8"),
    ("int4", r"int4"),
    ("int32", r"int32"),
    ("int64", r"int64"),
    ("bool", r"bool"),
    ("fp32", r"fp32|float|tf32"),
)


@dataclass
class EngineTensor:
    name: str
    type: str | None
    size: int


@dataclass
class EngineLayer:
    name: str
    kind: str  # empty where the engine was built without details
    nodes: list[str]
    inputs: list[EngineTensor]
    weights: list[EngineTensor]
    outputs: list[EngineTensor]
    tactic: str


def _type(text: Any) -> str | None:
    return next((name for name, pattern in _TYPES if re.search(pattern, str(text), re.IGNORECASE)), None)


def _tensors(entries: Any) -> list[EngineTensor]:
    tensors = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict):
            spelled = next(
                (entry[key] for key in ("Datatype", "DataType", "Format/Datatype", "Type") if key in entry), ""
            )
            size = entry["Count"] if isinstance(entry.get("Count"), int) else 1
            for length in entry["Dimensions"] if isinstance(entry.get("Dimensions"), list) else ():
                size *= abs(length) if isinstance(length, int) else 1
            tensors.append(EngineTensor(str(entry.get("Name", "")), _type(spelled), size))
    return tensors


def read_layers(document: Any, where: str) -> list[EngineLayer]:
    entries = document.get("Layers") if isinstance(document, dict) else document
    if (
        not isinstance(entries, list)
        or not entries
        or not all(isinstance(e, str) or (isinstance(e, dict) and "Name" in e) for e in entries)
    ):
        raise InputError(
            f'{where} has no "Layers", so it describes no engine. Write it with trtexec --exportLayerInfo.'
        )
    layers = []
    for entry in entries:
        entry = {"Name": entry} if isinstance(entry, str) else entry
        nodes = re.findall(
            r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\s*\[ONNX Layer|\s*$)", str(entry.get("Metadata", "")), re.DOTALL
        )
        layers.append(
            EngineLayer(
                str(entry["Name"]),
                str(entry.get("LayerType", "")),
                list(dict.fromkeys(nodes)),
                _tensors(entry.get("Inputs")),
                [tensor for key in ("Constants", "Weights") for tensor in _tensors(entry.get(key)) if tensor.size],
                _tensors(entry.get("Outputs")),
                str(entry.get("TacticName", "")),
            )
        )
    return layers


def read_profile(document: Any, where: str) -> dict[str, float]:
    """Milliseconds for each layer, from `trtexec --exportProfile`."""
    times: dict[str, float] = {}
    for entry in document if isinstance(document, list) else ():
        if isinstance(entry, dict) and "name" in entry and isinstance(entry.get("averageMs"), int | float):
            times[str(entry["name"])] = times.get(str(entry["name"]), 0.0) + entry["averageMs"]
    if not times:
        raise InputError(f"{where} holds no layer times. Write it with trtexec --exportProfile.")
    return times
