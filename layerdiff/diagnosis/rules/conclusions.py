"""What a rule gives back, and what it is shown of the rules before it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from layerdiff.core.report import Quantizer
from layerdiff.core.vocabulary import Cause, Role
from layerdiff.data.store import Store
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Excess, Fact, FindingFact
from layerdiff.diagnosis.ledger import Ledger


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
    explained_when_plain: Collection[str] = ()  # outputs that are worse unmarked, for a reason that was found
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
            explained_when_plain=(*self.explained_when_plain, *later.explained_when_plain),
            ledger=later.ledger or self.ledger,
            unsaturated=later.unsaturated or self.unsaturated,
        )

    def has(self, cause: Cause) -> bool:
        return any(finding.cause is cause for finding in self.findings)

    def is_coarse(self, evidence: Evidence) -> bool:
        return evidence.coarse or self.coarse

    def past_limit(self, evidence: Evidence) -> dict[str, Excess]:
        """The outputs that miss the limit in some sample, or a requirement. Those must hold whatever is allowed."""
        session, overall, coarse = evidence.session, evidence.overall, self.is_coarse(evidence)
        struck = None if session.options.tolerance_given else self.ledger
        found = {}
        if session.numbering.steps and struck is None:  # then a step's error includes the drift before it
            for name, gap in overall.misses(coarse=coarse).items():
                found[name] = Excess(session.numbering.nearest(gap.sample), gap.sample, gap.error, gap.part)
        else:
            for name, gap in (struck or evidence.ledger).standing.misses(coarse=coarse).items():
                found[name] = Excess(gap.sample, session.numbering.number_of(gap.sample), gap.error, gap.part)
        return found | dict(self._unmet(evidence))

    def _unmet(self, evidence: Evidence) -> Iterator[tuple[str, Excess]]:
        """A requirement on several outputs fails once: at one whose error has its explanation, or else at the worst."""
        overall, explained = evidence.overall, {*self.accounted, *self.open_outputs}
        for gauge, metric in zip(overall.gauges, overall.metrics, strict=True):
            if metric.holds is False and metric not in overall.unreachable:
                gaps = [gap for gap in overall.gaps if gap.output in gauge.outputs and gap.sample == metric.sample]
                gap = max(gaps, key=lambda gap: (gap.output in explained, gap.error), default=None)
                name, error, part = (gap.output, gap.error, gap.part) if gap else (gauge.outputs[0], 0.0, None)
                nearest = evidence.session.numbering.nearest(metric.sample)
                yield name, Excess(nearest, metric.sample, error, part, metric)

    def samples_past_limit(self, evidence: Evidence) -> list[int]:
        """Among all of the user's, and whatever excuses them."""
        return sorted({gap.sample for gap in evidence.overall.counted(coarse=self.is_coarse(evidence)) if gap.past})

    def beyond_fp32(self, evidence: Evidence) -> bool:
        """Whether anything but FP32 rounding sets the two sides apart."""
        return self.is_coarse(evidence) or self.stepped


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
