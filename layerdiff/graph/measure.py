"""How large a graph's tensors are, and how much its nodes compute."""

import math
from collections.abc import Callable

from layerdiff.core.options import Shapes
from layerdiff.graph.model import Model, Node

_MATRIX_PRODUCTS = (
    *("MatMul", "MatMulInteger", "Gemm"),
    *("FusedMatMul", "FusedGemm", "GemmFastGelu", "MatMulNBits", "MatMulBnb4"),
)


def tensor_bytes(model: Model, shapes: Shapes) -> dict[str, int]:
    """For these input shapes. A tensor whose shape cannot be inferred counts as its node's largest input."""
    specs = model.infer(shapes)
    found: dict[str, int] = {}
    for name in (*shapes, *model.tensors):
        spec = specs[name]
        known = [size for size in spec.shape or () if isinstance(size, int)]
        found[name] = math.prod(known) * (4 if spec.dtype is None else spec.dtype.itemsize)
        if (spec.shape is None or len(known) < len(spec.shape)) and name in model.producer and name not in model.static:
            found[name] = max([found[name], *(found.get(each, 0) for each in model.producer[name].reads)])
    return found


def multiply_accumulates(node: Node, shape_of: Callable[[str], tuple[int, ...] | None]) -> int:
    """Of a convolution, a matrix product, attention or a recurrent layer; 0 for other nodes and unknown shapes."""
    if len(node.inputs) < 2 or not node.writes:
        return 0
    first, second, result = shape_of(node.inputs[0]), shape_of(node.inputs[1]), shape_of(node.writes[0])
    if not first or result is None:
        return 0
    if node.op in ("MultiHeadAttention", "GroupQueryAttention"):  # queries, keys and values may be packed in one
        present = shape_of(node.outputs[1]) if node.outputs[1:2] else None
        keys = present or second or first
        return 2 * math.prod(result) * keys[2 if len(keys) == 4 and keys is not first else 1]
    if not second:
        return 0
    if node.op in ("Conv", "ConvInteger", "FusedConv"):
        return math.prod(result) * math.prod(second[1:])
    if node.op == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    if node.op in _MATRIX_PRODUCTS:
        return math.prod(result) * first[-2 if node.attributes.get("transA") and len(first) > 1 else -1]
    if node.op == "Einsum":  # each index counts twice among two operands and a result, unless it is a batch index
        return math.isqrt(math.prod(first) * math.prod(second) * math.prod(result))
    if node.op == "Attention" and node.standard:
        return 2 * math.prod(result) * second[-2]
    if node.op == "Attention":  # ONNX Runtime's, which projects its input first
        return math.prod(first) * second[-1] + 2 * math.prod(result) * first[1]
    if node.op in ("RNN", "GRU", "LSTM"):
        return math.prod(first[:2]) * (math.prod(second) + math.prod(shape_of(node.inputs[2]) or (0,)))
    return 0
