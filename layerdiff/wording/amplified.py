"""Rounding that grew, and near-ties."""

from layerdiff.core.text import capitalized, count, figure, quoted, relative
from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.diagnosis.rules.amplified import AmplifiedRounding
from layerdiff.diagnosis.rules.finer import Finer
from layerdiff.diagnosis.rules.near_ties import NearTies, RowsReordered
from layerdiff.wording.metrics import outcome_of
from layerdiff.wording.phrases import TO_FP32, fix_in, in_sample, joined, limit_of, or_finer, output_or_part
from layerdiff.wording.say import Words, explain, say


@explain.register
def _amplified(finding: AmplifiedRounding) -> Words:
    message, fix = joined(_excess(finding), _place(finding)), fix_in(finding.precision)
    can_be_fixed = finding.precision in SIXTEEN_BIT and finding.retyping_helps and finding.finer is not Finer.REFERENCE
    if can_be_fixed and not finding.limit_too_tight:
        return Words(message, f"`{fix}` finds the nodes to keep in FP32.", [fix])
    return Words(message, _advice(finding))


def _excess(finding: AmplifiedRounding) -> str:
    excess, numbering = finding.excess, finding.numbering
    subject, error = output_or_part(finding.output, excess.part), relative(excess.error)
    cause = "by rounding alone" if finding.node_by_node else "and rounding can cost that much"
    if excess.unmet:
        failure = outcome_of(excess.unmet, bool(numbering.steps))
        return f"{failure}. {capitalized(subject)} is off by {error}{in_sample(excess, numbering)}, {cause}."
    if finding.limit.tolerance is not None:
        atol, rtol = finding.limit.tolerance
        return (
            f'"{finding.output}" is outside --atol {atol:g} --rtol {rtol:g}, by rounding alone: its error is {error}.'
        )
    beside = "Beside what is allowed, " if finding.beside_allowed else ""
    where = in_sample(excess, numbering)
    return capitalized(f"{beside}{subject} is off by {error}{where}, past {limit_of(finding.limit)}, {cause}.")


def _place(finding: AmplifiedRounding) -> str | None:
    if finding.step_alone is not None:
        return f"It adds up over the steps: from the same state, one step errs by only {figure(finding.step_alone)}."
    if magnifier := finding.magnifier:
        start = figure(magnifier.incoming) if magnifier.incoming else "the rounding of its operands"
        return f"{magnifier.node} magnifies it, from {start} to {figure(magnifier.total)}."
    if finding.truncation:
        return "No one node is to blame: TF32's truncation adds up over the layers."
    if finding.limit_too_tight or not finding.node_by_node:
        return None
    return "No one node was measured to cause most of it."


def _advice(finding: AmplifiedRounding) -> str:
    precision = finding.precision
    if finding.limit_too_tight:
        return (
            f"Values reach {finding.magnitude:.3g}, so this tolerance cannot hold in {precision.upper()}. "
            f"Run without it to get one that does{or_finer(finding.finer)}."
        )
    if finding.quantized and precision is Precision.FP32:
        return (
            "Integer kernels round near-ties either way, and each such value moves by a whole step. "
            "Quantize in finer steps, or raise --max-error."
        )
    if finding.finer is None:
        return "Even FP32 is too coarse here: rewrite the step that cancels."
    return f"{capitalized(TO_FP32[finding.finer])}."


@say.register
def _reordered(fact: RowsReordered) -> str:
    return f'"{fact.output}" holds the same rows as the reference in another order: scores were nearly tied.'


@say.register
def _near_ties(fact: NearTies) -> str:
    differ = "differs" if len(fact.outputs) == 1 else "differ"
    return joined(
        f"Near-ties fell the other way in {count(len(fact.nodes), 'node')} ({quoted(fact.nodes, 2)}), "
        "which is rounding.",
        f"That is why {quoted(fact.outputs)} {differ} by more." if fact.outputs else None,
    )
