"""The types of ONNX Runtime's own operators, for which ONNX has no schema. They follow its ContribOperators.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx

DOMAIN = "com.microsoft"


@dataclass(frozen=True)
class Signature:
    """An operator whose float operands and results all have the type of the operand at `like`, but for these.

    `other_results` holds, by position, a result's own type, or the operand whose type it has if that is given.
    """

    like: int = 0
    other_results: Mapping[int, str | int] = field(default_factory=dict)
    fp32_operands: tuple[int, ...] = ()
    has_bf16: bool = True

    def follows(self, result: int) -> bool:
        return not isinstance(self.other_results.get(result), str)


_STATISTICS = {1: "float32", 2: "float32"}
_MICROSOFT = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "GemmFastGelu", "RotaryEmbedding"), Signature()),
    **dict.fromkeys(("FusedMatMul", "MatMulNBits", "MatMulBnb4", "Attention", "MultiHeadAttention"), Signature()),
    **dict.fromkeys(
        (
            *("BiasAdd", "BiasSoftmax", "BiasSplitGelu", "GroupNorm", "SkipGroupNorm", "FusedConv", "FusedGemm"),
            *("RelativePositionBias", "GatedRelativePositionBias", "DecoderMaskedMultiHeadAttention"),
        ),
        Signature(has_bf16=False),
    ),
    "SkipLayerNormalization": Signature(other_results=_STATISTICS),
    "SkipSimplifiedLayerNormalization": Signature(other_results=_STATISTICS),
    "EmbedLayerNormalization": Signature(like=2, other_results={1: "int32"}, has_bf16=False),
    "GroupQueryAttention": Signature(other_results={1: 3, 2: 4}, fp32_operands=(12, 13)),  # its cache may be quantized
    "GatherBlockQuantized": Signature(like=2),
}
_SIGNATURES = {
    **{(DOMAIN, op): signature for op, signature in _MICROSOFT.items()},
    ("", "SimplifiedLayerNormalization"): Signature(like=1, other_results={1: "float32"}),
}


def signature_of(node: onnx.NodeProto) -> Signature | None:
    return _SIGNATURES.get((node.domain, node.op_type))
