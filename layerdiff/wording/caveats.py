"""The limits of what was seen."""

from layerdiff.core.text import count, figure, listing, quoted
from layerdiff.diagnosis.rules import caveats
from layerdiff.wording import taken_over  # noqa: F401  (registers its sentences)
from layerdiff.wording.say import say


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
        "than their rounding together may not show."
    )


@say.register
def _padding(fact: caveats.MostlyPadding) -> str:
    return f'Most of the error of "{fact.output}" lies on padding. At real positions it is {figure(fact.real_error)}.'


@say.register
def _rows_may_swap(fact: caveats.RowsMaySwap) -> str:
    return f"On other inputs a near-tie may swap rows of {quoted(fact.outputs)}, and no tolerance holds then."


@say.register
def _left_in_fp32(fact: caveats.LeftInFp32) -> str:
    ops = listing(dict.fromkeys(node.op for node in fact.nodes), 3)
    return (
        f"{count(len(fact.nodes), 'node')} ({ops}) stayed in FP32: the operator lacks that format, or its types are "
        "not known. If you ship the model otherwise, give that file as --candidate-model."
    )


@say.register
def _summed_in_fp16(fact: caveats.SummedInFp16) -> str:
    return f"The sums of {count(fact.nodes, 'node')} were held in FP16, which costs more than emulating FP16 shows."


@say.register
def _of_source(fact: caveats.SourceCaveat) -> str:
    return fact.text
