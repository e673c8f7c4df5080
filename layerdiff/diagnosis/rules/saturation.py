"""ONNX Runtime's integer kernels, where they overflow 16 bits: on x86 without VNNI."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.backends.base import Request
from layerdiff.backends.capabilities import SaturatingKernels
from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import Cause
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.fused_integers import saturating_when_fused
from layerdiff.diagnosis.limit import error_of
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.graph.quantizers import is_quantized
from layerdiff.judge.integers import SATURATED
from layerdiff.session.session import Session


@dataclass(frozen=True)
class Saturation(Fact):
    """Saturating sums reproduce these nodes' results, or what a `fused` kernel makes of one."""

    nodes: Sequence[str]
    cost: float
    fused: bool


@dataclass(frozen=True)
class OtherIntegerKernels(Fact):
    """The runtime's other integer kernels move the outputs by this much, and no saturating sum was seen to be why."""

    distance: float


@dataclass(frozen=True, kw_only=True)
class CostlySaturation(FindingFact):
    """Saturation that by itself takes an output past its limit."""

    cause: Cause = Cause.OVERFLOW
    saturation: Saturation


def find_saturation(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    session, side = evidence.session, evidence.candidate
    seen = side.having(lambda judgement: judgement.detail == SATURATED)
    exact = _without_saturation(session)
    costs = {name: _in_worst_sample(evidence, name, exact) for name in evidence.outputs} if exact else {}
    cost = max(costs.values(), default=0.0)
    fused = saturating_when_fused(evidence) if cost and not seen else None
    if not seen and not fused:
        return Conclusions(notes=[OtherIntegerKernels(cost)] if cost > session.options.max_error else [])
    saturation = Saturation([fused.name] if fused else [side.node(name).name for name in seen], cost, bool(fused))
    measured = Conclusions(stepped=True, unsaturated=exact if cost else None)
    past = [name for name in so_far.past_limit(evidence) if costs.get(name, 0) > session.options.max_error]
    if not past or session.quantized:
        return measured + Conclusions(notes=[saturation])
    finding = CostlySaturation(nodes=saturation.nodes[:1], tensor=(seen or past)[0], saturation=saturation)
    return measured + Conclusions(findings=[finding], accounted=past)


def _in_worst_sample(evidence: Evidence, name: str, exact: Store) -> float:
    shipped = evidence.candidate.seen.shipped
    layout = evidence.ledger.layout
    return max(
        error_of(layout, name, at, shipped.get(name, at), exact.get(name, at)) for at in evidence.session.samples
    )


def _without_saturation(session: Session) -> Store | None:
    runtime, model = session.candidate.source, session.candidate.model
    if not isinstance(runtime, SaturatingKernels) or not is_quantized(model):
        return None
    try:
        return session.run_on(runtime, Request(model, session.inputs), runtime.run_without_saturation)
    except RunFailure:
        return None
