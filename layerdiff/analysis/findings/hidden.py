"""Faults that are there only while nobody looks: the marked run is right, and the plain one is not."""

from layerdiff.analysis.evidence import Evidence, final
from layerdiff.analysis.findings.case import Case
from layerdiff.analysis.findings.saturation import without_saturation
from layerdiff.analysis.replay.judgement import Judgement
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding
from layerdiff.core.text import figure
from layerdiff.data.store import Store
from layerdiff.numerics.formats import FP32, coarsest
from layerdiff.numerics.ops.base import FP32_UNIT
from layerdiff.numerics.stats import distance

_REPEATS = 8
_DRIFT = 3  # times the marked run's error; less is what any change of kernels does


def judge_whole(evidence: Evidence, outputs: Store, name: str) -> Judgement:
    """One output of an unmarked run, against all that rounding could do to it along the whole model."""
    sweep = evidence.candidate
    return sweep.judged([sweep.unit([name], outputs, outputs.names)])[0][name]


def find_hidden(case: Case) -> None:
    evidence = case.evidence
    job, candidate = evidence.job, evidence.job.candidate
    plain = without_saturation(case) or candidate.plain
    if plain is None:
        case.notes.append(
            "Only the marked run was saved, and marking can hide a fault in a fusion. "
            "Give the unmarked model's outputs as --candidate-plain."
        )
        return
    if any(plain is store for store in candidate.trace.stores):
        return
    fmt = coarsest(evidence.candidate.assumed.formats)
    # In batches, each build leaves most fusions alone, so its outputs are no clean baseline.
    batched = len(candidate.trace.stores) > 1 and not candidate.pieced and not case.findings
    moved = 0.0
    for name in evidence.outputs:
        marked = evidence.totals.get(name)
        if name not in plain or marked is None or name not in evidence.candidate.model.producer:
            continue
        drift, total = (evidence.tally(name, plain, other) for other in (candidate.trace, final(job.reference)))
        moved = max(moved, drift.rel_l2)
        noise = 4 * FP32_UNIT + candidate.traits.resolution
        departs = drift.rel_l2 > _DRIFT * marked.rel_l2 + noise
        departs |= max(drift.peaks) > 2 * _DRIFT * max(marked.peaks) + 4 * noise * marked.magnitude
        if batched and not job.quantized:
            departs = total.rel_l2 > 8 * (FP32_UNIT if fmt is FP32 else fmt.unit)
        if not departs or (total.rel_l2 <= marked.rel_l2 and max(total.peaks) <= max(marked.peaks) and not batched):
            continue
        job.progress("Checking what marking changed")
        judgement = judge_whole(evidence, plain, name)
        if judgement.status == "sound" and judgement.event not in ("overflow", "whole"):
            evidence.coarse |= judgement.coarse
        elif judgement.status in ("fault", "sound"):
            if not any(finding.cause == "optimization" for finding in case.findings):
                case.findings.append(_finding(case, name, judgement.sample, None if batched else marked.rel_l2))
            case.accounted.add(name)
        elif total.outside:
            case.doubts.append(
                f'Unmarked, "{name}" is off by {figure(total.rel_l2)}; marked, by {figure(marked.rel_l2)}. Whether '
                f"rounding can do that is not known, because {judgement.reason}."
            )
    if (
        moved > 1e-5
        and not case.marking_hurts
        and not any(finding.cause == "optimization" for finding in case.findings)
    ):
        case.notes.append(
            f"Marking moved the outputs by {figure(moved)}, as it changes fusions. "
            "The output errors are the unmarked model's."
        )


def _finding(case: Case, name: str, sample: int, marked: float | None) -> Finding:
    evidence, traits = case.evidence, case.evidence.job.candidate.traits
    right = "Every node is right while its tensors are returned" + (
        f" ({figure(marked)} at the output)" if marked is not None else ""
    )
    message = (
        f'{right}, but the unmarked model is off by {figure(evidence.outputs[name].rel_l2)} at "{name}", more than '
        "its arithmetic can cause. A fusion or another optimization is at fault, and marking breaks it."
    )
    advice = "`layerdiff bisect` finds the region" + (
        " and the passes." if evidence.job.candidate.backend.name.startswith("ort") else "."
    )
    if not traits.live:
        advice = (
            "Mark fewer tensors with `layerdiff mark --from NODE --to NODE` to find where, "
            "or run `layerdiff bisect` on the device."
        )
    finding = Finding("optimization", [], message, advice, share=1.0, tensor=name, sample=sample)
    if traits.live and traits.gpu:
        _confirm(evidence, finding, name)
    return finding


def _confirm(evidence: Evidence, finding: Finding, name: str) -> None:
    """Two builds of one model may get different kernels, and a kernel may race with itself."""
    job, sample = evidence.job, finding.sample
    job.progress("Confirming with a second build")
    job.builds += 1
    try:
        outputs = job.candidate.backend.run(
            job.candidate.model, job.store(*[job.inputs.sample(sample)] * _REPEATS), fresh=True
        )
    except RunFailure:
        return
    first, reference = final(job.candidate).get(name, sample), final(job.reference).get(name, sample)
    errors = sorted(distance(outputs.get(name, each), reference) for each in range(_REPEATS))
    if errors[0] < min(distance(first, reference), 1.0) / 2:
        finding.intermittent = True
        again = (
            f"one engine, run {_REPEATS} times on one input, is off by {figure(errors[0])} "
            f"to {figure(errors[-1])}, so a kernel races"
            if errors[-1] > 2 * errors[0]
            else f"a second build is off by only {figure(errors[-1])}"
        )
        finding.message += f" It comes and goes: {again}."
        finding.advice = f"Test each engine many times, under the load that it will see. {finding.advice}"
