"""What `fix` kept and why, and how it ended."""

from collections.abc import Sequence

from layerdiff.core.answers import FixReport, Kept
from layerdiff.core.text import count, figure, percent, quoted
from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.facts import Limit
from layerdiff.diagnosis.fix import floats
from layerdiff.diagnosis.fix.integers import CostsTooMuch
from layerdiff.diagnosis.fix.trials import KeptPart
from layerdiff.judge.judgement import Event
from layerdiff.wording.metrics import failures_among
from layerdiff.wording.phrases import limit_of
from layerdiff.wording.say import say

SEARCHED_AGAIN = "The first cure missed the held-back samples, so the search was repeated on all."
STOPPED_EARLY = "The search was stopped early, so fewer may do. Raise --max-builds to go on."
NO_FASTER = "It is no faster than FP32 at these shapes. `layerdiff inspect --profile` shows why."
VERIFIED_WITH_TF32 = (
    "Products that are kept in FP32 may run in TF32, TensorRT's default. The cure was verified that way."
)
VERIFIED_WITHOUT_TF32 = (
    "Products are kept in FP32, and were verified without TF32. Build with --noTF32, or verify on the GPU."
)
_EVENTS = {
    Event.WHOLE_NUMBERS: "holds whole numbers that the format rounds",
    Event.UNDERFLOW: "underflows",
    Event.OVERFLOW: "overflows",
}


def kept_rows(parts: Sequence[KeptPart]) -> list[Kept]:
    return [Kept(part.node, part.op, say(part.reason)) for part in parts]


@say.register
def _touches(fact: floats.Touches) -> str:
    return f"its result {say(fact.trouble)}" if fact.writes else f'it reads "{fact.tensor}", which {say(fact.trouble)}'


@say.register
def _near_limit(fact: floats.NearLimit) -> str:
    how = "past" if fact.peak > fact.format.largest else "too near"
    return f"reaches {fact.peak:.3g}, {how} {fact.format.name.upper()}'s limit"


@say.register
def _lossy(fact: floats.Lossy) -> str:
    return _EVENTS[fact.event] if fact.event else f"costs the outputs {figure(fact.cost)} when rounded"


@say.register
def _needed(_: floats.NeededByTrial) -> str:
    return "the outputs miss the target without it"


@say.register
def _costs_too_much(fact: CostsTooMuch) -> str:
    row = fact.quantizer
    return f'"{row.tensor}" costs {figure(row.cost)} by itself: {row.snr_db:.0f} dB, {percent(row.clipped)} clipped'


def not_shown_in_fp32(nodes: Sequence[str]) -> str:
    return f"The engine does not show that {quoted(nodes)} ran in FP32, though it meets the target."


def did_not_hold(error: float) -> str:
    return f"The cure did not hold in a second build ({figure(error)}). Nothing was written."


def none_found(report: FixReport, limit: Limit, *, stopped: bool) -> str:
    if report.precision is Precision.INT8:
        best = f"{count(len(report.kept), 'quantizer')} taken out"
    else:
        best = f"{count(len(report.kept), 'node')} in FP32"
    tried = " that was tried" if stopped else ""
    if failures := failures_among(report.metrics):
        return (
            f"No mix with {report.precision.upper()}{tried} meets the requirements. In the best, with {best}, "
            f"{failures}. Nothing was written."
        )
    return (
        f"No mix with {report.precision.upper()}{tried} meets {limit_of(limit)}. The best "
        f"reached {figure(report.error_after)}, with {best}. Nothing was written."
    )


def fixed(report: FixReport) -> str:
    required = "Every requirement holds, and its" if report.metrics else "Its"
    return (
        f"{report.output} {_what_it_holds(report)}. "
        f"{required} error is {figure(report.error_after)}, verified by {report.candidate.title}."
    )


def _what_it_holds(report: FixReport) -> str:
    label, kept, share = report.precision.upper(), len(report.kept), report.low_precision_share
    if report.precision is Precision.INT8:
        return f"has {count(kept, 'quantizer')} taken out" if kept else "keeps every quantizer"
    if not kept:
        return f"is converted whole to {label}"
    rest = "" if share is None else f", and {percent(share)} of its multiply-accumulates in {label}"
    return f"keeps {count(kept, 'node')} in FP32{rest}"
