"""What `fix` kept in full precision, and why."""

from collections.abc import Sequence

from layerdiff.core.answers import Kept, KeptPattern
from layerdiff.core.text import count, figure, listing, percent
from layerdiff.core.vocabulary import VariationKind
from layerdiff.diagnosis.fix import reasons
from layerdiff.diagnosis.fix.integers import CostsTooMuch
from layerdiff.diagnosis.fix.trials import KeptPart
from layerdiff.diagnosis.fix.variations import LARGER
from layerdiff.judge.judgement import Event
from layerdiff.wording.quantization import quantized_tensor
from layerdiff.wording.say import say

VARIATIONS = {
    VariationKind.LONGER: "on longer inputs",
    VariationKind.LARGER: f"on inputs {LARGER} times as large",
    VariationKind.ZEROS: "on zeros",
}
_ON_CONSTANTS = "on constants and shapes alone, where 16 bits only lose digits"
_EVENTS = {
    Event.WHOLE_NUMBERS: "holds whole numbers that the format rounds",
    Event.UNDERFLOW: "underflows",
    Event.OVERFLOW: "overflows",
}


def kept_rows(parts: Sequence[KeptPart]) -> list[Kept]:
    return [Kept(part.node, part.op, say(part.reason)) for part in parts]


def kept_patterns(patterns: Sequence[reasons.Pattern]) -> list[KeptPattern]:
    return [
        KeptPattern(
            [part.node for part in each.parts],
            list(dict.fromkeys(part.op for part in each.parts)),
            each.module,
            each.repeats,
            reason_of(each),
        )
        for each in patterns
    ]


def pattern_title(pattern: KeptPattern) -> str:
    ops = listing(pattern.ops, 5)
    if len(pattern.nodes) == 1:
        return f'{ops} "{pattern.nodes[0]}"'
    if pattern.module is None:
        return f"{count(len(pattern.nodes), 'node')} ({ops})"
    return f'{ops} in "{pattern.module}"' + (f", {pattern.repeats} times" if pattern.repeats > 1 else "")


def place_of(pattern: reasons.Pattern) -> str:
    return pattern_title(kept_patterns([pattern])[0])


def reason_of(pattern: reasons.Pattern) -> str:
    reason = pattern.gravest.reason
    if len(pattern.parts) == 1:
        return say(reason)
    match reason:
        case reasons.Touches(trouble=reasons.LikeAnother(tensor=other, trouble=trouble)):
            return f'they have the place of "{other}", which {say(trouble)}'
        case reasons.Touches():
            troubles = (part.reason.trouble for part in pattern.parts if isinstance(part.reason, reasons.Touches))
            spread = any(isinstance(each, reasons.LikeAnother) for each in troubles)
            return f'"{reason.tensor}" {say(reason.trouble)}' + ", so its repeats are kept too" * spread
        case reasons.Guards():
            return f"they {_guard(reason)}"
        case reasons.DecidesLength():
            return f"they {_decide(reason)}"
        case reasons.ComputesConstant():
            return f"they work {_ON_CONSTANTS}"
    return "the outputs are too far off without them"


@say.register
def _touches(fact: reasons.Touches) -> str:
    return f"its result {say(fact.trouble)}" if fact.writes else f'it reads "{fact.tensor}", which {say(fact.trouble)}'


@say.register
def _near_limit(fact: reasons.NearLimit) -> str:
    how = "past" if fact.peak > fact.format.largest else "too near"
    when = f" {VARIATIONS[fact.variation]}" if fact.variation else ""
    return f"reaches {fact.peak:.3g}{when}, {how} {fact.format.name.upper()}'s limit"


@say.register
def _like_another(fact: reasons.LikeAnother) -> str:
    return f'has the place of "{fact.tensor}" in another repeat, and that {say(fact.trouble)}'


@say.register
def _lossy(fact: reasons.Lossy) -> str:
    return _EVENTS[fact.event] if fact.event else f"costs the outputs {figure(fact.cost)} when rounded"


def _guard(fact: reasons.Guards) -> str:
    return f'keep the guard of {fact.value:.8g} at "{fact.node}" at work, which {fact.format.name.upper()} would defeat'


@say.register
def _guards(fact: reasons.Guards) -> str:
    return f"it helps to {_guard(fact)}"


def _decide(fact: reasons.DecidesLength) -> str:
    return f'compute what "{fact.node}" rounds to a length, where the least error can change a shape'


@say.register
def _decides_length(fact: reasons.DecidesLength) -> str:
    return f"it helps to {_decide(fact)}"


@say.register
def _computes_constant(_: reasons.ComputesConstant) -> str:
    return f"it works {_ON_CONSTANTS}"


@say.register
def _needed(_: reasons.NeededByTrial) -> str:
    return "the outputs are too far off without it"


@say.register
def _costs_too_much(fact: CostsTooMuch) -> str:
    row = fact.quantizer
    costs = f"costs {'about ' * row.estimated}{figure(row.worst_cost)} by itself"
    return f"{quantized_tensor(row)} {costs}: {row.snr_db:.0f} dB, {percent(row.clipped)} clipped"
