"""What a rule gives back, and what it is shown of the rules before it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from layerdiff.core.report import Quantizer
from layerdiff.core.vocabulary import Cause
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact, FindingFact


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
            unsaturated=later.unsaturated or self.unsaturated,
        )

    def has(self, cause: Cause) -> bool:
        return any(finding.cause is cause for finding in self.findings)

    def past_limit(self, evidence: Evidence) -> list[str]:
        return evidence.past_limit(coarse=self.coarse)

    def beyond_fp32(self, evidence: Evidence) -> bool:
        """Whether anything but FP32 rounding sets the two sides apart."""
        return evidence.coarse or self.coarse or self.stepped


# A rule reads the evidence and the conclusions so far, and returns its own.
Rule = Callable[[Evidence, Conclusions], Conclusions]


def is_allowed(evidence: Evidence, finding: FindingFact) -> bool:
    return not set(finding.nodes).isdisjoint(evidence.session.options.allow)
