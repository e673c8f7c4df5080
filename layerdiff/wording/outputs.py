"""What the ledger leaves over, and what else is to be said of the outputs."""

from layerdiff.core.text import capitalized, count, figure, listing, quoted, relative
from layerdiff.diagnosis.rules.allowed import AllowedUnweighed
from layerdiff.diagnosis.rules.leftover import CostlyLeftover, Leftover
from layerdiff.diagnosis.rules.non_finite import BrokenOnBothSides
from layerdiff.diagnosis.rules.truncation import TruncationAddsUp
from layerdiff.diagnosis.rules.widened import WithRealRounding
from layerdiff.wording.faults import commands_of
from layerdiff.wording.phrases import OR_OTHER_INPUTS, joined, output_or_part
from layerdiff.wording.say import Words, explain, say


@say.register
def _leftover(fact: Leftover) -> str:
    subject = capitalized(output_or_part(fact.output, fact.part))
    return (
        f"{subject} is off by {relative(fact.error)}, where an honest run in this arithmetic costs "
        f"{figure(fact.honest)}. No node that was seen accounts for the rest."
    )


@explain.register
def _costly_leftover(finding: CostlyLeftover) -> Words:
    advice = joined(OR_OTHER_INPUTS if finding.inputs_unchecked else None, say(finding.remedy))
    return Words(say(finding.leftover), advice, commands_of(finding.remedy))


@say.register
def _allowed_unweighed(_: AllowedUnweighed) -> str:
    return "The outputs are past their limit, and how much of that the allowed findings cause could not be measured."


@say.register
def _broken(fact: BrokenOnBothSides) -> str:
    kinds = [f"{number:,} {kind}" for number, kind in ((fact.nans, "NaN"), (fact.infinities, "infinite")) if number]
    return (
        f'Of the {count(fact.values, "value")} of "{fact.output}", both sides have {listing(kinds)}. '
        "They agree there, which does not make those right: check the inputs and the model."
    )


@say.register
def _truncation(fact: TruncationAddsUp) -> str:
    return (
        f"The TF32 kernels of {count(fact.products, 'product')} truncate, which shrinks each result a little, and "
        f'over the layers that adds up. Emulated so, "{fact.output}" is off by {relative(fact.truncated)}; '
        f"rounded to nearest, by {figure(fact.nearest)}."
    )


@say.register
def _real_rounding(fact: WithRealRounding) -> str:
    return joined(
        "This runtime computes most FP16 in FP32.",
        f"With real rounding, as on a GPU, the outputs are off by {relative(fact.error)}"
        + (f": FP16 overflows in {quoted(fact.nodes)}." if fact.nodes else "."),
        "That is past the limit. --candidate emulate shows why." if fact.past_limit else None,
    )
