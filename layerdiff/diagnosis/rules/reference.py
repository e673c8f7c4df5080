"""A reference that optimizes may have a hidden fault of its own. The candidate must not be blamed for that."""

from dataclasses import replace

from layerdiff.backends.capabilities import Optimizer
from layerdiff.core.vocabulary import Role
from layerdiff.data.trace import Trace
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.rules.hidden import HiddenFault
from layerdiff.judge.judgement import Status


def hidden_in_reference(evidence: Evidence) -> list[HiddenFault]:
    """One for each output that is right when marked, and unmarked errs by more than all rounding on the way can."""
    side = evidence.reference
    plain, marked = side.seen.plain, side.seen.trace
    if plain is None or not side.setup.live or side.setup.traits.literal:
        return []
    below_faults = side.model.reach(side.with_status(Status.FAULT, Status.DISPUTED))
    found = []
    for name in evidence.outputs:
        if name not in side.model.producer or name not in plain or name not in marked or name in below_faults:
            continue
        moved = evidence.compare(name, marked, plain)  # as the table of outputs has it
        if not moved.outside:
            continue
        evidence.session.progress("Checking what marking changed in the reference")
        judgement = side.in_build(name, plain, left_out=plain.names)
        if judgement.status is Status.FAULT:
            fault = HiddenFault(
                side=Role.REFERENCE,
                tensor=name,
                sample=judgement.sample,
                plain_error=moved.rel_l2,
                marked_error=None,
                live=True,
                has_passes=isinstance(side.setup.source, Optimizer),
            )
            found.append(fault)
    return found


def with_marked_reference(evidence: Evidence) -> Evidence:
    """The reference's marked outputs stand in for those that it ships. What was screened against those is void."""
    seen = evidence.reference.seen
    marked = {name: seen.trace.owners.get(name, store) for name, store in seen.shipped.owners.items()}
    reference = replace(evidence.reference, seen=replace(seen, shipped=Trace(marked), plain=None))
    return replace(evidence, reference=reference, screened=None)
