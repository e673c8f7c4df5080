"""An engine's layers, counted by precision and held against the one that was expected."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerdiff.core.answers import EngineSummary, InspectedLayer
from layerdiff.core.vocabulary import Cause, LayerRole, Precision
from layerdiff.data.layers import UNKNOWN, EngineLayer
from layerdiff.diagnosis.facts import FindingFact
from layerdiff.graph.measure import multiply_accumulates
from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait

BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "fp4": 4}


@dataclass(frozen=True, kw_only=True)
class OtherPrecision(FindingFact):
    """Of an engine's `judged` layers these are not in the precision that was asked: wider ones are a fallback."""

    engine: str
    asked: Precision
    layers: Sequence[InspectedLayer]
    judged: int
    gpu_lacks_it: bool


def computing(summary: EngineSummary) -> list[InspectedLayer]:
    return [layer for layer in summary.layers if layer.role in (LayerRole.COMPUTE, LayerRole.OPAQUE)]


def has_details(summary: EngineSummary) -> bool:
    return any(layer.kind for layer in summary.layers)


def work_of(model: Model, shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """The multiply-accumulates of each product. All are 0 if any is unknown, as a share of a part would mislead."""
    specs = model.infer(shapes)

    def shape_of(name: str) -> tuple[int, ...] | None:
        shape = specs[name].shape if name in specs else None
        sizes = tuple(size for size in shape or () if isinstance(size, int))
        return sizes if sizes == shape else None

    products = [node for node in model.nodes if node.has(Trait.WORK_COUNTED) and node.writes[0] not in model.static]
    work = {node.name: multiply_accumulates(node, shape_of) for node in products}
    return work if all(work.values()) else dict.fromkeys(work, 0)


def summarize(
    label: str, layers: Sequence[EngineLayer], model: Model | None, work: Mapping[str, int], asked: Precision | None
) -> EngineSummary:
    """`work` holds the multiply-accumulates of the model's products, if there is a model."""
    rows = [_row(layer, model) for layer in layers]
    _share_out(layers, rows, work)
    summary = EngineSummary(engine=label, precision=asked, layers=rows)
    compute = computing(summary)
    counts = Counter(layer.precision for layer in compute)
    summary.layer_shares = {name: number / len(compute) for name, number in counts.most_common()}
    summary.work_shares = _work_shares(compute, sum(work.values()))
    narrowest = BITS.get(asked, 32) if asked else min((BITS.get(name, 32) for name in counts), default=32)
    summary.fallbacks = [layer.name for layer in compute if BITS.get(layer.precision, 0) > narrowest]
    summary.reformats = sum(row.role is LayerRole.REFORMAT for row in rows)
    summary.casts = sum(row.role is LayerRole.CAST for row in rows)
    return summary


def _row(layer: EngineLayer, model: Model | None) -> InspectedLayer:
    nodes = layer.nodes
    if model and not layer.listed:  # split from its name, which also holds weights and helper layers
        nodes = [name for name in nodes if name in model.by_name]
    return InspectedLayer(
        layer.name, nodes, layer.precision, layer.tf32_possible, layer.kind, layer.role, tf32=layer.tf32
    )


def _share_out(layers: Sequence[EngineLayer], rows: Sequence[InspectedLayer], work: Mapping[str, int]) -> None:
    """A product is also listed by the layers that cast its input or add its bias. It counts once, where it is done."""
    left = dict(work)
    for role in (LayerRole.COMPUTE, LayerRole.OPAQUE, LayerRole.OTHER):
        for layer, row in zip(layers, rows, strict=True):
            own = [name for name in row.nodes if name in left]
            if row.role is not role or not own:
                continue
            row.multiply_accumulates = sum(map(left.pop, own))
            if role is LayerRole.OTHER:  # a small product, inside a generated kernel that may cast as it goes
                row.role = LayerRole.COMPUTE
                if len({each.type for each in (*layer.inputs, *layer.outputs) if each.type in BITS}) != 1:
                    row.precision = UNKNOWN


def _work_shares(compute: Sequence[InspectedLayer], total: int) -> dict[str, float]:
    done: Counter[str] = Counter()
    for layer in compute:
        done[layer.precision] += layer.multiply_accumulates or 0
    if not total or not (any(done.values()) or UNKNOWN in done):
        return {}
    done[UNKNOWN] += total - done.total()
    return {name: size / total for name, size in done.most_common() if size}


def mismatches(summary: EngineSummary, fast: Sequence[str] | None) -> list[OtherPrecision]:
    """`fast` are the precisions that the GPU has, where that is known."""
    asked = summary.precision
    if asked is None:
        return []
    wanted = Precision.FP32 if asked is Precision.TF32 else asked  # a layer need not use TF32 where it may
    judged = computing(summary) or [each for each in summary.layers if each.role is LayerRole.OTHER]
    others = [each for each in judged if each.precision in BITS and each.precision != wanted]
    others += [each for each in judged if each.tf32 and asked is Precision.FP32]
    by_cause = {
        Cause.LOWER_PRECISION: [each for each in others if BITS[each.precision] <= BITS[wanted]],
        Cause.FALLBACK: [each for each in others if BITS[each.precision] > BITS[wanted]],
    }
    return [
        OtherPrecision(
            cause=cause,
            nodes=list(dict.fromkeys(name for each in layers for name in each.nodes)),
            engine=summary.engine,
            asked=asked,
            layers=layers,
            judged=len(judged),
            gpu_lacks_it=fast is not None and asked not in fast,
        )
        for cause, layers in by_cause.items()
        if layers
    ]


def is_unsure(summary: EngineSummary) -> bool:
    """Whether layers of unknown precision leave the user's question open."""
    unknown = summary.layer_shares.get(UNKNOWN, 0)
    return unknown == 1 or (unknown > 0 and summary.precision is not None)
