"""A candidate that computed in less than it was said to."""

from collections import Counter

from layerdiff.analysis.findings.case import Case
from layerdiff.core.report import Finding
from layerdiff.core.text import count, listing
from layerdiff.numerics.formats import COARSENESS

_REBUILD = "Rebuild it without the lower precision."
_REMEDIES = {
    "tf32": "TensorRT turns TF32 on by default: build with --noTF32, or set NVIDIA_TF32_OVERRIDE=0.",
    "fp16": "Look for an FP16 flag or an FP16 conversion in the build script, and remove it.",
    "bf16": "Look for a BF16 flag or a BF16 conversion in the build script, and remove it.",
}


def _by_description(case: Case, declared: str) -> bool:
    """An engine that describes its layers needs no inference from its numbers."""
    evidence = case.evidence
    built_in = evidence.job.candidate.traits.built_in
    lower = {name: layers for name, layers in built_in.items() if COARSENESS.get(name, 0) > COARSENESS[declared]}
    if lower:
        where = listing(f"{layers} in {name.upper()}" for name, layers in lower.items())
        message = (
            f"The engine should compute in {declared.upper()}, but of its "
            f"{count(sum(built_in.values()), 'compute layer')} it describes {where}."
        )
        advice = _REMEDIES.get(max(lower, key=lower.__getitem__), _REBUILD)
        case.findings.append(Finding("lower-precision", [], message, f"{advice} `layerdiff inspect` lists them."))
        case.accounted.update(evidence.model.outputs)
    return bool(lower)


def find_lower_precision(case: Case) -> None:
    sweep, declared = case.evidence.candidate, case.evidence.job.options.precision
    if declared is None or _by_description(case, declared):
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
            "model, and far above that of the declared precision. "
            "No inner tensor was seen, so a small fault could look the same."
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
        advice = _REMEDIES.get(found, _REBUILD)
    nodes = [node.name for node in unit.working]
    case.findings.append(Finding("lower-precision", nodes, message, advice, tensor=first, sample=judgement.sample))
    case.accounted |= case.evidence.model.reach(lower)
