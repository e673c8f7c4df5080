"""Types that ONNX's inference leaves open. It gives up on a type where it cannot tell the shape, as for STFT."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerdiff.data.spec import Spec

# ONNX has no schema for ONNX Runtime's operators. The results of these have the type of the operand at this position.
_LIKE_OPERAND = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSplitGelu"), 0),
    **dict.fromkeys(("FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits"), 0),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"), 0),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), 0),
    "SimplifiedLayerNormalization": 1,
    "EmbedLayerNormalization": 2,
    "GatherBlockQuantized": 2,
}
# But not these, by the position of the result: statistics, lengths, and caches that may be quantized.
_OF_OTHER_TYPES = {
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "GroupQueryAttention"), (1, 2)),
    **dict.fromkeys(("SimplifiedLayerNormalization", "EmbedLayerNormalization"), (1,)),
}


def schema_of(op: str, opset: int) -> Any:
    """ONNX's schema of a standard operator, or None if this opset has none."""
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


def complete_types(nodes: Iterable[onnx.NodeProto], opset: int, specs: dict[str, Spec]) -> None:
    """Fill in `specs` for the results of these nodes, which come in graph order."""
    for node in nodes:
        is_contrib = node.domain == "com.microsoft" or (node.domain, node.op_type) == (
            "",
            "SimplifiedLayerNormalization",
        )
        if not is_contrib and node.domain not in ("", "ai.onnx"):
            continue
        for position, name in enumerate(node.output):
            if name and specs[name].dtype is None and specs[name].tensor:
                dtype = _by_table(node, position, specs) if is_contrib else _by_schema(node, position, opset, specs)
                if dtype is not None:
                    specs[name] = Spec(name, dtype, None)


def _by_table(node: onnx.NodeProto, position: int, specs: Mapping[str, Spec]) -> np.dtype[Any] | None:
    at = _LIKE_OPERAND.get(node.op_type, len(node.input))
    if at >= len(node.input) or position in _OF_OTHER_TYPES.get(node.op_type, ()):
        return None
    return spec.dtype if (spec := specs.get(node.input[at])) else None


def _by_schema(node: onnx.NodeProto, position: int, opset: int, specs: Mapping[str, Spec]) -> np.dtype[Any] | None:
    """That of an operand which the operator's schema gives the same type as this result."""
    if node.op_type == "Cast":
        to = next((each.i for each in node.attribute if each.name == "to"), 0)
        return helper.tensor_dtype_to_np_dtype(to) if to in helper.get_all_tensor_dtypes() else None
    if (schema := schema_of(node.op_type, opset)) is None:
        return None
    result = schema.outputs[min(position, len(schema.outputs) - 1)]
    if not result.is_homogeneous:  # as the results of a Loop, each of which has a type of its own
        return None
    slots = zip(node.input, schema.inputs, strict=False)
    alike = [specs.get(name) for name, slot in slots if slot.type_str == result.type_str]
    return next((spec.dtype for spec in alike if spec and spec.dtype is not None and spec.tensor), None)
