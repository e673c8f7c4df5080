"""Saturation in the integer kernels that Q/DQ nodes are fused into. Marking undoes those, so one is run alone."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from layerdiff.backends.base import Request
from layerdiff.core.errors import RunFailure
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.graph.cut import cut_for_values, sources
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.quantizers import grid_of
from layerdiff.judge.integers import FLOAT_SLACK, STEP_SLACK, along_columns, is_within, lost_to_saturation
from layerdiff.numerics.formats import Array
from layerdiff.numerics.quantize import Grid

_MOST_TRIED = 8  # products; a runtime fuses most of them, and each costs a session of a few nodes


@dataclass(frozen=True)
class _Prediction:
    """What the tensor `end` holds if this product is fused and saturates, to within `slack`."""

    product: Node
    end: str
    values: Array
    slack: Array | float
    sample: int


def saturating_when_fused(evidence: Evidence) -> Node | None:
    """A product that, cut out with its quantizers, gives just what a saturating sum predicts."""
    session, model = evidence.session, evidence.candidate.setup.model
    for predicted in islice(_predictions(evidence), _MOST_TRIED):
        codes = model.producer[predicted.product.inputs[0]].inputs[0]
        # With the Q node before it, since a runtime turns a signed pair of Q and DQ into an unsigned one.
        start = model.producer[codes].inputs[0] if codes in model.producer else codes
        nodes = model.behind([predicted.end], start.__eq__)
        values = {name: _observed(evidence, name, predicted.sample) for name in sources(model, nodes)}
        if any(each is None for each in values.values()):
            continue
        alone = Request(cut_for_values(model, nodes, values, [predicted.end]), session.store(values), is_part=True)
        with contextlib.suppress(RunFailure):
            actual = session.run_on(session.candidate.runtime, alone).get(predicted.end)
            if is_within(actual, predicted.values, predicted.slack):
                return predicted.product
    return None


def _observed(evidence: Evidence, name: str, sample: int) -> Array | None:
    for holder in (evidence.session.inputs, evidence.candidate.seen.trace):
        if name in holder:
            return holder.get(name, sample)
    return evidence.candidate.setup.model.value(name)


def _predictions(evidence: Evidence) -> Iterator[_Prediction]:
    """Only those that are well apart from the unfused result."""
    model = evidence.candidate.setup.model
    for product in (node for node in model.nodes if node.op in ("MatMul", "Gemm", "Conv")):
        for sample in evidence.session.samples:
            unfused, moved = _observed(evidence, product.outputs[0], sample), _moved(evidence, product, sample)
            if unfused is None or moved is None or not moved.any():
                continue
            end, grid = _requantized(model, product, unfused.shape)
            slack = FLOAT_SLACK * float(np.abs(unfused).max()) if grid is None else STEP_SLACK * np.abs(grid.scale)
            exact, saturated = (
                x if grid is None else grid.restore(grid.quantize(x)) for x in (unfused, unfused + moved)
            )
            if not is_within(exact, saturated, 2 * slack):
                yield _Prediction(product, end, saturated, slack, sample)
                break


def _moved(evidence: Evidence, product: Node, sample: int) -> Array | None:
    """What saturating would add to the result of a product of two DQ nodes."""
    feeders = [evidence.candidate.setup.model.producer.get(name) for name in product.inputs[:2]]
    given = [each.padded_inputs(3) for each in feeders if each and each.op == "DequantizeLinear"]
    if len(given) < 2:
        return None
    (codes, scale, zero), (weights, scales, _) = ([_observed(evidence, x, sample) for x in each] for each in given)
    if codes is None or weights is None or scale is None or scales is None or scale.size > 1 or scales.ndim > 1:
        return None
    lost = lost_to_saturation(product, codes, zero, weights)
    if lost is None or scales.size not in (1, lost.shape[1 if product.op == "Conv" else -1]):
        return None
    return lost * along_columns(product, scale * scales * product.attributes.get("alpha", 1), lost)


def _requantized(model: Model, product: Node, shape: tuple[int, ...]) -> tuple[str, Grid | None]:
    """The tensor after the Q and DQ nodes that follow it, with their grid; else its own result."""
    name = product.outputs[0]
    readers = model.consumers.get(name, [])
    clamped = readers[0].outputs[0] if len(readers) == 1 and readers[0].has(Trait.CLAMPS) else name
    quantize = model.only_reader(clamped, "QuantizeLinear")
    after = (
        [each for each in model.consumers.get(quantize.outputs[0], ()) if each.op == "DequantizeLinear"]
        if quantize
        else []
    )
    grid = grid_of(model, quantize, shape) if quantize and after else None
    return (after[0].outputs[0], grid) if grid else (name, None)
