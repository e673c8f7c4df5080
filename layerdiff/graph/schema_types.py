"""Types that ONNX's inference leaves open. It gives up on a type where it cannot tell the shape, as for STFT."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerdiff.data.spec import Spec
from layerdiff.graph.contrib import Signature, signature_of

_ONLY_TYPES = {"tensor(bool)": np.dtype(bool), "tensor(int64)": np.dtype(np.int64)}  # of comparisons, sizes and indices


def schema_of(op: str, opset: int) -> Any:
    """ONNX's schema of a standard operator, or None if this opset has none."""
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


def complete_types(nodes: Iterable[onnx.NodeProto], opset: int, specs: dict[str, Spec]) -> None:
    """Fill in `specs` for the results of these nodes, which come in graph order."""
    for node in nodes:
        signature = signature_of(node)
        if signature is None and node.domain not in ("", "ai.onnx"):
            continue
        for position, name in enumerate(node.output):
            if not name or specs[name].dtype is not None or not specs[name].tensor:
                continue
            if signature:
                dtype = _by_signature(node, position, signature, specs)
            else:
                dtype = _by_schema(node, position, opset, specs)
            if dtype is not None:
                specs[name] = Spec(name, dtype, None)


def _by_signature(
    node: onnx.NodeProto, position: int, signature: Signature, specs: Mapping[str, Spec]
) -> np.dtype[Any] | None:
    own = signature.other_results.get(position, signature.like)
    if isinstance(own, str):
        return np.dtype(own)
    given = [node.input[at] for at in (own, signature.like) if at < len(node.input) and node.input[at] in specs]
    return specs[given[0]].dtype if given else None


def _by_schema(node: onnx.NodeProto, position: int, opset: int, specs: Mapping[str, Spec]) -> np.dtype[Any] | None:
    """That of an operand which the operator's schema gives the same type as this result."""
    if node.op_type == "Cast":
        to = next((each.i for each in node.attribute if each.name == "to"), 0)
        return helper.tensor_dtype_to_np_dtype(to) if to in helper.get_all_tensor_dtypes() else None
    if node.op_type == "ConstantOfShape":
        filler = next((each.t.data_type for each in node.attribute), onnx.TensorProto.FLOAT)
        return helper.tensor_dtype_to_np_dtype(filler) if filler in helper.get_all_tensor_dtypes() else None
    if (schema := schema_of(node.op_type, opset)) is None:
        return None
    result = schema.outputs[min(position, len(schema.outputs) - 1)]
    if not result.is_homogeneous:  # as the results of a Loop, each of which has a type of its own
        return None
    if len(result.types) == 1 and (only := min(result.types)) in _ONLY_TYPES:
        return _ONLY_TYPES[only]
    slots = zip(node.input, schema.inputs, strict=False)
    alike = [specs.get(name) for name, slot in slots if slot.type_str == result.type_str]
    return next((spec.dtype for spec in alike if spec and spec.dtype is not None and spec.tensor), None)
