"""--allow strikes one entry out of the ledger. What lies below an allowed finding is judged like all else."""

from dataclasses import dataclass

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions, is_allowed


@dataclass(frozen=True)
class AllowedUnweighed(Fact):
    """The outputs are past their limit, and how much of that is the allowed findings' could not be measured."""


def strike_allowed(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    allowed = [each for each in so_far.findings if is_allowed(evidence, each) and each.own_tensors]
    if not allowed:
        return Conclusions()
    # A wrong reference is no part of the sound run that the entries are put into, so it needs no entry.
    struck = [name for each in allowed if each.side is Role.CANDIDATE for name in each.own_tensors]
    struck = [name for name in struck if not evidence.is_shared(name)]
    ledger = evidence.ledger_without(own_errors=struck)
    if ledger is not None:
        return Conclusions(ledger=ledger, struck=struck)
    below = evidence.model.reach(name for each in allowed for name in each.own_tensors)
    past = below.intersection(so_far.past_limit(evidence))
    return Conclusions(doubts=[AllowedUnweighed()] if past else [], accounted=below)
