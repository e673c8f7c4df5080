"""The two ways from a fact to words. The other files register a function for each kind of fact."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch


@dataclass(frozen=True)
class Words:
    """What happened, and what to do about it. `commands` stand in the advice too, and work as they are."""

    message: str
    advice: str
    commands: Sequence[str] = ()


@singledispatch
def say(fact: object) -> str:
    """A note, a doubt, a step or a summary."""
    raise TypeError(f"{type(fact).__name__} has no sentence. Register one with `say` in layerdiff.wording.")


@singledispatch
def explain(finding: object) -> Words:
    """A finding, with all that its own kind knows."""
    raise TypeError(f"{type(finding).__name__} has no words. Register them with `explain` in layerdiff.wording.")
