"""What a rule gives back, and what it is shown of the rules before it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from layerdiff.core.report import Quantizer
from layerdiff.core.vocabulary import Cause, Role
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact
from layerdiff.diagnosis.ledger import Ledger


@dataclass(frozen=True)
class Excess:
    """The sample in which an output is furthest past its limit, and its error there."""

    sample: int
    error: float


@dataclass(frozen=True, kw_only=True)
class Conclusions:
    """One rule's, or with `+` those of several. They only ever add up: no rule takes another's away."""

    findings: Sequence[FindingFact] = ()
    notes: Sequence[Fact] = ()
    doubts: Sequence[Fact] = ()  # reasons not to call the run sound
    accounted: Collection[str] = frozenset()  # tensors whose error has its explanation
    coarse: bool = False  # rounding coarser than FP32's was shown, though perhaps in no single node
    stepped: bool = False  # a near-tie or a saturated sum moved something by a whole step, and is no fault
    unjudged: Sequence[str] = ()  # nodes
    open_outputs: Collection[str] = frozenset()  # they differ below an unjudged node
    quantizers: Sequence[Quantizer] = ()
    excused: Collection[tuple[Role, str]] = ()  # tensors that are wrong because the inputs differ
    struck: Sequence[str] = ()  # tensors whose own errors were allowed
    ledger: Ledger | None = None  # with those struck out
    unsaturated: Store | None = None  # the plain outputs once integer kernels are kept from saturating

    def __add__(self, later: "Conclusions") -> "Conclusions":
        return Conclusions(
            findings=(*self.findings, *later.findings),
            notes=(*self.notes, *later.notes),
            doubts=(*self.doubts, *later.doubts),
            accounted=frozenset((*self.accounted, *later.accounted)),
            coarse=self.coarse or later.coarse,
            stepped=self.stepped or later.stepped,
            unjudged=(*self.unjudged, *later.unjudged),
            open_outputs=frozenset((*self.open_outputs, *later.open_outputs)),
            quantizers=(*self.quantizers, *later.quantizers),
            excused=(*self.excused, *later.excused),
            struck=(*self.struck, *later.struck),
            ledger=later.ledger or self.ledger,
            unsaturated=later.unsaturated or self.unsaturated,
        )

    def has(self, cause: Cause) -> bool:
        return any(finding.cause is cause for finding in self.findings)

    def past_limit(self, evidence: Evidence) -> dict[str, Excess]:
        """The outputs that are outside the given tolerance or, without one, past --max-error in some sample."""
        if evidence.session.options.tolerance_given:  # that must hold whatever is allowed
            outside = {name: tally for name, tally in evidence.outputs.items() if tally.outside}
            return {name: Excess(evidence.worst_sample(name), tally.rel_l2) for name, tally in outside.items()}
        rows = (self.ledger or evidence.ledger).past_limit(coarse=evidence.coarse or self.coarse)
        return {row.output: Excess(row.sample, error) for row, error in sorted(rows, key=lambda each: each[1])}

    def beyond_fp32(self, evidence: Evidence) -> bool:
        """Whether anything but FP32 rounding sets the two sides apart."""
        return evidence.coarse or self.coarse or self.stepped


# A rule reads the evidence and the conclusions so far, and returns its own.
Rule = Callable[[Evidence, Conclusions], Conclusions]


def is_allowed(evidence: Evidence, finding: FindingFact) -> bool:
    return not set(finding.nodes).isdisjoint(evidence.session.options.allow)


def accounted_by(evidence: Evidence, finding: FindingFact, tensors: Iterable[str]) -> set[str]:
    """All that lies below these tensors of a finding. An allowed one accounts for nothing but its own entry."""
    if is_allowed(evidence, finding):
        return set()
    tensors = list(tensors)
    return evidence.model.reach(tensors) | evidence.candidate.model.reach(tensors)
