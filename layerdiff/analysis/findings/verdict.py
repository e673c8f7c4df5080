"""The rules in their order, and the verdict with its sentence."""

from collections import Counter

from layerdiff.analysis.evidence import Evidence
from layerdiff.analysis.findings import amplified, export, faults, hidden, precision, quantization, ranges
from layerdiff.analysis.findings.case import Case, quoted
from layerdiff.analysis.replay.judgement import Judgement
from layerdiff.core.report import Report
from layerdiff.core.text import count, figure, listing
from layerdiff.numerics.formats import COARSENESS


def conclude(evidence: Evidence, report: Report) -> None:
    case, job = Case(evidence), evidence.job
    job.progress("Weighing the errors")
    excused = faults.wrong_inputs(case, evidence.candidate), faults.wrong_inputs(case, evidence.reference)
    faults.find_faults(case, evidence.candidate, excused[0])
    if job.paired:
        export.find_export_faults(case, report, job.paired)
    else:
        faults.find_faults(case, evidence.reference, excused[1])
    if not any(excused):
        ranges.find_range_losses(case)
    precision.find_lower_precision(case)
    open_outputs = _unjudged(case, report)
    if not any(excused) and evidence.complete:
        hidden.find_hidden(case)
        if job.quantized:
            quantization.rank_quantizers(case, report)
        amplified.explain_near_ties(case)
        tolerance_only = job.options.tolerance_given and all(_allowed(evidence, each.nodes) for each in case.findings)
        past = [
            name
            for name in evidence.past_limit
            if (tolerance_only or name not in case.accounted) and name not in open_outputs
        ]
        if past and not case.doubts and not (tolerance_only and case.findings):
            amplified.find_amplified(case, past)
    if missing := [name for name in evidence.model.outputs if name not in evidence.outputs]:
        case.doubts.append(
            f"The output{'s' * (len(missing) > 1)} {quoted(missing)} could not be compared: one side lacks it."
        )
    for finding in case.findings:
        (report.allowed if _allowed(evidence, finding.nodes) else report.findings).append(finding)
    report.notes += _notes(case, report)
    outside = job.options.tolerance_given and evidence.past_limit and not any(excused)
    if report.findings or outside:
        report.verdict, report.summary = "diverged", _diverged(case, report)
        report.notes += case.doubts
    elif case.doubts:
        report.verdict, report.summary = "inconclusive", " ".join(case.doubts)
    elif evidence.coarse or report.allowed:
        report.verdict, report.summary = "rounding", _rounding(evidence, report)
    else:
        report.verdict, report.summary = "match", _match(evidence)


def _allowed(evidence: Evidence, nodes: list[str]) -> bool:
    return not set(nodes).isdisjoint(evidence.job.options.allow)


def _unjudged(case: Case, report: Report) -> set[str]:
    """Record the nodes that could not be judged, and return the outputs that differ below them."""
    evidence = case.evidence
    sweep = evidence.candidate
    declared = evidence.job.options.precision

    def unsettled(judgement: Judgement, name: str) -> bool:
        # TF32 is TensorRT's default, so a stretch of its size needs no more proof. Other formats do.
        guessed = judgement.presumed and (judgement.arithmetic != "tf32" or len(sweep.units[name].working) == 1)
        reported = declared is not None and COARSENESS.get(judgement.arithmetic or "", 0) > COARSENESS[declared]
        return judgement.status in ("unjudged", "disputed") or (guessed and not reported)

    names = [name for name in sweep.having(lambda _: True) if unsettled(sweep.judgements[name], name)]
    report.unjudged = list(dict.fromkeys(node.name for name in names for node in sweep.units[name].working))
    if not names:
        return set()
    below = evidence.model.reach(names)
    open_outputs = {name for name, tally in evidence.outputs.items() if tally.outside and name in below}
    disputed = [
        name
        for name in names
        if sweep.judgements[name].status == "disputed"
        and not evidence.model.reach([name]).isdisjoint(evidence.model.outputs)
    ]
    first = sweep.judgements[(disputed or names)[0]]
    reason = first.reason or (
        f"its error is of the size of {str(first.arithmetic).upper()}, which nothing else shows (--precision says so)"
    )
    sentence = (
        f"{count(len(report.unjudged), 'node')} could not be judged ({quoted(report.unjudged)}), because {reason}."
    )
    if disputed:
        case.doubts.append(f"{sentence} Check it on another runtime.")
    elif differing := sorted(open_outputs - case.accounted):
        worst = max(evidence.outputs[name].rel_l2 for name in differing)
        case.doubts.append(
            f"The outputs differ by {figure(worst)}, and the cause may lie where nothing can be said: {sentence}"
        )
    else:
        case.notes.append(sentence)
    return open_outputs


def _notes(case: Case, report: Report) -> list[str]:
    evidence, notes = case.evidence, case.notes
    sweep, job = evidence.candidate, evidence.job
    for finding in report.allowed:
        notes.append(f"Allowed: {finding.cause} at {quoted(finding.nodes)}.")
    if job.candidate.refused:
        notes.append(
            f"The candidate did not build with {quoted(job.candidate.refused)} marked, so those went unobserved."
        )
    if sweep.mismatched:
        notes.append(f"{quoted(sweep.mismatched)} means something else in the candidate, and was left out.")
    longest = max(sweep.units.values(), key=lambda unit: len(unit.working), default=None)
    if longest and len(longest.working) > 4 and not report.findings:
        notes.append(
            f"The {len(longest.working)} nodes up to {longest.last} were judged only as a whole, so a fault smaller "
            "than their rounding together would not show."
        )
    for name, real in evidence.without_padding.items():
        if real < evidence.outputs[name].rel_l2 / 2 and evidence.outputs[name].rel_l2 > job.options.max_error:
            notes.append(f'Most of the error of "{name}" lies on padding. At real positions it is {figure(real)}.')
    if (
        evidence.coarse
        and not report.findings
        and (ranked := [name for name in evidence.outputs if name in evidence.model.ranked])
    ):
        notes.append(f"On other inputs a near-tie may swap rows of {quoted(ranked)}, and no tolerance holds then.")
    return [*notes, *job.candidate.traits.notes, *job.reference.traits.notes]


def _diverged(case: Case, report: Report) -> str:
    if not report.findings:
        return f"{quoted(case.evidence.past_limit)} is outside the given tolerance. No further cause could be named."
    if [finding.cause for finding in report.findings] == ["amplified"]:
        return f"No node is faulty, but rounding costs more than is allowed. {_arithmetic(case.evidence)}".strip()
    causes = Counter(finding.cause for finding in report.findings)
    places = [finding.nodes[0] for finding in report.findings if len(finding.nodes) == 1]
    return f"{count(len(report.findings), 'finding')}: {listing(causes)}" + (
        f", at {quoted(places)}." if places else "."
    )


def _arithmetic(evidence: Evidence) -> str:
    sentences = []
    for sweep in (evidence.candidate, evidence.reference):
        ran: dict[str, list[str]] = {}
        for name in sweep.having(lambda each: each.coarse and each.status == "sound" and each.arithmetic):
            judgement = sweep.judgements[name]
            label = (
                str(judgement.arithmetic).upper()
                if judgement.arithmetic != "fp32"
                else f"FP32 with a {judgement.detail}"
            )
            ran.setdefault(label, []).extend(node.op for node in sweep.units[name].working)
        parts = []
        for label, ops in ran.items():
            nodes = count(len(ops), ops[0] if len(set(ops)) == 1 else "node")
            default = (
                label == "TF32"
                and sweep.subject.traits.side.precision is None
                and "TensorRT" in sweep.subject.traits.side.title
            )
            parts.append(f"{nodes} ran in {label}" + (", TensorRT's default where the GPU has it" if default else ""))
        if any(
            len(sweep.units[name].working) > 4 for name in sweep.having(lambda each: each.coarse and each.arithmetic)
        ):
            parts = [f"the error is what {listing(ran)} would cost"]
        if parts:
            text = listing(parts)
            sentences.append(
                f"{text[0].upper()}{text[1:]}." if sweep is evidence.candidate else f"In the reference, {text}."
            )
    return " ".join(sentences)


def _largest_error(evidence: Evidence) -> float:
    return max((tally.rel_l2 for tally in evidence.outputs.values()), default=0.0)


def _rounding(evidence: Evidence, report: Report) -> str:
    options = evidence.job.options
    cause = "Quantization costs" if evidence.job.quantized else "Rounding costs"
    lead = "No other finding. The outputs differ by" if report.allowed else f"No fault. {cause} the outputs"
    sentences = [f"{lead} {figure(_largest_error(evidence))}.", _arithmetic(evidence)]
    outside = [tally for tally in evidence.outputs.values() if tally.outside and not tally.exact and tally.finite]
    if options.tolerance_given:
        sentences.append("They are within the given tolerance.")
    elif outside and not report.allowed:
        sentences.append(f"Values reach {max(tally.magnitude for tally in outside):.3g} here, so 1e-5 cannot hold.")
        finer = (
            "."
            if evidence.format.name == "fp32"
            else ", or use --precision fp32."
            if evidence.job.candidate.traits.live
            else ", or build in FP32 without TF32."
        )
        sentences.append(f"Accept the suggested tolerances{finer}")
    return " ".join(filter(None, sentences))


def _match(evidence: Evidence) -> str:
    error = _largest_error(evidence)
    if not error:
        return "The outputs are identical, and no node errs by more than FP32 rounding."
    return (
        f"No node errs by more than FP32 rounding, which costs the outputs {figure(error)}. There is nothing to mend."
    )
