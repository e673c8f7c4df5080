"""A candidate that computed in less than it was said to."""

from layerdiff.core.text import count, listing
from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.rules.precision import ComputedLower, DescribedLower
from layerdiff.wording.say import Words, explain

REMEDIES: dict[str, str] = {
    Precision.TF32: "TensorRT turns TF32 on by default: build with --noTF32, or set NVIDIA_TF32_OVERRIDE=0.",
    Precision.FP16: "Look for an FP16 flag or an FP16 conversion in the build script, and remove it.",
    Precision.BF16: "Look for a BF16 flag or a BF16 conversion in the build script, and remove it.",
}


def _remedy(found: str) -> str:
    return REMEDIES.get(found, "Rebuild it without the lower precision.")


@explain.register
def _described(finding: DescribedLower) -> Words:
    where = listing(f"{layers} in {name.upper()}" for name, layers in finding.lower.items())
    message = (
        f"The engine should compute in {finding.declared.upper()}, but of its "
        f"{count(finding.layers, 'compute layer')} it describes {where}."
    )
    commonest = max(finding.lower, key=finding.lower.__getitem__)
    return Words(message, f"{_remedy(commonest)} `layerdiff inspect` lists them.")


@explain.register
def _computed(finding: ComputedLower) -> Words:
    should, found, last = (
        f"The candidate should compute in {finding.declared.upper()}",
        finding.found,
        finding.stretch[-1],
    )
    if finding.presumed:
        like = "TF32 or FP16" if found in (Precision.TF32, Precision.FP16) else found.upper()
        message = (
            f"{should}, but its error is of the size that {like} costs this model, and far above that of the declared "
            "precision. No inner tensor was seen, so a small fault could look the same."
        )
        return Words(
            message, f"{_remedy(found)} {_remedy(Precision.FP16)}" if found is Precision.TF32 else _remedy(found)
        )
    if len(finding.stretch) > 1:
        where = f"the {len(finding.stretch)} nodes up to {last} ran, at least in part, in {found.upper()}"
    else:
        ran = listing(f"{count(number, 'node')} ran in {name.upper()}" for name, number in finding.counts)
        where = f"{ran}, first {last}"
    return Words(f"{should}, but {where}.", _remedy(found))
