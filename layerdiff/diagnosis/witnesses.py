"""Before any blame: is a suspect really wrong, in what ships? A returned tensor need not be the one that was read."""

import math
from collections.abc import Sequence

from layerdiff.core.vocabulary import Role, Witness
from layerdiff.diagnosis.alone import wrong_alone
from layerdiff.diagnosis.evidence import LARGE_SHARE, MOSTLY_GONE, Evidence, SideEvidence, Testimony
from layerdiff.diagnosis.honest import is_honest
from layerdiff.diagnosis.weigh import MOST_WEIGHED, Effect, largest, most_affected
from layerdiff.judge.judgement import Status
from layerdiff.judge.readers import NEARER
from layerdiff.judge.trace import JudgedTrace

_MOST_IN_DOUBT = 32  # suspects that only their effect can decide; each costs a run of the model below it
_FAR_LESS = 10  # times; a prediction that is off by less may only have met another near-tie


def hear(evidence: Evidence, side: SideEvidence, suspects: Sequence[str]) -> dict[str, Testimony]:
    """Wrong alone is a fault. Right alone, it is one only if the outputs show it.

    Where it cannot run alone, it is a fault unless the outputs clearly lack it.
    """
    alone = wrong_alone(evidence.session, side, suspects)
    in_doubt = [name for name in suspects if not alone.get(name)]
    in_doubt.sort(key=lambda name: -(side.judgements[name].own_error or 0))
    weighed = list(dict.fromkeys([*suspects[:MOST_WEIGHED], *in_doubt[:_MOST_IN_DOUBT]]))
    shared = [name for name in weighed if evidence.is_shared(name)]
    effects = evidence.weigher.own_errors(side, [name for name in weighed if name not in shared])
    effects |= evidence.weigher.corrections(side, shared)
    return {name: _testimony(evidence, side, name, alone.get(name), effects.get(name)) for name in suspects}


def _testimony(
    evidence: Evidence, side: SideEvidence, name: str, wrong_again: bool | None, effect: Effect | None
) -> Testimony:
    sample = side.judgements[name].sample
    bore_out = [Witness.ALONE] if wrong_again else []
    if effect is not None and _readers_got_it(side, name):
        bore_out.append(Witness.READERS)
    if side.role is Role.REFERENCE or evidence.is_shared(name):  # the outputs are measured from the wrong value
        return Testimony(bore_out, Witness.ALONE if wrong_again is False else None, effect)
    shown = bool(effect and _is_shown(evidence, effect, sample))
    lacking = bool(effect and _is_lacking(evidence, effect, sample, was_read=Witness.READERS in bore_out))
    if shown:
        bore_out.append(Witness.EFFECT)
    if wrong_again is False:
        counts = effect and shown and _is_most_of_a_loss(evidence, effect, sample)
        return Testimony(bore_out, None if counts else Witness.ALONE, effect)
    return Testimony(bore_out, Witness.EFFECT if lacking and not wrong_again else None, effect, lacking)


def _readers_got_it(side: JudgedTrace, name: str) -> bool:
    """Whether some reader is sound on the returned value, and would be far off on the right one."""
    for target, stretch in side.stretches.items():
        judgement = side.judgements[target]
        if name in stretch.sources and judgement.status is Status.SOUND:
            from_above = side.error_without(target, [name])
            if math.isfinite(from_above) and from_above > NEARER * (judgement.own_error or 0.0):
                return True
    return False


def _is_shown(evidence: Evidence, effect: Effect, sample: int) -> bool:
    """Whether the outputs' error has a good part of this effect in it, pointing the same way."""
    name = most_affected(effect)
    if name not in evidence.outputs:
        return False
    shift, seen = effect[name], evidence.errors_in(sample)[name]
    if math.isinf(shift.rel_l2):
        return math.isinf(seen)
    return shift.rel_l2 >= LARGE_SHARE * seen and shift.left < seen


def _is_most_of_a_loss(evidence: Evidence, effect: Effect, sample: int) -> bool:
    """Two gross errors look a little alike, and rounding like anything. This must be most of more than rounding."""
    name = most_affected(effect)
    seen = evidence.errors_in(sample)[name]
    is_most = math.isinf(seen) or effect[name].left < MOSTLY_GONE * seen
    rows = [row for row in evidence.ledger.rows_of(name) if row.sample == sample]
    return is_most and not all(is_honest(evidence, evidence.ledger, row) for row in rows)


def _is_lacking(evidence: Evidence, effect: Effect, sample: int, *, was_read: bool) -> bool:
    """Whether the outputs err by far less than this would make them."""
    if evidence.absent_when_plain(effect, sample):
        return True
    seen = evidence.errors_in(sample).get(most_affected(effect), math.inf)
    return not was_read and _FAR_LESS * seen < min(largest(effect), 1.0)
