"""Which version is right, and which provider ran what."""

from layerdiff.core.text import count, listing, quoted
from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.rules.handed_over import HandedOver
from layerdiff.diagnosis.rules.versions import BothAreWrong, OneIsRight
from layerdiff.wording.say import say


@say.register
def _one_is_right(fact: OneIsRight) -> str:
    wrong, right = fact.wrong.version, fact.right.version
    if not fact.unoptimized:
        return f"Version {right} is right there, and {wrong} is wrong."
    return (
        f"Version {wrong} is wrong there, and {right} is right without its optimizations. "
        f"To test those too, give --{fact.right_role} {fact.wrong.backend}."
    )


@say.register
def _both_are_wrong(fact: BothAreWrong) -> str:
    return "Both versions are wrong there." if fact.alike else "Each version has a fault that the other lacks."


@say.register
def _handed_over(fact: HandedOver) -> str:
    subject = fact.provider if fact.role is Role.CANDIDATE else f"In the reference, {fact.provider}"
    ops = listing(f"{number} {op}" for op, number in fact.ops.items())
    kinds = f" ({ops})" if ops else ""
    return (
        f"{subject} left {count(len(fact.nodes), 'node')}{kinds} to the {fact.other} provider: "
        f"{quoted(fact.nodes, 2)}. Such a node is judged as that provider's, and says nothing about {fact.provider}."
    )
