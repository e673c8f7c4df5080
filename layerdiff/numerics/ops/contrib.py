"""ONNX Runtime's own operators, which its optimizers and quantizers write into a model."""

from layerdiff.numerics.ops import contrib_attention, contrib_norms, fused, packed_weights, rotary
from layerdiff.numerics.ops.base import Kernel

_MICROSOFT: dict[str, Kernel] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), fused.gelu),
    "QuickGelu": fused.quick_gelu,
    "BiasSplitGelu": fused.split_gelu,
    "FusedConv": fused.conv,
    "FusedGemm": fused.gemm,
    "FusedMatMul": fused.matmul,
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), contrib_norms.skip),
    "EmbedLayerNormalization": contrib_norms.embedding,
    "Attention": contrib_attention.packed,
    "MultiHeadAttention": contrib_attention.multi_head,
    "GroupQueryAttention": contrib_attention.grouped,
    "RotaryEmbedding": rotary.contrib,
    "MatMulNBits": packed_weights.matmul,
    "MatMulBnb4": packed_weights.bnb4,
    "GatherBlockQuantized": packed_weights.gather,
}
KERNELS: dict[tuple[str, str], Kernel] = {
    **{("com.microsoft", op): kernel for op, kernel in _MICROSOFT.items()},
    ("", "SimplifiedLayerNormalization"): contrib_norms.simplified,
}
