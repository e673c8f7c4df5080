"""The rules in their order, and the verdict that follows from their conclusions."""

import dataclasses
from collections.abc import Iterator

from layerdiff.core.vocabulary import Role, Verdict
from layerdiff.diagnosis import costs, output_table, tables
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Diagnosis, Fact
from layerdiff.diagnosis.generation import generation_of
from layerdiff.diagnosis.rules import (
    allowed,
    amplified,
    caveats,
    export,
    faults,
    handed_over,
    harmless,
    hidden,
    inputs,
    leftover,
    misfed,
    near_ties,
    non_finite,
    other_build,
    overall,
    precision,
    quantization,
    ranges,
    reference,
    saturation,
    summary,
    taken_over,
    truncation,
    unjudged,
    unmarked_overflow,
    versions,
    widened,
)
from layerdiff.diagnosis.rules.conclusions import Conclusions, Rule, is_allowed


def conclude(evidence: Evidence) -> Conclusions:
    """If the reference's own outputs are wrong, the candidate answers to its marked ones."""
    if wrong := reference.hidden_in_reference(evidence):
        return _conclude(reference.with_marked_reference(evidence)) + Conclusions(findings=wrong[:1])
    return _conclude(evidence)


def _conclude(evidence: Evidence) -> Conclusions:
    """Where a mistake in the inputs explains what the rules found, they start again from that."""
    found = _apply_rules(evidence, Conclusions())
    explained = misfed.find_misfed(evidence, found)
    return _apply_rules(misfed.without_excused(evidence, explained), explained) if explained.findings else found


def _apply_rules(evidence: Evidence, found: Conclusions) -> Conclusions:
    """Each rule sees what those before it found, so that one root cause is one finding."""
    found += inputs.find_other_inputs(evidence, found)
    for rule in _rules(evidence, same_inputs=not found.doubts and not found.findings):
        found += rule(evidence, found)
    return found


def _rules(evidence: Evidence, *, same_inputs: bool) -> Iterator[Rule]:
    # What single nodes show.
    yield faults.find_candidate_faults
    yield export.find_export_faults if evidence.reference.seen.paired else faults.find_reference_faults
    if same_inputs:
        yield ranges.find_range_losses
    yield precision.find_lower_precision
    yield allowed.strike_allowed
    yield unjudged.find_unjudged
    # What is left of the outputs' error, which means something only once every node has been seen to be right.
    if same_inputs and evidence.complete:
        yield saturation.find_saturation
        yield unmarked_overflow.find_unmarked_overflows
        yield hidden.find_hidden
        if evidence.session.quantized:
            yield quantization.rank_quantizers
        yield near_ties.explain_near_ties
        yield leftover.find_leftover
        yield truncation.explain_truncation
        yield amplified.find_amplified
        yield overall.find_unexamined
    yield overall.weigh_requirements
    yield unjudged.tell_of_unverified
    yield unjudged.find_missing_outputs
    yield non_finite.find_non_finite
    yield widened.tell_what_a_gpu_does
    yield taken_over.explain_taken_over
    yield handed_over.tell_of_handed_over
    yield other_build.doubt_other_build
    yield caveats.add_caveats


def diagnose(evidence: Evidence) -> Diagnosis:
    evidence.session.progress("Weighing the errors")
    found, side, paired = conclude(evidence), evidence.candidate, evidence.reference.seen.paired
    accepted = [each for each in found.findings if is_allowed(evidence, each)]
    standing = [each for each in found.findings if not is_allowed(evidence, each)]
    verdict, summed_up = _verdict(evidence, found)
    # A tolerance is suggested only where nothing is wrong, so that it cannot bless a bug.
    suggesting = verdict in (Verdict.MATCH, Verdict.ROUNDING) and not accepted
    reordered = [gap.output for gap in evidence.overall.gaps if gap.reordered]
    within_limit = set(evidence.outputs).difference(reordered, found.past_limit(evidence), evidence.overall.freed)
    # Below a result that was taken over, the error lacks all that came before.
    within_limit -= evidence.model.reach(name for node in taken_over.closed_nodes(evidence) for name in node.writes)
    layers = tables.layers(evidence, suggesting=suggesting)
    unmarked_overflow.hold_against_fp16(layers, found.findings)
    harmless.label_harmless(evidence, found, layers, passes=suggesting)
    costs.add_costs(evidence, layers, found.findings, found.quantizers)
    whole, others = evidence.overall, output_table.other_metrics(evidence.overall)
    outputs = output_table.outputs(evidence, [*others, *whole.metrics], suggest_for=within_limit if suggesting else ())
    if isinstance(summed_up, summary.Rounding) and not any(row.suggested for row in outputs if not row.state):
        summed_up = dataclasses.replace(summed_up, magnitude=None)  # which would point to the tolerances
    return Diagnosis(
        verdict=verdict,
        summary=summed_up,
        versions=versions.which_is_right(evidence, standing),
        findings=standing,
        allowed=accepted,
        notes=(*found.notes, *found.doubts) if verdict is Verdict.DIVERGED else found.notes,
        layers=layers,
        outputs=outputs,
        worst=whole.worst(coarse=found.is_coarse(evidence)),
        past_limit=found.samples_past_limit(evidence),
        metrics=whole.metrics,
        other_metrics=others,
        generation=generation_of(whole),
        first_divergence=tables.first_divergence(layers),
        unjudged=found.unjudged,
        unverified=unjudged.unverified_nodes(evidence),
        unobserved=[name for name in side.model.tensors if name not in side.judgements] if evidence.complete else (),
        handed_over={each.other: each.nodes for each in handed_over.handed_over(evidence, Role.CANDIDATE)},
        emulated=tables.emulated_costs(evidence),
        stages=evidence.stages,
        pairing=tables.paired_modules(paired) if paired else None,
        quantizers=found.quantizers,
    )


def _verdict(evidence: Evidence, found: Conclusions) -> tuple[Verdict, Fact]:
    if findings := [each for each in found.findings if not is_allowed(evidence, each)]:
        return Verdict.DIVERGED, summary.of_findings(evidence, findings)
    past_limit = {} if inputs.doubted_inputs(found) else found.past_limit(evidence)
    unmet = [each for each in evidence.overall.metrics if each.holds is False]
    if unmet and not inputs.doubted_inputs(found):
        return Verdict.DIVERGED, summary.Unmet(unmet, bool(evidence.overall.unreachable), bool(found.findings))
    if evidence.session.options.tolerance_given and past_limit:
        return Verdict.DIVERGED, summary.OutsideTolerance(list(past_limit))
    if found.doubts:
        return Verdict.INCONCLUSIVE, summary.Doubts(found.doubts)
    worst = max(evidence.overall.counted(coarse=found.is_coarse(evidence)), key=lambda gap: gap.error, default=None)
    cost = summary.Cost(worst.error, worst.without_padding) if worst else summary.Cost(0.0)
    if found.findings or found.beyond_fp32(evidence):
        return Verdict.ROUNDING, summary.of_rounding(evidence, cost, beside_allowed=bool(found.findings))
    return Verdict.MATCH, summary.Match(cost, bool(taken_over.closed_nodes(evidence)))
