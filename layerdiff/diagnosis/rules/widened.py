"""An FP16 model on a runtime that computes it in FP32, and so passes what a GPU would not."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.diagnosis.weigh import MOST_WEIGHED, cost_of
from layerdiff.graph.float_types import computes_in_fp16
from layerdiff.judge.judgement import Event


@dataclass(frozen=True)
class WithRealRounding(Fact):
    """Rounded as its types say, the file is off by `error`. The overflows in `nodes` each take it past the limit."""

    error: float
    past_limit: bool
    nodes: Sequence[str]


def tell_what_a_gpu_does(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    side, limit = evidence.candidate, evidence.session.options.max_error
    if not side.setup.traits.widens_fp16:
        return Conclusions()
    rounded = None
    if computes_in_fp16(side.setup.model):
        rounded = evidence.emulations.as_typed()
    elif evidence.session.options.precision is Precision.FP16 and side.setup.model is evidence.model:
        rounded = evidence.emulations.to_nearest(Precision.FP16)
    if rounded is None or not evidence.outputs:
        return Conclusions()
    standing = Standing(evidence.ledger.layout, rounded, evidence.reference.seen.shipped)
    worst, is_past = standing.worst(coarse=True), bool(standing.misses(coarse=True))
    overflows = side.having(lambda judgement: judgement.event is Event.OVERFLOW) if is_past else []
    effects = evidence.weigher.own_errors(side, overflows[:MOST_WEIGHED], event_only=True)
    nodes = [side.node(name).name for name, effect in effects.items() if cost_of(effect) > limit]
    return Conclusions(notes=[WithRealRounding(worst.error if worst else 0.0, is_past, nodes)])
