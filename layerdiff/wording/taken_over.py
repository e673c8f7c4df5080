"""Custom operators and noise whose results one side took over from the other."""

from layerdiff.core.text import listing, quoted, relative
from layerdiff.diagnosis.rules import taken_over
from layerdiff.wording.say import say


@say.register
def _custom_operators(fact: taken_over.CustomOperators) -> str:
    subject, function = listing(fact.operators), "a Python function of that name or a library for ONNX Runtime"
    if fact.missing:
        return (
            f"The reference has no {subject} and the candidate gave no {quoted(fact.missing)}, so nothing below could "
            f"be compared. Save that tensor too (`layerdiff mark`), or give --ops {function}.{fact.hint}"
        )
    taken = ", so it went on from the candidate's result" if fact.taken_over else ""
    subject = f"The reference has no {subject}{taken}" if taken else f"Nothing here computes {subject}"
    return f"{subject}. To judge that too, give --ops {function}.{fact.hint}"


@say.register
def _noise_taken_over(fact: taken_over.NoiseTakenOver) -> str:
    return f"The noise of {quoted(fact.nodes)} was drawn elsewhere, so both sides go on from the recorded values."


@say.register
def _own_noise(fact: taken_over.OwnNoise) -> str:
    way = f"Save {quoted(fact.tensors)} with the other outputs (`layerdiff mark`)" if fact.recordable else None
    return (
        f"Each side drew its own noise for {quoted(fact.tensors)}, so what follows differs. "
        f"{way or 'Make the noise an input of the model'}, and both sides get the same."
    )


@say.register
def _unseen_above(fact: taken_over.UnseenAbove) -> str:
    return (
        f"The result of {fact.node} was taken over, and what it read was not observed, so nothing checks the nodes "
        f"above it. Save {quoted(fact.operands)} too (`layerdiff mark`)."
    )


@say.register
def _wrong_operand(fact: taken_over.WrongOperand) -> str:
    return (
        f'"{fact.operand}" is off by {relative(fact.error)} where it enters {fact.node}. What that costs the outputs '
        "was not measured, since both sides go on from one result of that node."
    )


@say.register
def _not_measured(fact: taken_over.NotMeasured) -> str:
    return (
        f"What a finding above {fact.node} costs the outputs was not measured, since both sides go on from one result "
        "of that node."
    )


@say.register
def _broken_result(fact: taken_over.BrokenResult) -> str:
    return f"{fact.node} turns finite operands into NaN or infinities. Give --ops to judge it."
