"""Two readings of one operator."""

from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.rules.conventions import HarmlessReading, TwoReadings
from layerdiff.judge.as_if.changes import UndefinedCast
from layerdiff.numerics.ops.base import Convention
from layerdiff.wording.phrases import cost, joined
from layerdiff.wording.say import Words, explain, say

# The message has a place for the side that follows the convention, and one for the other.
_CONVENTIONS = {
    Convention.POOL_COUNTS_OVERHANG: Words(
        "has a last window that overhangs the padding, for which there are two conventions. The {} counts the "
        "overhang as padding, as ONNX's tests do; the {} leaves it out, as PyTorch and ONNX Runtime do.",
        "Pad the input so that every window fits, and set ceil_mode=0. That means the same everywhere.",
    ),
    Convention.WINDOW_BESIDE_THE_QUERY: Words(
        "has a local_window_size, for which there are two conventions. The {} attends to that many keys before the "
        "query's own, as ONNX Runtime 1.23 does; the {} counts the query's own among them, as 1.32 does.",
        "Run the version that the model was exported for, or change local_window_size by one.",
    ),
    Convention.ROI_MAX_OF_SAMPLES: Words(
        "takes a maximum, for which there are two conventions. The {} takes the largest interpolated sample, as "
        "OpenVINO does; the {} takes the largest weighted corner, as ONNX's tests and ONNX Runtime do.",
        "Use mode=avg with one bin for each sample and sampling_ratio=1, then a MaxPool.",
    ),
}


@explain.register
def _two_readings(finding: TwoReadings) -> Words:
    words = _reading(finding)
    # What both sides share is weighed against the right value, and here there is none.
    return Words(joined(words.message, None if finding.shared else cost(finding.impact)), words.advice)


def _reading(finding: TwoReadings) -> Words:
    reading, other = finding.reading, next(role for role in Role if role is not finding.side)
    if isinstance(reading, UndefinedCast):
        who = "Both sides" if finding.shared else f"The {finding.side}"
        does = "saturated them" if reading.saturates else "gave other results than NumPy"
        return Words(
            f"{reading.node} gets values outside {reading.low} to {reading.high}, for which ONNX leaves the result "
            f"undefined, and runtimes differ. {who} {does}.",
            "Clip the values before the cast.",
        )
    words = _CONVENTIONS[reading.convention]
    return Words(f"{reading.node} {words.message.format(finding.side, other)}", words.advice)


@say.register
def _harmless(fact: HarmlessReading) -> str:
    return f"{_reading(fact.finding).message} On these inputs none of it reaches an output."
