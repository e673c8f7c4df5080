"""What could not be judged, or only by the runtime under test."""

from layerdiff.core.text import count, figure, listing, plural, quoted
from layerdiff.diagnosis.rules import unjudged
from layerdiff.wording.phrases import because
from layerdiff.wording.say import say


@say.register
def _unverified(fact: unjudged.Unverified) -> str:
    ops, names = dict.fromkeys(node.op for node in fact.nodes), [node.name for node in fact.nodes]
    return (
        f"Only ONNX Runtime can evaluate {count(len(names), 'node')} ({listing(ops, 3)}: {quoted(names, 2)}), and it "
        "ran them, so a fault in its own kernels would not show there. Another --candidate checks them."
    )


@say.register
def _unjudged(fact: unjudged.Unjudged) -> str:
    guess = f"its error is of the size of {str(fact.guessed).upper()}, which nothing else shows (--precision says so)"
    reason = because(fact.reason) or guess
    because_one = "because" if len(fact.nodes) == 1 else "one of them because"
    return f"{count(len(fact.nodes), 'node')} could not be judged ({quoted(fact.nodes)}), {because_one} {reason}."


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
