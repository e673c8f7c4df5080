"""A candidate that computed in less than it was said to."""

from collections import Counter

from layerdiff.analysis.findings.case import Case
from layerdiff.core.report import Finding
from layerdiff.core.text import count, listing
from layerdiff.numerics.formats import COARSENESS

_REMEDIES = {
    "tf32": "TensorRT turns TF32 on by default: build with --noTF32, or set NVIDIA_TF32_OVERRIDE=0.",
    "fp16": "Look for an FP16 flag or an FP16 conversion in the build script, and remove it.",
    "bf16": "Look for a BF16 flag or a BF16 conversion in the build script, and remove it.",
}


def find_lower_precision(case: Case) -> None:
    sweep, declared = case.evidence.candidate, case.evidence.job.options.precision
    if declared is None:
        return
    lower = sweep.having(
        lambda each: (
            each.status == "sound" and each.coarse and COARSENESS.get(each.arithmetic or "", 0) > COARSENESS[declared]
        )
    )
    judgements = [sweep.judgements[name] for name in lower]
    if not any(each.proven or each.presumed for each in judgements):
        return
    first = next((name for name in lower if sweep.judgements[name].proven), lower[0])
    unit, judgement = sweep.units[first], sweep.judgements[first]
    found = str(judgement.arithmetic)
    if judgement.presumed:
        like = "TF32 or FP16" if found in ("tf32", "fp16") else found.upper()
        message = (
            f"The candidate should compute in {declared.upper()}, but its error is of the size that {like} costs this "
            "model, and far above that of the declared precision. No inner tensor was seen, so a small fault could look the same."
        )
        advice = _REMEDIES[found] + (f" {_REMEDIES['fp16']}" if found == "tf32" else "")
    else:
        shown = Counter(str(each.arithmetic).upper() for each in judgements)
        where = listing(f"{count(number, 'node')} ran in {label}" for label, number in shown.most_common())
        if len(unit.working) > 1:
            where = f"the {len(unit.working)} nodes up to {unit.last} ran, at least in part, in {found.upper()}"
        else:
            where += f", first {unit.last}"
        message = f"The candidate should compute in {declared.upper()}, but {where}."
        advice = _REMEDIES.get(found, "Rebuild it without the lower precision.")
    nodes = [node.name for node in unit.working]
    case.findings.append(Finding("lower-precision", nodes, message, advice, tensor=first, sample=judgement.sample))
    case.accounted |= case.evidence.model.reach(lower)
