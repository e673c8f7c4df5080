"""Why some ONNX nodes do not compute what PyTorch did. A cause is named only where the capture shows it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.backends.base import Framework
from layerdiff.data.capture import Instability, Paired, Step
from layerdiff.diagnosis.evidence import SideEvidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.graph.bodies import CONTROL_FLOW
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.quantizers import grid_of
from layerdiff.judge.judgement import Status, Why
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.stats import distance

_SAME_WEIGHTS = 1e-5  # relative; folding a batch norm in FP32 costs a few roundings
_MOST_PARTS = 4  # that an exporter splits one weight into: the gates of an LSTM
_CURED = 100  # times less error, once the module's weights are put in
_MOST_SAMPLES = 16  # that are judged again, in search of a shape for which the export is right
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class ExportCause:
    """This class itself says that no cause was found. `node` and `step` narrow the place down, where they can."""

    node: Node | None = None
    step: Step | None = None


@dataclass(frozen=True, kw_only=True)
class Unstable(ExportCause):
    """The module does not give the same result twice."""

    instability: Instability


@dataclass(frozen=True, kw_only=True)
class QuantizerOff(ExportCause):
    """Only one side quantizes here: the file, at `node`, or else the module, at `step`."""


@dataclass(frozen=True)
class OtherRange(Fact):
    """The least and the greatest code, in the file and in PyTorch."""

    ours: tuple[float, float]
    theirs: tuple[int, int]


@dataclass(frozen=True)
class OtherAxis(Fact):
    """The axis of a quantizer's channels, in the file and in PyTorch."""

    ours: int
    theirs: int


@dataclass(frozen=True)
class OtherLength(Fact):
    """How many scales or zero points there are, in the file and in PyTorch."""

    parameter: str
    ours: int
    theirs: int


@dataclass(frozen=True)
class OtherValue(Fact):
    """The scale or zero point that differs most, in the file and in PyTorch."""

    parameter: str
    ours: float
    theirs: float


GridDifference = OtherRange | OtherAxis | OtherLength | OtherValue


@dataclass(frozen=True, kw_only=True)
class OtherGrid(ExportCause):
    """Both sides quantize, with other parameters."""

    differences: Sequence[GridDifference]


@dataclass(frozen=True, kw_only=True)
class FrozenBranch(ExportCause):
    """At this line the module reads a tensor's value into Python."""

    line: str


@dataclass(frozen=True, kw_only=True)
class OtherWeights(ExportCause):
    """The file's weights, each with the module's that it should be."""

    weights: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class ReorderedWeights(ExportCause):
    """The file has the module's values in another order."""

    ours: str
    theirs: str


@dataclass(frozen=True, kw_only=True)
class FrozenSize(ExportCause):
    """`node` gives a wrong shape from constant sizes."""


@dataclass(frozen=True, kw_only=True)
class WrongForSomeShapes(ExportCause):
    """The inputs' shapes in a sample for which it is right, and in one for which it is wrong."""

    right: Shapes
    wrong: Shapes


def diagnose(side: SideEvidence, paired: Paired, name: str) -> ExportCause:
    span = paired.span(name)
    for step in span:
        if step.unstable:
            return Unstable(instability=step.unstable, step=step)
    has_branches = any(node.op in CONTROL_FLOW for node in side.stretches[name].nodes)  # then none was frozen
    found = _quantizer(side, name, span) or (None if has_branches else _branch(paired, span))
    found = found or _weights(side, name, span) or _shape(side, name)
    return found or ExportCause()


def grid_differences(model: Model, dequantize: Node, step: Step, shape: tuple[int, ...]) -> list[GridDifference]:
    """How a Q/DQ pair's parameters differ from those that PyTorch's quantizer ran with."""
    grid, settings = grid_of(model, dequantize, shape), step.settings
    if grid is None:
        return []
    found: list[GridDifference] = []
    limits, their_limits = _clipped(model, dequantize, grid.limits), (settings["quant_min"], settings["quant_max"])
    if limits != their_limits:
        found.append(OtherRange(limits, their_limits))
    axis, their_axis = dequantize.attributes.get("axis", 1), settings.get("axis", settings.get("ch_axis", 0))
    if grid.scale.size > 1 and np.size(settings["scale"]) > 1 and axis % len(shape) != their_axis % len(shape):
        found.append(OtherAxis(axis, their_axis))
    for parameter, values in (("scale", grid.scale), ("zero_point", grid.zero)):
        ours, theirs = values.reshape(-1), np.ravel(settings[parameter])
        if theirs.size != ours.size and 1 not in (theirs.size, ours.size):
            found.append(OtherLength(parameter, ours.size, theirs.size))
        elif not np.allclose(ours, theirs, rtol=1e-6, atol=0):
            ours, theirs = np.broadcast_arrays(ours, theirs)
            at = np.abs(ours - theirs).argmax()
            found.append(OtherValue(parameter, float(ours[at]), float(theirs[at])))
    return found


def _clipped(model: Model, dequantize: Node, limits: tuple[float, float]) -> tuple[float, float]:
    """An exporter narrows a type's range with a Clip on the codes."""
    clip = model.producer.get(dequantize.inputs[0])
    if clip is None or clip.op != "Clip":
        return limits
    low, high = (model.value(name) for name in clip.padded_inputs(3)[1:3])
    return limits[0] if low is None else float(low), limits[1] if high is None else float(high)


def _quantizer(side: SideEvidence, name: str, span: list[Step]) -> ExportCause | None:
    stretch, theirs = side.stretches[name], [step for step in span if step.quantizes]
    ours = [node for node in stretch.nodes if node.op == "QuantizeLinear"]
    if ours and not theirs:
        return QuantizerOff(node=ours[0])
    if theirs and not any(node.op == "DequantizeLinear" for node in stretch.nodes):
        return QuantizerOff(step=theirs[0])
    if theirs and stretch.last.op == "DequantizeLinear":
        shape = stretch.store.shape(name, side.judgements[name].sample)
        if differences := grid_differences(side.model, stretch.last, theirs[-1], shape):
            return OtherGrid(differences=differences, node=ours[-1] if ours else stretch.last, step=theirs[-1])
    return None


def _branch(paired: Paired, span: list[Step]) -> ExportCause | None:
    """Whether the module looked at a value after the last tensor that still agrees."""
    steps = paired.capture.steps
    before = {steps[key].decided_at for step in span for key in step.parents if steps[key] not in span}
    for step in span:
        if step.decided_at and step.decided_at not in before:
            return FrozenBranch(line=step.decided_at, step=step)
    return None


def _forms(span: list[Step], weights: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    """PyTorch's weights, and what they become when a batch norm is folded into the layer before it."""

    def by_role(step: Step) -> dict[str, Any]:
        return {name.rpartition(".")[2]: weights[name] for name in step.weights}

    yield from weights.items()
    for before, after in itertools.pairwise(span):
        layer, norm = by_role(before), by_role(after)
        if "eps" in after.settings and "running_var" in norm and "weight" in layer:
            gain = norm.get("weight", 1) / np.sqrt(norm["running_var"] + after.settings["eps"])
            if len(gain) == len(layer["weight"]):
                yield before.weights[0], (layer["weight"].T * gain).T
                yield after.weights[0], (layer.get("bias", 0) - norm["running_mean"]) * gain + norm.get("bias", 0)


def _weights(side: SideEvidence, name: str, span: list[Step]) -> ExportCause | None:
    module = side.setup.source
    assert isinstance(module, Framework)
    names = list(dict.fromkeys(each for step in span for each in step.weights))
    forms = list(_forms(span, module.weights(names).sample(0))) if names else []
    differing, readers = {}, {}
    for node in side.stretches[name].nodes:
        for stored in node.reads:
            if node.op != "Identity" and (theirs := _unmatched(side.model.value(stored), forms)):
                differing[stored], readers[stored] = theirs, node
    if not differing:
        return _reordered(side, name, forms)
    nodes = set(readers.values())
    return OtherWeights(weights=differing, node=nodes.pop() if len(nodes) == 1 else None)


def _unmatched(values: Array | None, forms: Sequence[tuple[str, Array]]) -> str | None:
    """If some of the module's weights could be these, and none is: the name of one.

    Exporters transpose, split and regroup weights, so only the values themselves are compared.
    """
    if values is None or not is_unquantized_float(values) or values.size < 2:
        return None
    fitting = [
        (label, x) for label, x in forms if x.size % values.size == 0 and 0 < x.size <= _MOST_PARTS * values.size
    ]
    ordered = np.sort(values, None)
    slack = _SAME_WEIGHTS * np.abs(ordered).max()
    parts = (part for _, whole in fitting for part in whole.reshape(-1, values.size))
    if not fitting or any(np.allclose(np.sort(part), ordered, rtol=_SAME_WEIGHTS, atol=slack) for part in parts):
        return None
    return fitting[-1][0]


def _reordered(side: SideEvidence, name: str, forms: Sequence[tuple[str, Array]]) -> ExportCause | None:
    """The same values may lie in another order. Putting the module's in their place shows whether that is the cause."""
    judgement = side.judgements[name]
    actual, replay = side.observed(name, judgement.sample), side.replay(name, judgement.sample)

    def cures(stored: str, values: Array) -> bool:
        with np.errstate(all="ignore"):
            result = replay.with_operands(lambda operands: operands | {stored: values})[name]
        return distance(result, actual) < (judgement.own_error or 0) / _CURED

    matrices = [(label, theirs) for label, theirs in forms if theirs.ndim > 1]
    for node, (label, theirs) in itertools.product(side.stretches[name].working, matrices):
        for stored in node.reads:
            ours = side.model.value(stored)
            if ours is None or ours.size != theirs.size:
                continue
            if any(cures(stored, form.reshape(ours.shape)) for form in (theirs, theirs.T)):
                return ReorderedWeights(ours=stored, theirs=label, node=node)
    return None


def _shape(side: SideEvidence, name: str) -> ExportCause | None:
    model, judgement, inputs = side.model, side.judgements[name], side.inputs
    if judgement.reason and judgement.reason.why is Why.WRONG_SHAPE:
        for node in side.stretches[name].nodes:
            if node.has(Trait.TAKES_SIZES) and all(model.value(each) is not None for each in node.reads[1:]):
                return FrozenSize(node=node)

    def shapes(sample: int) -> Shapes:
        return tuple(inputs.shape(each, sample) for each in inputs.names)

    samples = range(min(len(inputs), _MOST_SAMPLES))
    sound = {shapes(sample): side.on_sample(name, sample).status is Status.SOUND for sample in samples}
    right = [each for each, holds in sound.items() if holds]
    if right and shapes(judgement.sample) not in right:
        return WrongForSomeShapes(right=right[0], wrong=shapes(judgement.sample))
    return None
