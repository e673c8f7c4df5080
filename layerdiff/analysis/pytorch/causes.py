"""Why some ONNX nodes do not compute what PyTorch did. A cause is named only where the capture shows it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.findings.case import quoted
from layerdiff.analysis.replay.sweep import Sweep
from layerdiff.backends.pytorch import PyTorch
from layerdiff.core.text import dims, listing
from layerdiff.data.capture import Step
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.quantizers import grid_of
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.stats import distance

FROZEN_SHAPE = "Export with dynamic shapes for that axis, and keep sizes as tensors: no int() or len() on them."
UNSTABLE = {
    "training": ("is in training mode", "Call module.eval() before you export or compare."),
    "state": (
        "changes its own buffers as it runs, as a quantizer does while its observer is on",
        "Switch that off before you export or compare, e.g. module.apply(torch.ao.quantization.disable_observer).",
    ),
    "random": (
        "gives another result each time that it runs",
        "Remove the randomness or the state, or make it an input.",
    ),
}


@dataclass
class Cause:
    kind: str  # those of one kind in `UNSTABLE` have one root
    sentence: str = ""
    advice: str = "Compare the node with that code, and export again."
    node: Node | None = None  # narrower than the unit
    step: Step | None = None


def diagnose(sweep: Sweep, name: str, span: list[Step]) -> Cause:
    if step := next((step for step in span if step.unstable), None):
        return Cause(str(step.unstable), step=step)
    found = _quantizer(sweep, name, span) or _branch(sweep, span) or _weights(sweep, name, span) or _shape(sweep, name)
    return found or Cause("other")


def grid_differences(model: Model, dequantize: Node, step: Step, shape: tuple[int, ...]) -> list[str]:
    """How a Q/DQ pair's parameters differ from those that PyTorch's quantizer ran with."""
    grid, settings = grid_of(model, dequantize, shape), step.settings
    if grid is None:
        return []
    found, limits, theirs = [], grid.limits, (settings["quant_min"], settings["quant_max"])
    if (clip := model.producer.get(dequantize.inputs[0])) and clip.op == "Clip":
        bounds = [model.value(name) for name in [*clip.inputs, "", ""][1:3]]
        limits = tuple(limit if bound is None else float(bound) for limit, bound in zip(limits, bounds, strict=True))  # type: ignore[assignment]
    if limits != theirs:
        found.append(f"its range is {limits[0]:g} to {limits[1]:g}, where PyTorch's is {theirs[0]} to {theirs[1]}")
    axis, ours = settings.get("axis", settings.get("ch_axis", 0)), dequantize.attributes.get("axis", 1)
    if grid.scale.size > 1 and np.size(settings["scale"]) > 1 and axis % len(shape) != ours % len(shape):
        found.append(f"its axis is {ours}, where PyTorch's is {axis}")
    for label, values in (("scale", grid.scale), ("zero_point", grid.zero)):
        wanted, values = np.ravel(settings[label]), values.reshape(-1)
        if wanted.size != values.size and 1 not in (wanted.size, values.size):
            found.append(f"it has {values.size} values of {label}, where PyTorch has {wanted.size}")
        elif not np.allclose(values, wanted, rtol=1e-6, atol=0):
            values, wanted = np.broadcast_arrays(values, wanted)
            at = np.abs(values - wanted).argmax()
            found.append(f"its {label.replace('_', ' ')} is {values[at]:.6g}, where PyTorch's is {wanted[at]:.6g}")
    return found


def _quantizer(sweep: Sweep, name: str, span: list[Step]) -> Cause | None:
    unit, theirs = sweep.units[name], [step for step in span if step.quantizes]
    ours = [node for node in unit.nodes if node.op == "QuantizeLinear"]
    if ours and not theirs:
        sentence = f"{ours[0]} quantizes, but in PyTorch that quantizer is off."
        return Cause("quantizer off", sentence, "Enable it in the module, or export with it off too.", ours[0])
    if theirs and not any(node.op == "DequantizeLinear" for node in unit.nodes):
        sentence = f'In PyTorch the quantizer "{theirs[0].module}" is on, but the file has none there.'
        return Cause(
            "quantizer off", sentence, "Export with it enabled, or switch it off in the module.", step=theirs[0]
        )
    if theirs and unit.last.op == "DequantizeLinear":
        shape = unit.store.shape(name, sweep.judgements[name].sample)
        if differences := grid_differences(sweep.model, unit.last, theirs[-1], shape):
            advice = "Export from the calibrated module, with a range that ONNX can say: -128 to 127, or 0 to 255."
            return Cause(
                "grid", f"The quantizers differ: {listing(differences)}.", advice, (ours or [unit.last])[-1], theirs[-1]
            )
    return None


def _branch(sweep: Sweep, span: list[Step]) -> Cause | None:
    assert sweep.job.paired
    steps = sweep.job.paired.capture.steps
    before = {steps[key].decided_at for step in span for key in step.parents if steps[key] not in span}
    # The module looked at a value after the last tensor that still agrees.
    step = next((step for step in span if step.decided_at and step.decided_at not in before), None)
    if step is None:
        return None
    sentence = (
        f"The module reads a tensor's value into Python at {step.decided_at}. The export froze the branch, or the "
        "number, that its example input gave."
    )
    return Cause("branch", sentence, "Write it with tensors: torch.where, or torch.cond.", step=step)


def _forms(span: list[Step], weights: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    """PyTorch's weights, and what they become when a batch norm is folded into the layer before it."""
    yield from weights.items()
    for before, norm in itertools.pairwise(span):
        own, first = ({name.rpartition(".")[2]: weights[name] for name in step.weights} for step in (norm, before))
        if "eps" in norm.settings and "running_var" in own and "weight" in first:
            gain = own.get("weight", 1) / np.sqrt(own["running_var"] + norm.settings["eps"])
            if len(gain) == len(first["weight"]):
                yield before.weights[0], (first["weight"].T * gain).T
                yield norm.weights[0], (first.get("bias", 0) - own["running_mean"]) * gain + own.get("bias", 0)


def _weights(sweep: Sweep, name: str, span: list[Step]) -> Cause | None:
    backend, model = sweep.subject.backend, sweep.model
    assert isinstance(backend, PyTorch)
    names = list(dict.fromkeys(each for step in span for each in step.weights))
    forms = list(_forms(span, backend.weights(names).sample(0))) if names else []
    differing: dict[str, tuple[Node, str]] = {}
    for node in sweep.units[name].nodes:
        for stored in node.reads:
            values = model.value(stored)
            if values is None or not is_unquantized_float(values) or values.size < 2 or node.op == "Identity":
                continue
            # Exporters transpose, split and regroup weights, so only the values themselves are compared.
            parts = [
                (label, part)
                for label, whole in forms
                if whole.size % values.size == 0 and whole.size <= 4 * values.size
                for part in whole.reshape(-1, values.size)
            ]
            ordered = np.sort(values, None)
            slack = 1e-5 * np.abs(ordered).max()
            if parts and not any(np.allclose(np.sort(part), ordered, rtol=1e-5, atol=slack) for _, part in parts):
                differing[stored] = node, parts[-1][0]
    if not differing:
        return _reordered(sweep, name, forms)
    readers = {node for node, _ in differing.values()}
    sentence = (
        f"The file's weights {quoted(list(differing))} are not the module's "
        f"{quoted([label for _, label in differing.values()])}."
    )
    return Cause(
        "weights",
        sentence,
        "Load the same checkpoint on both sides, or export again.",
        readers.pop() if len(readers) == 1 else None,
    )


def _reordered(sweep: Sweep, name: str, forms: list[tuple[str, Array]]) -> Cause | None:
    """The same values may lie in another order. Putting the module's in their place shows whether that is the cause."""
    unit, judgement = sweep.units[name], sweep.judgements[name]
    actual, replay = unit.store.get(name, judgement.sample), sweep.replay(name, judgement.sample)
    for node, (label, whole) in itertools.product(unit.working, forms):
        for stored, theirs in itertools.product(node.reads, (whole, whole.T) if whole.ndim > 1 else ()):
            if (ours := sweep.model.value(stored)) is None or ours.size != whole.size:
                continue
            swap = {stored: theirs.reshape(ours.shape)}
            with np.errstate(all="ignore"):
                cured = replay.with_operands(lambda operands, swap=swap: operands | swap)[name]  # type: ignore[misc]
            if distance(cured, actual) < (judgement.own_error or 0) / 100:
                sentence = f'The file\'s weights "{stored}" are the module\'s "{label}" in another order.'
                return Cause("order", sentence, "Undo the change of layout, or export again.", node)
    return None


def _shape(sweep: Sweep, name: str) -> Cause | None:
    model, unit, judgement, inputs = sweep.model, sweep.units[name], sweep.judgements[name], sweep.job.inputs
    fixed = [
        node
        for node in unit.nodes
        if node.has(Trait.TAKES_SIZES) and all(model.value(each) is not None for each in node.reads[1:])
    ]
    if "shape" in judgement.reason and fixed:
        return Cause("shape", f"{fixed[0]} holds a constant size, frozen at export.", FROZEN_SHAPE, fixed[0])

    def shapes(sample: int) -> str:
        return listing(dims(inputs.shape(each, sample)) for each in inputs.names)

    sound = {shapes(each): sweep.again(name, each).status == "sound" for each in range(min(len(inputs), 16))}
    if (right := [each for each, holds in sound.items() if holds]) and shapes(judgement.sample) not in right:
        sentence = (
            f"It is right for inputs of {right[0]} and wrong for {shapes(judgement.sample)}: "
            "a size was frozen at export."
        )
        return Cause("shape", sentence, FROZEN_SHAPE)
    return None
