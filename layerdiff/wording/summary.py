"""The last line of a comparison."""

import math
from collections.abc import Sequence

from layerdiff.core.blocks import patterns_of
from layerdiff.core.options import DEFAULT_TOLERANCE
from layerdiff.core.text import capitalized, count, listing, quoted, relative
from layerdiff.core.vocabulary import Precision, Role
from layerdiff.diagnosis.rules import summary
from layerdiff.wording.metrics import failures_among
from layerdiff.wording.phrases import joined, or_finer
from layerdiff.wording.say import say

_NAMED = 3  # nodes; more are given by the pattern of their names, if they have one


@say.register
def _findings(fact: summary.Findings) -> str:
    causes = listing(dict.fromkeys(finding.cause for finding in fact.findings))
    places = [finding.nodes[0] for finding in fact.findings if len(finding.nodes) == 1]
    patterns = patterns_of(places)
    repeats = len(places) > _NAMED and 2 * len(patterns) <= len(places)
    at = f", at {quoted(patterns if repeats else places, _NAMED)}" if places else ""
    return f"{count(len(fact.findings), 'finding')}: {causes}{at}."


@say.register
def _only_amplified(fact: summary.OnlyAmplified) -> str:
    return joined("No node is faulty, but rounding costs more than is allowed.", *map(say, fact.arithmetic))


@say.register
def _outside(fact: summary.OutsideTolerance) -> str:
    return f"{quoted(fact.outputs)} is outside the given tolerance. No further cause could be named."


@say.register
def _unmet(fact: summary.Unmet) -> str:
    if fact.unreachable:
        return f"{failures_among(fact.metrics)}. The reference's own outputs fail too, so check the requirement."
    why = "--allow excuses no requirement." if fact.beside_allowed else "No further cause could be named."
    return f"{failures_among(fact.metrics)}. {why}"


@say.register
def _doubts(fact: summary.Doubts) -> str:
    return joined(*map(say, fact.doubts))


@say.register
def _cost(fact: summary.Cost) -> str:
    return relative(fact.error) + (", padding aside" if fact.without_padding else "")


@say.register
def _rounding(fact: summary.Rounding) -> str:
    if not math.isfinite(fact.cost.error):
        lead = "No other finding." if fact.beside_allowed else "No fault, but a near-tie changed an output."
    elif fact.beside_allowed:
        lead = f"No other finding. The outputs differ by {say(fact.cost)}."
    else:
        lead = f"No fault. {'Quantization' if fact.quantized else 'Rounding'} costs the outputs {say(fact.cost)}."
    required = "Every requirement holds." if fact.required else None
    return joined(lead, required, *map(say, fact.arithmetic), _on_tolerance(fact))


def _on_tolerance(fact: summary.Rounding) -> str | None:
    if fact.tolerance_given:
        return "They are within the given tolerance."
    if fact.magnitude is None or fact.beside_allowed:
        return None
    return (
        f"Values reach {fact.magnitude:.3g} here, so {DEFAULT_TOLERANCE:g} cannot hold. "
        f"Accept the suggested tolerances{or_finer(fact.finer)}."
    )


@say.register
def _match(fact: summary.Match) -> str:
    if fact.of_judged_only:
        return "No node that was judged errs by more than FP32 rounding."
    if not fact.cost.error:
        return "The outputs are identical, and no node errs by more than FP32 rounding."
    return (
        f"No node errs by more than FP32 rounding, which costs the outputs {say(fact.cost)}. There is nothing to fix."
    )


@say.register
def _arithmetic(fact: summary.Arithmetic) -> str:
    """Empty if nothing ran coarsely on that side."""
    if fact.by_size_alone:
        text = f"the error is what {listing(map(_method, fact.ops))} would cost"
    elif fact.ops:
        text = listing(_ran_in(method, ops, fact.tf32_default_of) for method, ops in fact.ops.items())
    else:
        return ""
    return f"{capitalized(text)}." if fact.side is Role.CANDIDATE else f"In the reference, {text}."


def _method(method: summary.Method) -> str:
    precision, algorithm = method
    return f"FP32 with a {algorithm}" if precision is Precision.FP32 else precision.upper()


def _ran_in(method: summary.Method, ops: Sequence[str], tf32_default_of: str | None) -> str:
    text = f"{count(len(ops), ops[0] if len(set(ops)) == 1 else 'node')} ran in {_method(method)}"
    if method[0] is Precision.TF32 and tf32_default_of:
        text += f", {tf32_default_of}'s default where the GPU has it"
    return text
