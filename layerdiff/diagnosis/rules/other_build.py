"""A sound run of another engine than the user's says nothing of theirs."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.backends.capabilities import Departure
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.rules.conclusions import Conclusions


@dataclass(frozen=True)
class OtherBuild(Fact):
    """These flags of --like-trtexec change the numbers, and the build here went without them."""

    flags: Sequence[str]


def doubt_other_build(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    grave = [each for each in evidence.session.choices if isinstance(each, Departure) and each.changes_numbers]
    return Conclusions(doubts=[OtherBuild([flag for each in grave for flag in each.flags])] if grave else [])
