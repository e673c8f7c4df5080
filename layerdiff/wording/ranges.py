"""Overflow, underflow, rounded counts and saturated sums."""

import math
from collections.abc import Sequence

from layerdiff.core.text import capitalized, count, figure, quoted, relative
from layerdiff.diagnosis.peaks import Peak
from layerdiff.diagnosis.rules.finer import Finer
from layerdiff.diagnosis.rules.ranges import HarmlessOverflows, LesserOverflows, RangeLoss, UnweighedOverflow
from layerdiff.diagnosis.rules.saturation import CostlySaturation, OtherIntegerKernels, Saturation
from layerdiff.diagnosis.rules.unmarked_overflow import (
    MayOverflowUnmarked,
    NoSignOfOverflow,
    Plain,
    SomeOverflow,
    UnmarkedOverflow,
)
from layerdiff.judge.judgement import Event
from layerdiff.numerics.formats import FP16
from layerdiff.wording.phrases import TO_FP32, cost, fix_in, joined, stretch_of
from layerdiff.wording.say import Words, explain, say

_FIX = fix_in(FP16.name)
_KEEP_IN_FP32 = f"Keep it in FP32: `{_FIX}` finds the nodes for that. BF16 also has the range."
_UNSHOWN = {
    Plain.SOUND: "This engine kept that in FP32, but another build need not: pin it.",
    Plain.WRONG_OTHERWISE: "An overflow there does not give the unmarked outputs, but rule it out first: pin it.",
    Plain.EXPLAINED: "The unmarked outputs do not show an overflow there, but they may once the others are fixed.",
}
_AGAINST_SATURATION = (
    'Quantize with reduce_range=True or unsigned weights, or set the session option "session.x64quantprecision" to "1".'
)


@explain.register
def _range_loss(loss: RangeLoss) -> Words:
    advice, commands = f"{capitalized(TO_FP32[loss.finer or Finer.BUILD])}.", []
    if loss.retyping_helps:
        commands = [fix_in(loss.format.name)]
        advice = f"Keep it in FP32: `{commands[0]}` finds the nodes for that."
    if loss.format is FP16 and loss.event is not Event.WHOLE_NUMBERS:
        advice += " BF16 also has the range."
    return Words(joined(stretch_of(loss.stretch), _what_it_does(loss), cost(loss.impact)), advice, commands)


def _what_it_does(loss: RangeLoss) -> str:
    fmt, label = loss.format, loss.format.name.upper()
    largest = f"{fmt.largest:,.0f}" if fmt is FP16 else f"{fmt.largest:.3g}"
    if loss.event is Event.WHOLE_NUMBERS:
        return (
            f"passes lengths or indices through {label}, which holds whole numbers exactly only up to {2**fmt.bits:,}. "
            f"Here they reach {loss.peak:,.0f}, and {loss.lost:,} came out changed."
        )
    if loss.event is Event.UNDERFLOW:
        return (
            f"underflows in {label}: {count(loss.lost, 'value')} lost their "
            f"digits or became zero below {fmt.smallest:.1e}."
        )
    if loss.within:
        when = "" if loss.within.iteration is None else f", first in iteration {loss.within.iteration}"
        return f"overflows in {label}: inside it, the result of {loss.within} passes {largest}{when}."
    if loss.in_result:
        return f"overflows in {label}: its values reach {loss.peak:.3g}, and the format ends at {largest}."
    return f"overflows in {label}: an operand, or a value inside it, passes {largest}, where the format ends."


@say.register
def _unweighed(fact: UnweighedOverflow) -> str:
    return f"{fact.node} overflows, but its effect on the outputs could not be measured."


@say.register
def _harmless(fact: HarmlessOverflows) -> str:
    return (
        f"Harmless: values leave the format's range in {count(len(fact.nodes), 'node')} ({quoted(fact.nodes, 2)}), "
        "as attention masks do. None of that reaches an output."
    )


@say.register
def _lesser(fact: LesserOverflows) -> str:
    return (
        f"Overflows in {count(len(fact.nodes), 'node')} ({quoted(fact.nodes, 1)}) cost the outputs up to "
        f"{relative(fact.cost)} each, which is too little for a finding."
    )


def _reach(peaks: Sequence[Peak]) -> str:
    others = f", and so {'does' if len(peaks) == 2 else 'do'} {count(len(peaks) - 1, 'other node')}" * (len(peaks) > 1)
    return f"{peaks[0].node} reaches {peaks[0].size:.3g}, past the {FP16.largest:,.0f} of FP16{others}"


@explain.register
def _unmarked_overflow(finding: UnmarkedOverflow) -> Words:
    if finding.impact is None:
        message = (
            f"{_reach([finding.peak])}. Marking can move it to FP32. In FP16 that value puts NaN or Inf into an "
            "output, and the unmarked model has them there."
        )
        return Words(message, _KEEP_IN_FP32, [_FIX])
    others = f" and {count(finding.others, 'other')}" if finding.others else ""
    message = (
        f"{finding.peak.node} overflows in FP16 in the unmarked model: its values reach {finding.peak.size:.3g}, and "
        f"the format ends at {FP16.largest:,.0f}. Marking moved it to FP32, but with this overflow{others} a sound "
        "run gives the unmarked outputs."
    )
    return Words(joined(message, cost(finding.impact)), _KEEP_IN_FP32, [_FIX])


@explain.register
def _some_overflow(finding: SomeOverflow) -> Words:
    message = (
        f"{_reach(finding.peaks)}. Marking can move them to FP32. The unmarked model is off by "
        f"{relative(finding.error)}, and overflows among these explain all but {figure(finding.left)}. "
        "Which of them it has cannot be told."
    )
    return Words(message, _KEEP_IN_FP32, [_FIX])


@say.register
def _may_overflow(fact: MayOverflowUnmarked) -> str:
    if fact.cost is None:
        harm = "at a cost that could not be measured"
    elif math.isfinite(fact.cost):
        harm = f"which would cost the outputs {figure(fact.cost)}"
    else:
        harm = "which would put NaN or Inf into the outputs"
    return (
        f"{_reach(fact.peaks)}. Marking can move a node to FP32, so the unmarked model may overflow there, "
        f"{harm}. Give its outputs as --candidate-plain."
    )


@say.register
def _no_sign(fact: NoSignOfOverflow) -> str:
    return f"{_reach(fact.peaks)}. {_UNSHOWN[fact.plain]}"


def _saturates(fact: Saturation) -> str:
    where = "the integer kernels that the Q/DQ nodes are fused into, as at " * fact.fused + quoted(fact.nodes)
    return joined(
        f"On x86 without VNNI, ONNX Runtime adds 8-bit products in 16 bits. Those sums saturate in {where}.",
        f"That moves the outputs by {figure(fact.cost)}." if fact.cost else None,
    )


@say.register
def _saturation(fact: Saturation) -> str:
    return joined(_saturates(fact), _AGAINST_SATURATION)


@say.register
def _other_kernels(fact: OtherIntegerKernels) -> str:
    return (
        f'The session option "session.x64quantprecision" moves the outputs by {figure(fact.distance)}. It picks other '
        "integer kernels. No saturating sum was seen to be the reason; near-ties in the quantizers can be."
    )


@explain.register
def _costly_saturation(finding: CostlySaturation) -> Words:
    return Words(_saturates(finding.saturation), _AGAINST_SATURATION)
