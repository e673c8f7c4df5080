"""The report's figures: a row for each observed tensor, and what emulation costs."""

import math
from collections.abc import Sequence

import numpy as np

from layerdiff.backends.capabilities import PrebuiltEngine
from layerdiff.core.report import Layer, Pairing, Place
from layerdiff.core.vocabulary import COARSE_FLOATS, SIXTEEN_BIT, Precision
from layerdiff.data.capture import Paired
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.graph.operators import Trait
from layerdiff.graph.origin import module_of, modules_of_weights, source_of
from layerdiff.judge.judgement import Event, Status
from layerdiff.numerics.formats import coarsest, is_unquantized_float, widen
from layerdiff.numerics.stats import Tally
from layerdiff.numerics.tolerance import suggest
from layerdiff.session.placement import handed_to

_DROWNS = 10  # an own error this many times the incoming one leaves a hundredth of the squares to tell that by


def layers(evidence: Evidence, *, suggesting: bool) -> list[Layer]:
    side, paired, rows = evidence.candidate, evidence.reference.seen.paired, []
    of_weights, totals = modules_of_weights(side.model), _comparable_totals(evidence)
    for name in side.having():
        node, judgement, tally = side.node(name), side.judgements[name], totals.get(name)
        row = Layer(node.name, node.op, name, **(tally.figures() if tally else {}))
        row.module, row.source = module_of(node) or of_weights.get(name), source_of(node)
        if paired and (step := paired.capture.steps.get(paired.keys.get(name, ""))):
            row.module, row.source = step.module or row.module, step.source or row.source
        row.own_error, row.steps, row.tried = judgement.own_error, judgement.steps, list(judgement.attempts)
        row.handed_to = handed_to(side.setup.source, side.stretches[name])
        if judgement.status is Status.SOUND and not judgement.presumed:
            row.arithmetic, row.arithmetic_detail = _arithmetic(side, name), judgement.detail
        if tally and row.own_error is not None:
            row.inherited_error = _inherited(tally.rel_l2, row.own_error, evidence.incoming(name))
        row.peak = _peak(side, name, tally)
        row.format_limit = _format_limit(side, name, row)
        if tally and suggesting:
            row.suggested = suggest(tally, evidence.format)
        rows.append(row)
    return rows


def _comparable_totals(evidence: Evidence) -> dict[str, Tally]:
    """A quantizer can take the place of a Relu or a Clip, and the tensor before it then has that node's name.

    Only once it is dequantized does it mean what the reference's does.
    """
    side, totals = evidence.candidate, dict(evidence.totals)
    for name in evidence.totals if evidence.session.quantized else ():
        ours, theirs = side.model.producer.get(name), evidence.model.producer.get(name)
        quantizer = side.model.only_reader(name, "QuantizeLinear")
        if not (quantizer and ours and theirs) or theirs.op not in ("Relu", "Clip") or ours.op == theirs.op:
            continue
        del totals[name]
        for restored in (node.outputs[0] for node in side.model.consumers.get(quantizer.outputs[0], ())):
            if restored in side.judgements and side.node(restored).op == "DequantizeLinear":
                totals[restored] = tally = Tally(*evidence.session.options.tolerance)
                for sample in evidence.session.samples:
                    tally.add(side.observed(restored, sample), evidence.reference.seen.trace.get(name, sample), sample)
    return totals


def _inherited(total: float, own: float, incoming: float) -> float:
    """Independent errors add in squares. A far larger own error drowns that, so the inputs' error stands in."""
    if not incoming:
        return 0.0
    return math.sqrt(max(total**2 - own**2, 0)) if own < _DROWNS * incoming else incoming


def _arithmetic(side: SideEvidence, name: str) -> Precision | None:
    model, node, judgement = side.model, side.node(name), side.judgements[name]
    if node.has(Trait.QUANTIZED):
        codes = model.specs[name if node.has(Trait.QUANTIZES) else node.inputs[0]].dtype
        if codes is not None and "float8" in codes.name:
            return Precision.FP8
        return Precision.INT8 if codes is not None and "int8" in codes.name else None
    feeders = [model.producer.get(each) for each in node.inputs[:2]]
    on_codes = feeders and all(each and each.op == "DequantizeLinear" for each in feeders)
    if judgement.arithmetic is Precision.FP32 and on_codes:
        return None  # an integer kernel gives the same numbers
    permitted = side.assumed.formats_of(side.stretches[name]) if judgement.stored else frozenset()
    return judgement.arithmetic or next((each for each in judgement.stored if each in permitted), None)


def _peak(side: SideEvidence, name: str, tally: Tally | None) -> float | None:
    """The reference's. Where the candidate overflowed, what its operands should have given."""
    judgement = side.judgements[name]
    if judgement.event is Event.OVERFLOW:
        sizes = np.abs(widen(side.replay(name, judgement.sample).exact(name)))
        return float(sizes[np.isfinite(sizes)].max(initial=0))
    return tally.magnitude if tally and not tally.exact and tally.low <= tally.high else None


def _format_limit(side: SideEvidence, name: str, row: Layer) -> float | None:
    """A node that is wrong shows no arithmetic, so beside a 16-bit format its own is not known."""
    judgement, permitted = side.judgements[name], side.assumed.formats_of(side.stretches[name])
    known = [judgement.arithmetic] if judgement.event else [row.arithmetic, *permitted.intersection(judgement.stored)]
    if row.peak is None or (not any(known) and not permitted.isdisjoint(SIXTEEN_BIT)):
        return None
    return coarsest(known).largest


def first_divergence(rows: Sequence[Layer]) -> Place | None:
    return next((Place(row.node, row.op, row.tensor) for row in rows if row.outside), None)


def emulated_costs(evidence: Evidence) -> dict[str, float]:
    """What honest rounding would cost the outputs: in the candidate's precision, or in each where that is unknown."""
    setup, reference = evidence.candidate.setup, evidence.reference.seen.shipped
    names = [name for name in evidence.ledger.standing.results if is_unquantized_float(reference.get(name))]
    if not names:
        return {}
    only_outputs = not setup.live and all(name in evidence.model.outputs for name in evidence.totals)
    unknown = only_outputs or isinstance(setup.source, PrebuiltEngine)
    found: dict[str, float] = {}
    for precision in COARSE_FLOATS if unknown else [evidence.format.name]:
        evidence.session.progress("Emulating the rounding")
        if results := evidence.emulations.for_report(precision):
            found[precision] = max(evidence.compare(name, results, reference).rel_l2 for name in names)
    return found


def paired_modules(paired: Paired) -> Pairing:
    """The leaf modules by the ONNX tensors that hold their results."""
    capture, pairing = paired.capture, Pairing()
    norms = {step.parents[0]: step for step in capture.steps.values() if "batch_norm" in step.op and step.parents}
    for module, keys in capture.leaves.items():
        if tensors := [paired.tensors[key] for key in keys if key in paired.tensors]:
            pairing.modules[module] = list(dict.fromkeys(tensors))
        elif all(key in norms and norms[key].key in paired.tensors for key in keys):
            pairing.folded[module] = norms[keys[0]].module
        else:
            pairing.unpaired.append(module)
    return pairing
