"""A fixed model as an engine: how fast it is, and what the kept nodes really ran in."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.backends.capabilities import EngineBuilder, EngineFacts, Measures
from layerdiff.core.vocabulary import SIXTEEN_BIT, LayerRole, Precision
from layerdiff.data.layers import EngineLayer
from layerdiff.data.store import Store
from layerdiff.diagnosis.collect import judge_for
from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status
from layerdiff.session.observe import Observer
from layerdiff.session.session import Session


@dataclass(frozen=True)
class Built:
    """A model's outputs on all samples and, if the candidate builds engines, what was measured of that."""

    outputs: Store
    facts: EngineFacts | None = None

    @property
    def latency(self) -> float | None:
        return self.facts.latency if self.facts else None


def timed(session: Session, model: Model, *, layers: bool = False) -> Built:
    """One counted build, with the noise that the reference gets."""
    runtime = session.candidate.runtime
    if not isinstance(runtime, EngineBuilder):
        return Built(session.build(model=model))
    request = session.next_build(model=session.stand_ins.with_fixed_noise(model))
    run = runtime.run_measured(request, Measures(layers=layers, latency=True))
    return Built(run.outputs, run.facts)


def arithmetic_of(
    session: Session, fixed: Model, built: EngineFacts, nodes: Sequence[str]
) -> dict[str, Precision | None]:
    """What each of these nodes ran in, in the engine that was built from `fixed`; None where nothing shows it."""
    found: dict[str, Precision | None] = {}
    for node in nodes:
        types = {each.type for layer in built.layers if node in layer.nodes for each in layer.inputs}
        found[node] = Precision.FP32 if types == {Precision.FP32} else None
        if node in fixed.by_name and fixed.by_name[node].has(Trait.PRODUCT):
            found[node] = found[node] or _narrowed_product(node, built.layers)
    # A fused layer shows only the types at its edge, so the numbers have to tell, unless marking would make them FP32.
    unsure = [node for node in nodes if found[node] is None]
    if unsure and not session.candidate.traits.marking_may_widen:
        found |= _by_numbers(session.with_candidate_model(fixed), unsure)
    return found


def _narrowed_product(node: str, layers: Sequence[EngineLayer]) -> Precision | None:
    """TensorRT may fold the Casts around a product, and narrow its weights. Marking would undo that."""
    for layer in (each for each in layers if node in each.nodes and each.role is LayerRole.COMPUTE):
        weights = max(layer.weights, key=lambda each: each.size, default=None)
        if weights and weights.size > 1 and weights.type == layer.precision and layer.precision in SIXTEEN_BIT:
            return Precision(layer.precision)
    return None


def _by_numbers(session: Session, nodes: Sequence[str]) -> dict[str, Precision | None]:
    session.progress("Checking the kept nodes' arithmetic")
    side = session.candidate
    tensors = {node: side.model.by_name[node].writes[0] for node in nodes if node in side.model.by_name}
    markable = set(side.runtime.markable(side.model))
    observer, judge = Observer(session, side), judge_for(session, side, side.model)
    observer.observe([name for name in tensors.values() if name in markable])
    judge.judge(observer.result().trace)
    judgements, found = judge.result().judgements, {}
    for node, tensor in tensors.items():
        if (judgement := judgements.get(tensor)) and judgement.status is Status.SOUND:
            found[node] = judgement.arithmetic if judgement.coarse else Precision.FP32
    return found
