"""Pieces that the sentences of several findings share."""

import math
from collections.abc import Sequence

from layerdiff.core.text import count, dims, figure, percent, quoted, relative, sample_names
from layerdiff.diagnosis.facts import Excess, Impact, Limit
from layerdiff.diagnosis.rules.finer import Finer
from layerdiff.graph.model import Node
from layerdiff.judge.judgement import Reason, Why
from layerdiff.session.numbering import Numbering

_ALL = 0.9  # a share above this is the whole error, as nearly as injecting it can tell
OR_OTHER_INPUTS = "Other inputs would look the same, so check that the outputs were made from these."
TO_FP32 = {
    Finer.FLAG: "use --precision fp32",
    Finer.WITHOUT_TF32: "build in FP32 without TF32",
    Finer.BUILD: "build in FP32",
    Finer.MODEL: "run the model's FP32 form",
    Finer.REFERENCE: "take a reference that computes in FP32",
}
_REASONS = {
    Why.RANDOM: "its result is random",
    Why.NO_EVALUATOR: "no evaluator can run it on these inputs",
    Why.UNKNOWN_SCALES: "the INT8 scales inside it are not known; give --calibration-cache",
    Why.COMPLEX: "its values are complex",
    Why.UNSEEN_TIE: "it follows a near-tie that was not observed",
    Why.BORDERLINE: "its error is a little more than rounding should cost, and too little to be sure",
    Why.MAY_HAVE_STALLED: "it errs by what so long a sum can lose in FP16, as a fault might; --precision fp32 can tell",
    Why.BROKEN_INPUTS: "its inputs hold NaN or infinities, which runtimes treat differently",
    Why.EVALUATORS_DISAGREE: "ONNX Runtime and an independent evaluator disagree on its result",
    Why.TEXT: "holds text where numbers belong",
}


def joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def or_finer(way: Finer | None) -> str:
    """Ends a sentence of advice."""
    return f", or {TO_FP32[way]}" if way else ""


def fix_in(precision: str) -> str:
    """Without a model, `fix` takes the last run's."""
    return f"layerdiff fix --precision {precision}"


def because(reason: Reason | None) -> str:
    """Completes "it could not be judged, because" or, for a fault, follows the tensor's name."""
    if reason is None:
        return ""
    if reason.why is Why.UNKNOWN_INPUT:
        return f'its input "{reason.tensor}" is not known'
    if reason.why is Why.WRONG_SHAPE:
        observed, right = reason.shapes
        return f"has the shape {dims(observed)} where its inputs give {dims(right)}"
    return _REASONS[reason.why]


def stretch_of(nodes: Sequence[Node]) -> str:
    """The subject of a sentence."""
    if len(nodes) == 1:
        return str(nodes[0])
    return f"The stretch of {count(len(nodes), 'node')} from {nodes[0]} to {nodes[-1]}"


def same_cause_in(nodes: Sequence[str]) -> str:
    return f"The same cause shows in {quoted(nodes)}." if nodes else ""


def cost(impact: Impact | None) -> str:
    if impact is None:
        return ""
    if not impact.size:
        return "On these inputs none of it reaches an output."
    if math.isinf(impact.size):
        return "By itself it breaks the outputs."
    if impact.undone:
        return f"The outputs are off by only {relative(impact.size)}, which is less than it would cost by itself."
    if impact.share is None:
        return f"Against the right value, it costs the outputs {relative(impact.size)}."
    if impact.share > _ALL:
        return f"It accounts for all of the outputs' error ({figure(impact.size)})."
    return f"By itself it costs the outputs {relative(impact.size)}, {percent(impact.share)} of their error."


def limit_of(limit: Limit) -> str:
    return "the given tolerance" if limit.tolerance else f"--max-error {limit.max_error:g}"


def named_samples(numbers: Sequence[int], numbering: Numbering) -> str:
    return sample_names(numbers, numbering.total, numbering.steps)


def in_sample(excess: Excess, numbering: Numbering) -> str:
    """Follows a figure. It is empty if there is one sample only."""
    return f" in {named_samples([excess.number], numbering)}" if numbering.total > 1 else ""


def output_or_part(output: str, part: str | None) -> str:
    return f'the part "{part}" of "{output}"' if part else f'"{output}"'
