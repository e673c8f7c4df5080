"""The report's rows: a layer for each observed tensor, and the outputs."""

import math

import numpy as np

from layerdiff.analysis.evidence import Evidence, final
from layerdiff.core.report import Layer, Output, Place
from layerdiff.graph.operators import Trait
from layerdiff.graph.origin import module_of, source_of
from layerdiff.numerics import task
from layerdiff.numerics.formats import is_float
from layerdiff.numerics.tolerance import suggest


def layers(evidence: Evidence, *, suggesting: bool) -> list[Layer]:
    sweep, fmt, rows = evidence.candidate, evidence.format, []
    for name in sweep.having(lambda _: True):
        node, judgement, tally = sweep.model.producer[name], sweep.judgements[name], evidence.totals.get(name)
        row = Layer(node.name, node.op, name, **(tally.figures() if tally else {}))
        row.module, row.source = module_of(node), source_of(node)
        if (paired := evidence.job.paired) and (step := paired.capture.steps.get(paired.keys.get(name, ""))):
            row.module, row.source = step.module or row.module, step.source or row.source
        row.own_error, row.steps = judgement.own_error, judgement.steps
        if judgement.status == "sound" and not judgement.presumed:
            row.arithmetic, row.arithmetic_detail = _arithmetic(evidence, name), judgement.detail
        if tally and row.own_error is not None:
            row.inherited_error = _inherited(tally.rel_l2, row.own_error, evidence.incoming(name))
        if tally and suggesting:
            row.suggested = suggest(tally, fmt)
        rows.append(row)
    return rows


def _inherited(total: float, own: float, incoming: float) -> float:
    """Independent errors add in squares. A far larger own error drowns that, so the inputs' error stands in."""
    if not incoming:
        return 0.0
    return math.sqrt(max(total**2 - own**2, 0)) if own < 10 * incoming else incoming


def _arithmetic(evidence: Evidence, name: str) -> str | None:
    sweep = evidence.candidate
    model, judgement = sweep.model, sweep.judgements[name]
    node = model.producer[name]
    if node.has(Trait.QUANTIZED):
        dtype = model.specs[name if node.has(Trait.QUANTIZES) else node.inputs[0]].dtype
        if dtype is None or not any(kind in dtype.name for kind in ("int8", "float8")):
            return None
        return "fp8" if is_float(np.zeros((), dtype)) else "int8"
    feeders = [model.producer.get(each) for each in node.inputs[:2]]
    if judgement.arithmetic == "fp32" and feeders and all(each and each.op == "DequantizeLinear" for each in feeders):
        return None  # an integer kernel gives the same numbers
    return judgement.arithmetic or next((each for each in judgement.stored if each in sweep.assumed.formats), None)


def first_divergence(rows: list[Layer]) -> Place | None:
    return next((Place(row.node, row.op, row.tensor) for row in rows if row.outside), None)


def outputs(evidence: Evidence, *, suggesting: bool) -> list[Output]:
    job, rows = evidence.job, []
    ours, theirs = final(job.candidate), final(job.reference)
    for name, tally in evidence.outputs.items():
        row = Output(name, **tally.figures())
        if name in evidence.totals:
            row.marked_rel_l2 = evidence.totals[name].figures()["rel_l2"]
        if suggesting and name not in evidence.past_limit:
            row.suggested = suggest(tally, evidence.format)
        node = evidence.model.producer.get(name)
        classes, embeddings = task.roles(name, node.op if node else "", theirs.get(name))
        same = total = 0
        for sample in range(len(job.inputs) if (classes or embeddings) and tally.reference_shape is None else 0):
            candidate, reference = ours.get(name, sample), theirs.get(name, sample)
            real = task.real_positions(job.inputs.sample(sample), reference.shape) if reference.ndim == 3 else None
            if real is not None:
                candidate, reference = candidate[real], reference[real]
            if classes and reference.size:
                agreeing = task.same_top1(candidate, reference)
                same, total = same + int(agreeing.sum()), total + agreeing.size
                row.top1_agreement = same / total
            if embeddings:
                lowest = task.lowest_cosine(candidate, reference)
                row.lowest_cosine = lowest if row.lowest_cosine is None else min(lowest, row.lowest_cosine)
        rows.append(row)
    return rows
