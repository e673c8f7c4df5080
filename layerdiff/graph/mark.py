"""Turning tensors into outputs, and which tensors can be."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait
from layerdiff.graph.round_trip import shared_import


def new_outputs(model: Model, tensors: Iterable[str]) -> list[str]:
    """What marking these tensors appends to the model's outputs, in that order."""
    outputs = set(model.outputs)
    return [name for name in dict.fromkeys(tensors) if name not in outputs]


def mark(model: Model, tensors: Iterable[str], *, typed: bool) -> onnx.ModelProto:
    """`typed` declares each new output's type, which TensorRT needs and ONNX Runtime infers better itself."""
    new = new_outputs(model, tensors)
    if not new:
        return model.copy_proto()
    imported = shared_import(model)
    graph = imported.graph
    # A name that the graph lacks is marked all the same, and left for the runtime to refuse.
    marks = [imported.tensors.get(name) or gs.Variable(name) for name in new]
    marked = gs.Graph(graph.nodes, graph.inputs, [*graph.outputs, *marks])
    return imported.export_whole(marked, [_declared(model, name) for name in new] if typed else ())


_last_marked: "weakref.WeakKeyDictionary[Model, tuple[object, bytes]]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def marked_bytes(model: Model, tensors: Sequence[str], *, typed: bool) -> bytes:
    """The marked model, serialized. The two sides often ask for the same one, so the last is remembered."""
    if not tensors:
        return model.proto.SerializeToString()
    key = tuple(tensors), typed
    with _LOCK:
        if model not in _last_marked or _last_marked[model][0] != key:
            _last_marked[model] = key, mark(model, tensors, typed=typed).SerializeToString()
        return _last_marked[model][1]


def _declared(model: Model, name: str) -> onnx.ValueInfoProto:
    shape = model.specs[name].shape
    # Inference invents names for open sizes. A rank is all that ONNX's checker asks for.
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(likely_type(model, name)), sizes)


def likely_type(model: Model, name: str) -> np.dtype[Any]:
    """Inference stops at a plugin or a contrib operator; what follows one is most likely a float."""
    return model.specs[name].dtype or np.dtype(np.float32)


def markable(model: Model) -> list[str]:
    """Every tensor but sequences, optionals and the unused outputs of nodes whose work they would change."""
    # Inferring types is slow on a large graph, so it is done only where something may be no tensor.
    containers = any("Sequence" in node.op or "Optional" in node.op or node.op == "ZipMap" for node in model.nodes)
    outputs, names = set(model.outputs), []
    for node in model.nodes:
        for name in node.writes:
            is_tensor = not containers or (model.specs[name].tensor and not model.specs[name].optional)
            computed_anyway = name == node.writes[0] or name in model.consumers or node.op in ("Split", "TopK")
            if name in outputs or (is_tensor and computed_anyway):
                names.append(name)
    return names


def markable_in_compiler(model: Model, types: Iterable[str]) -> list[str]:
    """For a runtime that compiles the graph, and can return only these types.

    It leaves out constant, shape and quantized tensors, which break builds or move quantizers.
    """
    outputs, returnable = set(model.outputs), set(types)

    def is_safe(name: str) -> bool:
        if name in model.static or model.producer[name].has(Trait.QUANTIZES):
            return False
        return likely_type(model, name).name in returnable

    return [name for name in markable(model) if name in outputs or is_safe(name)]
