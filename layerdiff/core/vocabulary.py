"""The fixed words of a report. Their values are the JSON's strings."""

from enum import Enum


class Word(str, Enum):
    """An enum that compares, hashes and prints as its string, so scripts that test `verdict == "match"` work."""

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(Word):
    """The answer of a command in one word. `Answer.exit_code` maps each to its exit code."""

    # run and bisect
    MATCH = "match"
    ROUNDING = "rounding"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"
    # the other commands
    OK = "ok"
    FIXED = "fixed"
    REPAIRED = "repaired"
    FAILED = "failed"
    UNUSABLE = "unusable"


class Cause(Word):
    """What kind of thing a finding is. docs/method.md gives the meanings."""

    FAULT = "fault"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    AMPLIFIED = "amplified"
    LOWER_PRECISION = "lower-precision"
    OPTIMIZATION = "optimization"
    QUANTIZATION = "quantization"
    EXPORT = "export"
    INPUT = "input"
    CONVENTION = "convention"
    # inspect
    FALLBACK = "fallback"
    # check
    INVALID = "invalid"
    UNSUPPORTED = "unsupported"
    RANGE = "range"


class Check(Word):
    """What is asked of an error, for rounding to explain it."""

    SIZE = "size"  # its root mean square is within the allowance
    ELEMENT = "element"  # no element is far past its own
    SCALE = "scale"  # it does not follow the result
    OFFSET = "offset"  # it is centred
    TERM = "term"  # it does not follow one term of a sum


class Witness(Word):
    """Who is asked whether a suspect is really wrong."""

    ALONE = "alone"  # the node, cut out and run again on its observed operands
    READERS = "readers"  # the nodes that read its result
    EFFECT = "effect"  # the outputs, which its error should have changed


class Harmless(Word):
    """Why a tensor's error, which looks large, does not matter."""

    MASK = "mask"  # its values lie past the format's range on purpose, and none of that reaches an output
    NEAR_ZERO = "near-zero"  # its values are far smaller than its operands', so their rounding is large beside them
    FADES = "fades"  # the outputs are sound, and err far less
    ARTIFACT = "artifact"  # it is wrong only as it is returned
    UNUSED = "unused"  # no output that counts depends on it


class Precision(Word):
    """A number format that a side computes in, or is asked to."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"


SIXTEEN_BIT = (Precision.FP16, Precision.BF16)
COARSE_FLOATS = (Precision.TF32, *SIXTEEN_BIT)


class MetricName(Word):
    """The metrics that --require has built in."""

    TOP1 = "top1"
    TOP5 = "top5"
    KL = "kl"
    COSINE = "cosine"
    DETECTIONS = "detections"
    MIOU = "miou"
    PSNR = "psnr"
    SPECTRAL = "spectral"


class Role(Word):
    """Which of the two sides of a comparison."""

    CANDIDATE = "candidate"
    REFERENCE = "reference"


class LayerRole(Word):
    """What a layer of an engine does. An opaque one is a plugin or a fused region that hides its inside."""

    COMPUTE = "compute"  # a convolution or a matrix product
    REFORMAT = "reformat"
    CAST = "cast"
    OPAQUE = "opaque"
    OTHER = "other"


class QuantizerKind(Word):
    """What a quantizer is applied to."""

    ACTIVATION = "activation"
    WEIGHT = "weight"
    BIAS = "bias"


class VariationKind(Word):
    """How `fix` makes further inputs from a sample."""

    LONGER = "longer"  # repeated along its open axes; for a decoder, a prefill
    LARGER = "larger"
    ZEROS = "zeros"
