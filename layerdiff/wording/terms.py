"""The words of a report, for a reader who has never met them. docs/glossary.md has each too."""

import re

from layerdiff.core.vocabulary import Cause, Harmless, Verdict, Witness

VERDICTS: dict[str, str] = {
    Verdict.MATCH: "No node errs by more than FP32 rounding.",
    Verdict.ROUNDING: "Nothing is broken: coarser arithmetic explains every difference.",
    Verdict.DIVERGED: "There is a finding, or the outputs miss what was asked of them.",
    Verdict.INCONCLUSIVE: "Nothing was found, but something that matters could not be judged.",
}
CAUSES: dict[str, str] = {
    Cause.FAULT: "No way of rounding explains this node's result.",
    Cause.OVERFLOW: "A value is too large for its number format, and that reaches an output.",
    Cause.UNDERFLOW: "Values are too small for their number format, and that reaches an output.",
    Cause.AMPLIFIED: "Every node is right, but their rounding grows past what is allowed.",
    Cause.LOWER_PRECISION: "The candidate computes more coarsely than it was said to.",
    Cause.OPTIMIZATION: "The model is right while its inner tensors are returned, and wrong as it ships.",
    Cause.QUANTIZATION: "Storing values as small integers costs more than is allowed.",
    Cause.EXPORT: "The ONNX node does not compute what the PyTorch module did.",
    Cause.INPUT: "The candidate's outputs were made from other inputs.",
    Cause.CONVENTION: "The two sides read an operator's definition in different ways.",
}
WITNESSES: dict[str, str] = {
    Witness.ALONE: "Run alone, it is wrong again.",
    Witness.READERS: "The nodes after it did read the wrong values.",
    Witness.EFFECT: "The outputs show its error.",
}
HARMLESS: dict[str, str] = {
    Harmless.MASK: "out of range, like a mask",
    Harmless.NEAR_ZERO: "its values are near zero",
    Harmless.FADES: "its error fades before the outputs",
    Harmless.ARTIFACT: "wrong only while it is returned",
    Harmless.UNUSED: "no output that counts depends on it",
}
TERMS = {
    "candidate": "The side under test.",
    "reference": "The side that it is compared with.",
    "relative error": "The size of a difference over the size of the right values (both as L2 norms). 1.0e-02 is 1%.",
    "largest difference": "The largest absolute difference in any one element.",
    "total error": "A tensor's relative error against the reference, with all that it inherited.",
    "own error": "The relative error that a node adds itself, against its replay.",
    "inherited error": "The part of the total that came in with the node's inputs.",
    "cost": "The relative error that this causes in the outputs. Costs add in squares, and ≈ marks an estimate.",
    "ran in": "The number format that explains the node's own error.",
    "replay": "The node computed again, as exactly as can be, on the inputs that the candidate gave it.",
    "marked": "Run with its inner tensors returned too. That can change how a runtime optimizes.",
    "unmarked": "Run as it ships, with only its outputs returned.",
    "unobserved": "Not returned by the candidate, and so judged together with the next tensor that is.",
    "unjudged": "It could not be told whether the node is right.",
    "unverified": "Checked only against the runtime that ran it.",
    "stretch": "A node with the unobserved ones before it, which are judged as one.",
    "honest run": "One that does nothing worse than round, in the arithmetic that was named.",
    "emulation": "The model run on the CPU, with each result rounded as that format would.",
    "near-tie": "Two values so close that rounding decides which is the larger.",
    "fusion": "Several nodes that a runtime computes as one.",
    "padding": "The positions that only fill a batch up. Their errors do not count.",
    "tolerance": "Polygraphy's rule: an element passes within max(atol, rtol * |reference|).",
    "hypothesis": "One named way to compute a node honestly. It holds at up to 1 times its limit.",
    "block": "A module of the model, by its path or its nodes' names.",
    "peak": "The size of a tensor's largest value. For one that overflowed, the size that it should have had.",
    "quantizer": "Rounds a tensor to a few evenly spaced values, such as INT8's 256.",
    "SNR": "The values over their quantization error, in decibels. Each 20 is a factor of ten.",
    "clipped": "The share of values outside the quantizer's range.",
    "range used": "How much of the quantizer's range the values span.",
    "KL divergence": "How far two sets of probabilities differ; 0 if they are the same.",
    "cosine": "How nearly two vectors point the same way; 1 if they do.",
    "top-1": "The class or token with the highest score.",
    "perplexity": "How surprised a model is by the reference's text.",
    "FP16": "A 16-bit format with about 3 decimal digits, which ends at 65,504.",
    "BF16": "A 16-bit format with about 2 decimal digits, and FP32's range.",
    "TF32": "How NVIDIA's GPUs may multiply FP32 values: with about 3 decimal digits.",
}
_OTHER_FORMS = {
    "relative error": "relative",
    "marked": "marked|marking",
    "emulation": "emulat(?:ion|ed)",
    "KL divergence": "kl",
    "top-1": "top-?1",
}


def terms_in(*sentences: str) -> list[str]:
    """Those that a page should explain beside these sentences."""
    text = re.sub(r'"[^"]*"', "", " ".join(sentences))
    return [term for term in TERMS if re.search(rf"\b(?:{_OTHER_FORMS.get(term, term)})s?\b", text, re.IGNORECASE)]
