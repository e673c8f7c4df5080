"""The quantizers of a quantized model."""

from layerdiff.graph.model import Model


def is_quantized(model: Model) -> bool:
    return any(
        "Quantize" in node.op or node.op.startswith("QLinear") or node.op == "MatMulNBits" for node in model.nodes
    )
