"""Saved outputs that are right for other inputs: the given ones, with a usual mistake in preparing them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

from layerdiff.core.vocabulary import Cause, Precision, Role
from layerdiff.diagnosis.evidence import Evidence, SideEvidence
from layerdiff.diagnosis.facts import FindingFact
from layerdiff.diagnosis.input_guesses import Guess
from layerdiff.diagnosis.input_search import FAR_NEARER, InputSearch, read_inputs
from layerdiff.diagnosis.rules.conclusions import Conclusions
from layerdiff.judge.judgement import Judgement, Status
from layerdiff.judge.stretch import LONG_STRETCH, Stretch


@dataclass(frozen=True)
class Fed:
    """What was fed: this guess or, where the results cannot tell them apart, one of these."""

    guesses: Sequence[Guess]
    several_inputs: bool  # the model has, so that a change must say which it is in


@dataclass(frozen=True, kw_only=True)
class Misfed(FindingFact):
    """Changed so, the inputs give these tensors to within `left` in every sample. As given, they leave `before`."""

    cause: Cause = Cause.INPUT
    as_if: Fed
    tensors: Sequence[str]
    left: float
    before: float
    samples: int
    only_plain: bool  # the marked run had the given inputs, and the unmarked one had not


def find_misfed(evidence: Evidence, so_far: Conclusions) -> Conclusions:
    """`so_far` is what all other rules make of the run. If they found nothing, nothing is tried."""
    found = Conclusions()
    if not so_far.findings and not so_far.doubts:
        return found
    for side in (each for each in evidence.sides if each.setup.traits.inputs_unchecked):
        for finding in _findings(evidence, side, so_far):
            is_new = all(each.as_if != finding.as_if for each in found.findings)  # one application may have made both
            found += Conclusions(
                findings=[finding] if is_new else [],
                accounted=evidence.model.reach(finding.tensors) | side.model.reach(finding.tensors),
                excused=[] if finding.only_plain else [(side.role, name) for name in finding.tensors],
            )
    return found


def without_excused(evidence: Evidence, found: Conclusions) -> Evidence:
    """The tensors that other inputs reproduce are sound, so that no rule blames or doubts them."""

    def cleared(side: SideEvidence) -> SideEvidence:
        sound = {name: Judgement() for role, name in found.excused if role is side.role}
        return replace(side, judgements=MappingProxyType({**side.judgements, **sound}))

    return replace(evidence, candidate=cleared(evidence.candidate), reference=cleared(evidence.reference))


def _findings(evidence: Evidence, side: SideEvidence, so_far: Conclusions) -> Iterator[Misfed]:
    """From the first tensors that were seen, or else from unmarked outputs that came in a file of their own."""
    first = _reading_inputs(evidence, side, {name: side.stretches[name] for name in side.having()})
    if wrong := [name for name in first if _looks_wrong(evidence, side, name)]:
        yield from _search(evidence, side, first, wrong, only_plain=False)
    elif side.role is Role.CANDIDATE and (plain := side.setup.saved_plain) is not None:
        names = [name for name in side.model.outputs if name in plain and name in side.model.producer]
        whole = {name: Stretch.of(side.model, [name], plain, evidence.session.inputs) for name in names}
        whole = _reading_inputs(evidence, side, whole)
        hidden = {each.tensor for each in so_far.findings if each.cause is Cause.OPTIMIZATION}
        if wrong := [name for name in whole if name in hidden]:
            yield from _search(evidence, side, whole, wrong, only_plain=True)


def _reading_inputs(evidence: Evidence, side: SideEvidence, stretches: Mapping[str, Stretch]) -> dict[str, Stretch]:
    return {
        name: stretch
        for name, stretch in stretches.items()
        if name not in side.model.static
        and side.model.specs[name].tensor
        and read_inputs(stretch, evidence.session.inputs)
    }


def _looks_wrong(evidence: Evidence, side: SideEvidence, name: str) -> bool:
    """A long stretch may pass its replay, and still be off by far more than an honest run is."""
    judgement, total = side.judgements[name], evidence.totals.get(name)
    if judgement.status is Status.FAULT:
        return True
    if total is None or not total.outside or judgement.status is Status.CLEARED:
        return False
    if name not in evidence.outputs or len(side.stretches[name].working) < LONG_STRETCH:
        return judgement.status is Status.UNJUDGED
    honest = evidence.emulations.to_nearest(side.setup.traits.side.precision or Precision.FP16)
    cost = evidence.compare(name, honest, evidence.reference.seen.shipped) if honest else None
    return cost is None or not cost.finite or total.rel_l2 > FAR_NEARER * cost.rel_l2


def _search(
    evidence: Evidence, side: SideEvidence, stretches: Mapping[str, Stretch], wrong: list[str], *, only_plain: bool
) -> Iterator[Misfed]:
    """Inputs that different tensors read may each have a mistake of their own."""
    session = evidence.session
    session.progress("Trying other inputs")
    while wrong:
        search = InputSearch(session, side, stretches, wrong)
        if not (fits := search.run()):
            return
        best = fits[0]
        yield Misfed(
            side=side.role,
            tensor=next(name for name in best.tensors if name in wrong),
            sample=search.worst_sample,
            share=1.0 if set(best.tensors).issuperset(evidence.outputs) else None,
            as_if=Fed([fit.guess for fit in fits], len(session.inputs.names) > 1),
            tensors=best.tensors,
            left=max(fit.left for fit in fits),
            before=best.before,
            samples=len(session.inputs),
            only_plain=only_plain,
        )
        wrong = [name for name in wrong if name not in best.tensors]
