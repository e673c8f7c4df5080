"""All that was measured of two sides, before any conclusion is drawn."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

from layerdiff.core.vocabulary import Role, Witness
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.diagnosis.facts import Impact, Stages
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.ledger import Ledger
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.weigh import Effect, Weigher, largest, most_affected, share
from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Status
from layerdiff.judge.stretch import LONG_STRETCH
from layerdiff.judge.trace import JudgedTrace
from layerdiff.numerics.formats import Array, Format, coarsest
from layerdiff.numerics.stats import Tally, distance
from layerdiff.session.emulation import Emulations
from layerdiff.session.observe import Observation
from layerdiff.session.session import Session, SideSetup

# An error that is at least this share of an output's is taken to be what arrives there. Errors add in squares and
# partly cancel, so a true cause is seldom the whole.
LARGE_SHARE = 0.3
MOSTLY_GONE = 0.7  # of an output's error, once a cause is taken out: that cause was then half of it, in squares
_CLEARLY_LESS = 5  # times, so that another build's luck with its roundings does not pass for a cure


def compare_tensor(session: Session, name: str, candidate: Trace | Store, reference: Trace | Store) -> Tally:
    """Over all samples, under the session's tolerance."""
    tally = Tally(*session.options.tolerance)
    for sample in session.samples:
        tally.add(candidate.get(name, sample), reference.get(name, sample), sample)
    return tally


def incoming_error(judged: JudgedTrace, totals: Mapping[str, Tally], name: str) -> float:
    """The largest total error among the observed operands of this tensor's stretch."""
    operands = judged.stretches[name].sources if name in judged.stretches else []
    return max((totals[each].rel_l2 for each in operands if each in totals), default=0.0)


@dataclass(frozen=True)
class Testimony:
    """What the witnesses say of one suspect. It is a fault unless one has cleared it."""

    bore_out: Sequence[Witness] = ()
    cleared_by: Witness | None = None
    effect: Effect | None = None
    unshipped: bool = False  # the shipped outputs clearly lack its effect


@dataclass(frozen=True)
class SideEvidence(JudgedTrace):
    """One side's judgements, with how it was set up and what was seen of it."""

    setup: SideSetup
    seen: Observation
    testimony: Mapping[str, Testimony]

    @property
    def role(self) -> Role:
        return self.setup.role


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the rules read. Nothing in it changes; a rule that needs an experiment makes it through `session`."""

    session: Session
    candidate: SideEvidence
    reference: SideEvidence
    totals: Mapping[str, Tally]  # each marked tensor against the reference's
    complete: bool  # False if a search stopped before it had looked at every tensor
    emulations: Emulations
    screened: Standing | None = None  # the outputs on all samples, where the session holds only a few

    @property
    def model(self) -> Model:
        return self.session.model

    @property
    def sides(self) -> tuple[SideEvidence, SideEvidence]:
        return self.candidate, self.reference

    def side(self, role: Role) -> SideEvidence:
        return self.candidate if role is Role.CANDIDATE else self.reference

    @property
    def weigher(self) -> Weigher:
        return Weigher(self.session, self.reference.seen.trace, self.candidate.seen.shipped, self.candidate.seen.trace)

    def compare(self, name: str, candidate: Trace | Store, reference: Trace | Store) -> Tally:
        return compare_tensor(self.session, name, candidate, reference)

    def incoming(self, name: str) -> float:
        return incoming_error(self.candidate, self.totals, name)

    def shipped(self, name: str, sample: int) -> tuple[Array, Array]:
        """An output as the candidate ships it, and as the reference does."""
        return self.candidate.seen.shipped.get(name, sample), self.reference.seen.shipped.get(name, sample)

    @cached_property
    def outputs(self) -> Mapping[str, Tally]:
        """Those that count and that both sides have, as they ship."""
        ours, theirs = self.candidate.seen.shipped, self.reference.seen.shipped
        names = [name for name in self.session.scope.outputs if name in ours and name in theirs]
        return MappingProxyType({name: self.compare(name, ours, theirs) for name in names})

    @property
    def overall(self) -> Standing:
        """How the outputs stand on all of the user's samples, under the user's numbers for them."""
        return self.screened or self.ledger.standing

    @cached_property
    def overall_outputs(self) -> Mapping[str, Tally]:
        if self.screened is None:
            return self.outputs
        session, ours, theirs = self.screened.session, self.screened.run, self.screened.expected
        names = [name for name in self.outputs if name in ours and name in theirs]
        return MappingProxyType({name: compare_tensor(session, name, ours, theirs) for name in names})

    def errors_in(self, sample: int) -> dict[str, float]:
        """Each output's error in one sample."""
        return {name: distance(*self.shipped(name, sample)) for name in self.outputs}

    def impact(self, effect: Effect | None, sample: int) -> Impact | None:
        """No more is claimed than was seen."""
        if effect is None:
            return None
        seen = self.errors_in(sample)
        size = max((min(shift.rel_l2, seen[name]) for name, shift in effect.items() if name in seen), default=0.0)
        if _CLEARLY_LESS * size < min(largest(effect), 1.0):
            return Impact(size, None, undone=True)
        return Impact(size, share(effect, seen))

    def is_shared(self, name: str) -> bool:
        """Whether the candidate is wrong here, with the very values that the reference has."""
        ours, theirs = (side.judgements.get(name) for side in self.sides)
        tally = self.totals.get(name)
        if not (ours and theirs and tally) or not ours.status is theirs.status is Status.FAULT:
            return False
        return not tally.outside and tally.rel_l2 <= min(ours.own_error or 0.0, 1.0) / _CLEARLY_LESS

    def absent_when_plain(self, effect: Effect, sample: int) -> bool:
        """Whether an error of the marked run is clearly not in the unmarked one."""
        if self.candidate.seen.plain is None or not largest(effect):
            return False
        name = most_affected(effect)
        if name not in self.totals or name not in self.outputs:
            return False
        expected = min(effect[name].rel_l2, self.totals[name].rel_l2, 1.0)
        return distance(*self.shipped(name, sample)) < expected / _CLEARLY_LESS

    @cached_property
    def format(self) -> Format:
        """The coarsest arithmetic that was seen on either side."""
        return coarsest(each.arithmetic for side in self.sides for each in side.judgements.values() if each.coarse)

    @cached_property
    def coarse(self) -> bool:
        """Whether any node errs by more than FP32 rounding."""
        return any(each.coarse for side in self.sides for each in side.judgements.values())

    @cached_property
    def ledger(self) -> Ledger:
        """With nothing struck out."""
        ours, theirs = self.candidate.seen, self.reference.seen
        return Ledger(Layout(self.session, theirs.trace), list(self.outputs), ours.shipped, theirs.shipped)

    def ledger_without(self, own_errors: Sequence[str], decisions: Sequence[str] = ()) -> Ledger | None:
        """With these errors and decisions of the candidate's struck out. None if they cannot be put into a run."""
        expected = self.weigher.rerun(self.candidate, own_errors, decisions)
        return None if expected is None else dataclasses.replace(self.ledger, expected=expected)

    @cached_property
    def set_aside(self) -> frozenset[str]:
        """The tensors below a suspect that was cleared. For those, the marked run is no honest one."""
        return frozenset(self.model.reach(self.candidate.with_status(Status.CLEARED)))

    @cached_property
    def seen_node_by_node(self) -> frozenset[str]:
        """The outputs whose marked error is all accounted for: each rounding on the way was judged on its own."""
        side = self.candidate

        def is_long(name: str) -> bool:
            stretch = side.stretches[name]
            rounding = stretch.length - sum(node.has(Trait.EXACT) for node in stretch.working)
            return rounding >= LONG_STRETCH and bool(side.judgements[name].own_error)

        vague = self.model.reach(filter(is_long, side.stretches))
        return frozenset(name for name in self.outputs if name in self.totals) - vague - self.set_aside

    @cached_property
    def stages(self) -> Stages | None:
        paired = self.reference.seen.paired
        if paired is None or paired.exported is None or not self.outputs:
            return None

        def worst(ours: Store | Trace, theirs: Store | Trace) -> float:
            return max(self.compare(name, ours, theirs).rel_l2 for name in self.outputs)

        return Stages(
            worst(paired.exported, self.reference.seen.shipped), worst(self.candidate.seen.shipped, paired.exported)
        )
