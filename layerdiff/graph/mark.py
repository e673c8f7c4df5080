"""Turning tensors into outputs.

Graphsurgeon declares the new outputs, and they are appended to an otherwise untouched graph: a whole round trip
through it drops node metadata and overridable inputs, and fails on some valid models.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait


def mark(model: Model, tensors: Iterable[str], *, typed: bool) -> onnx.ModelProto:
    """`typed` declares each new output's type, which TensorRT needs and ONNX Runtime infers better itself."""
    proto = model.copy_proto()
    outputs = set(model.outputs)
    variables = [
        _declared(model, name) if typed else gs.Variable(name) for name in dict.fromkeys(tensors) if name not in outputs
    ]
    for value in gs.export_onnx(gs.Graph(outputs=variables), do_type_check=False).graph.output:
        if not typed:
            value.ClearField("type")
        proto.graph.output.append(value)
    return proto


def _declared(model: Model, name: str) -> gs.Variable:
    shape = model.specs[name].shape
    # Inference invents names for open sizes. A rank is all that ONNX's checker asks for.
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return gs.Variable(name, onnx.helper.np_dtype_to_tensor_dtype(_likely_type(model, name)), sizes)


def _likely_type(model: Model, name: str) -> np.dtype[Any]:
    """Inference stops at a plugin or a contrib operator; what follows one is most likely a float."""
    return model.specs[name].dtype or np.dtype(np.float32)


def markable(model: Model) -> list[str]:
    """Every tensor but sequences, optionals and the unused outputs of nodes whose work they would change."""
    sequences = any("Sequence" in node.op or "Optional" in node.op or node.op == "ZipMap" for node in model.nodes)
    outputs = set(model.outputs)
    return [
        name
        for node in model.nodes
        for name in node.writes
        if name in outputs
        or (
            (not sequences or (model.specs[name].tensor and not model.specs[name].optional))
            and (name == node.writes[0] or name in model.consumers or node.op in ("Split", "TopK"))
        )
    ]


def markable_in_tensorrt(model: Model, *, safe: bool = False) -> list[str]:
    """Leaves out constant, shape and quantized tensors, which break builds or move quantizers.

    `safe` also leaves out the types that older versions, or their tools, cannot return.
    """
    kinds = ("float32", "float16", "int32") if safe else ("float32", "float16", "bfloat16", "int32", "int64", "bool")
    outputs = set(model.outputs)
    return [
        name
        for name in markable(model)
        if name in outputs
        or (
            name not in model.static
            and not model.producer[name].has(Trait.QUANTIZES)
            and _likely_type(model, name).name in kinds
        )
    ]
