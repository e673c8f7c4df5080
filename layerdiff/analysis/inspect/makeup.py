"""An engine's layers, counted by precision."""

from collections import Counter
from collections.abc import Mapping, Sequence

from layerdiff.core.answers import EngineSummary, InspectedLayer
from layerdiff.core.text import count, listing, percent
from layerdiff.data.layers import UNKNOWN, EngineLayer

BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "fp4": 4}


def computing(makeup: EngineSummary) -> list[InspectedLayer]:
    return [layer for layer in makeup.layers if layer.role in ("compute", "opaque")]


def describe(label: str, layers: Sequence[EngineLayer], work: Mapping[str, int], asked: str | None) -> EngineSummary:
    """`work` holds the multiply-accumulates of the model's products, if there is a model."""
    kernels = [
        InspectedLayer(each.name, each.nodes, each.precision, each.tf32_possible, each.kind, each.role)
        for each in layers
    ]
    makeup = EngineSummary(engine=label, precision=asked, layers=kernels)
    _share_out(layers, kernels, work)
    compute = computing(makeup)
    counts = Counter(layer.precision for layer in compute)
    makeup.layer_shares = {name: number / len(compute) for name, number in counts.most_common()}
    if total := sum(work.values()):
        done: Counter[str] = Counter()
        for layer in compute:
            done[layer.precision] += layer.multiply_accumulates or 0
        if any(done.values()) or UNKNOWN in counts:
            done[UNKNOWN] += total - done.total()
            makeup.work_shares = {name: size / total for name, size in done.most_common() if size}
    lowest = BITS.get(asked or "", 32) if asked else min((BITS.get(name, 32) for name in counts), default=32)
    makeup.fallbacks = [layer.name for layer in compute if BITS.get(layer.precision, 0) > lowest]
    makeup.reformats, makeup.casts = (sum(each.role == role for each in kernels) for role in ("reformat", "cast"))
    return makeup


def _share_out(layers: Sequence[EngineLayer], kernels: Sequence[InspectedLayer], work: Mapping[str, int]) -> None:
    """A product is also listed by the layers that cast its input or add its bias. It counts once, where it is done."""
    left = dict(work)
    for role in ("compute", "opaque", "other"):
        for layer, kernel in zip(layers, kernels, strict=True):
            if kernel.role != role or not (own := [name for name in kernel.nodes if name in left]):
                continue
            kernel.multiply_accumulates = sum(map(left.pop, own))
            if role == "other":  # a small product, inside a generated kernel that may cast as it goes
                types = {each.type for each in (*layer.inputs, *layer.outputs) if each.type in BITS}
                kernel.role, kernel.precision = "compute", kernel.precision if len(types) == 1 else UNKNOWN


def label_of(precision: str) -> str:
    return "an unknown precision" if precision == UNKNOWN else precision.upper()


def sentence(makeup: EngineSummary) -> str:
    compute = computing(makeup)
    if not any(layer.kind for layer in makeup.layers):
        return f"The precision of all {count(len(compute), 'layer')} is unknown."
    extras = f"{count(makeup.reformats, 'reformat')} and {count(makeup.casts, 'cast')}"
    if not compute:
        types = listing(dict.fromkeys(each.precision.upper() for each in makeup.layers if each.precision in BITS))
        return f"It has no convolution or matrix product. Its layers read {types or 'no floats'}. It has {extras}."
    parts = []
    for name in {**makeup.layer_shares, **makeup.work_shares}:
        layers, work = makeup.layer_shares.get(name, 0.0), makeup.work_shares.get(name)
        of_work = "" if work is None else f" ({percent(work)} of the multiply-accumulates)"
        parts.append(f"{percent(layers)} in {label_of(name)}{of_work}")
    fell = [layer for layer in compute if layer.name in makeup.fallbacks]
    names = listing((f'"{(layer.nodes or [layer.name])[0]}"' for layer in fell), 3)
    fallen = f" {len(fell)} fell back to {listing(dict.fromkeys(label_of(each.precision) for each in fell))}: {names}."
    return f"Of {count(len(compute), 'compute layer')}, {listing(parts, 6)}.{fallen * bool(fell)} It has {extras}."
