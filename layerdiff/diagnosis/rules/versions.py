"""Two versions of one runtime: which of them is right, where there is a fault."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.report import Side
from layerdiff.core.vocabulary import Cause, Role
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.judge.judgement import Status


@dataclass(frozen=True)
class OneIsRight(Fact):
    """Only one version has these faults. If the `right` one ran `unoptimized`, its optimizer may have them too."""

    right: Side
    wrong: Side
    right_role: Role
    unoptimized: bool


@dataclass(frozen=True)
class BothAreWrong(Fact):
    """Each version has a fault. `alike` says that those are at the same tensors."""

    alike: bool


def which_is_right(evidence: Evidence, findings: Sequence[FindingFact]) -> Fact | None:
    """None unless the sides are two versions on one model, and the evidence tells."""
    ours, theirs = (side.setup for side in evidence.sides)
    if not ours.live or ours.model is not theirs.model or not ours.runtime.is_other_version_of(theirs.source):
        return None
    faults = [each for each in findings if each.cause in (Cause.FAULT, Cause.OPTIMIZATION) and each.tensor]
    tensors = {role: {each.tensor for each in faults if each.side is role} for role in Role}
    tensors[Role.REFERENCE] |= {name for name in tensors[Role.CANDIDATE] if name and evidence.is_shared(name)}
    if all(tensors.values()):
        return BothAreWrong(tensors[Role.CANDIDATE] == tensors[Role.REFERENCE])
    if not faults:
        return None
    wrong = evidence.side(faults[0].side)
    right = next(side for side in evidence.sides if side is not wrong)
    for fault in faults:
        judgement = right.judgements.get(fault.tensor or "")
        is_sound = judgement is not None and judgement.status is Status.SOUND
        # A literal side is judged only where it looks wrong, which it does not at a hidden fault.
        if not is_sound and (judgement is not None or fault.cause is Cause.FAULT):
            return None
    unoptimized = right.setup.traits.literal and not wrong.setup.traits.literal
    return OneIsRight(right.setup.traits.side, wrong.setup.traits.side, right.role, unoptimized)
