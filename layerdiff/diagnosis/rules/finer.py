"""What would make a run compute in FP32. That depends on where its coarse arithmetic comes from."""

from enum import Enum, auto

from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.graph.float_types import narrow_formats
from layerdiff.numerics.formats import FP32, TF32, coarsest


class Finer(Enum):
    """A way to FP32."""

    FLAG = auto()  # --precision fp32, which was not given
    WITHOUT_TF32 = auto()  # in a build that layerdiff does not make, or that did not heed the flag
    BUILD = auto()  # the same for a 16-bit format
    MODEL = auto()  # the file's own types are narrow, and its weights rounded for good
    REFERENCE = auto()  # the candidate is in FP32 already


def way_to_fp32(evidence: Evidence) -> Finer | None:
    """None if both sides compute in FP32."""
    side, asked = evidence.candidate, evidence.session.options.precision
    ours = coarsest(each.arithmetic for each in side.judgements.values() if each.coarse or each.event)
    if ours is FP32:
        return None if evidence.format is FP32 else Finer.REFERENCE
    if ours.name in narrow_formats(side.setup.model):
        return Finer.MODEL
    if side.setup.live and asked is not Precision.FP32:
        return Finer.FLAG
    return Finer.WITHOUT_TF32 if ours is TF32 else Finer.BUILD
