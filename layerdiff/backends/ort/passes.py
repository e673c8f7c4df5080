"""The names of ONNX Runtime's optimization levels and passes."""

import re

LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
# Rewrite rules run inside one transformer, whose log does not name them. Unknown names do no harm.
_RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout", "ExpandElimination"),
    *("CastElimination", "CastChainElimination", "PreShapeNodeElimination", "NoopElimination", "DivMulFusion"),
    *("FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion", "ConvMulFusion"),
    *("ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ClipQuantRewrite"),
    "ReluQuantRewrite",
)


def passes_in(log: str) -> tuple[list[str], list[str]]:
    """From a verbose run's log: the passes that changed the model, and the other known ones."""
    applied = re.findall(r"GraphTransformer (\w+) modified: (\d)", log)
    # A rule is a finer cure than the transformer that holds it.
    changing = dict.fromkeys(name for name, modified in applied if modified == "1" and "RuleBased" not in name)
    known = dict.fromkeys((*_RULES, *(name for name, _ in applied)))
    return list(changing), [name for name in known if name not in changing]
