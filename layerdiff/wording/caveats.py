"""The limits of what was seen."""

from layerdiff.core.text import count, figure, plural, quoted
from layerdiff.diagnosis.rules import caveats, unjudged
from layerdiff.wording import taken_over  # noqa: F401  (registers its sentences)
from layerdiff.wording.phrases import because
from layerdiff.wording.say import say


@say.register
def _unjudged(fact: unjudged.Unjudged) -> str:
    guess = f"its error is of the size of {str(fact.guessed).upper()}, which nothing else shows (--precision says so)"
    reason = because(fact.reason) or guess
    return f"{count(len(fact.nodes), 'node')} could not be judged ({quoted(fact.nodes)}), because {reason}."


@say.register
def _disputed(fact: unjudged.Disputed) -> str:
    return f"{say(fact.unjudged)} Check it on another runtime."


@say.register
def _differs_below(fact: unjudged.DiffersBelowUnjudged) -> str:
    return (
        f"The outputs differ by {figure(fact.error)}, and the cause may lie where nothing can be said: "
        f"{say(fact.unjudged)}"
    )


@say.register
def _missing(fact: unjudged.MissingOutputs) -> str:
    subject = f"The {plural('output', len(fact.outputs))} {quoted(fact.outputs)} could not be compared"
    if fact.only_plain:
        return f"{subject} as it ships: --candidate-plain has no tensor of that name. Save it under the model's name."
    return f"{subject}: one side lacks it."


@say.register
def _allowed(fact: caveats.Allowed) -> str:
    return f"Allowed: {fact.cause} at {quoted(fact.nodes)}."


@say.register
def _unmarkable(fact: caveats.Unmarkable) -> str:
    return f"The candidate did not build with {quoted(fact.tensors)} marked, so those went unobserved."


@say.register
def _mismatched(fact: caveats.Mismatched) -> str:
    return (
        f"What the candidate returned as {quoted(fact.tensors)} is not what the next nodes read, so it was left out. "
        "Those are sound from further up."
    )


@say.register
def _as_a_whole(fact: caveats.JudgedAsAWhole) -> str:
    return (
        f"The {len(fact.nodes)} nodes up to {fact.nodes[-1]} were judged only as a whole, so a fault smaller "
        "than their rounding together would not show."
    )


@say.register
def _padding(fact: caveats.MostlyPadding) -> str:
    return f'Most of the error of "{fact.output}" lies on padding. At real positions it is {figure(fact.real_error)}.'


@say.register
def _rows_may_swap(fact: caveats.RowsMaySwap) -> str:
    return f"On other inputs a near-tie may swap rows of {quoted(fact.outputs)}, and no tolerance holds then."


@say.register
def _of_source(fact: caveats.SourceCaveat) -> str:
    return fact.text
