"""The reference's faults, narrowed as a candidate's are: in a second search, where it is the candidate."""

import dataclasses
from dataclasses import dataclass

from layerdiff.core.vocabulary import Cause, Role
from layerdiff.diagnosis.bisect.narrowing import Narrowing
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.rules.hidden import HiddenFault


@dataclass(frozen=True)
class ReferenceInTurn(Fact):
    """The steps after this one ran the reference against the oracle."""


def _is_the_references(finding: FindingFact) -> bool:
    return finding.side is Role.REFERENCE and finding.cause in (Cause.FAULT, Cause.OPTIMIZATION)


def needs_own_search(narrowing: Narrowing) -> bool:
    """A literal reference has no region and no pass to find."""
    reference = narrowing.session.reference
    return (
        reference.live and not reference.traits.literal and any(map(_is_the_references, narrowing.diagnosis.findings))
    )


def adopt(narrowing: Narrowing, turned: Narrowing) -> None:
    """Take over what the `turned` search found out about the same faults."""
    narrowing.update(steps=(*narrowing.diagnosis.steps, ReferenceInTurn(), *turned.diagnosis.steps))
    findings = list(narrowing.diagnosis.findings)
    for index, finding in enumerate(findings):
        twin = twin_of(finding, turned)
        if isinstance(twin, HiddenFault) and isinstance(finding, HiddenFault):
            findings[index] = dataclasses.replace(twin, side=finding.side, share=None, plain_error=finding.plain_error)
        elif twin:
            findings[index] = dataclasses.replace(finding, pass_cure=twin.pass_cure, intermittent=twin.intermittent)
    narrowing.update(findings=findings)


def twin_of(finding: FindingFact, turned: Narrowing) -> FindingFact | None:
    """A fault of the reference's, as the `turned` search found it."""
    if not _is_the_references(finding):
        return None
    wanted = Role.CANDIDATE, finding.cause, finding.tensor
    return next((each for each in turned.diagnosis.findings if (each.side, each.cause, each.tensor) == wanted), None)
