"""Values that left a narrow format's range. They are findings only where that reaches an output."""

import math

import numpy as np

from layerdiff.analysis.evidence import final
from layerdiff.analysis.findings.case import Case, quoted, subject_of
from layerdiff.analysis.replay.sweep import Sweep
from layerdiff.analysis.weigh import Effect, largest, share, weigh
from layerdiff.core.report import Finding
from layerdiff.core.text import count
from layerdiff.numerics.formats import FORMATS, FP16, is_unquantized_float, whole, widen

_MOST_WEIGHED = 32
_NOTICEABLE = 8  # roundings; an effect below that cannot be told from them


def find_range_losses(case: Case) -> None:
    evidence = case.evidence
    sweep = evidence.candidate
    worst = max((tally.rel_l2 for tally in evidence.outputs.values()), default=0.0)
    events = sweep.having(lambda judgement: judgement.event and judgement.status == "sound")
    kinds = {name: sweep.judgements[name].event for name in events}
    worth = {
        "whole": True,
        "overflow": worst > _NOTICEABLE * FP16.unit,
        "underflow": worst > evidence.job.options.max_error,
    }
    # Overflows first: tails of a softmax underflow all the time.
    ranked = sorted(
        events,
        key=lambda name: (
            kinds[name] == "underflow",
            kinds[name] == "underflow" and -(sweep.judgements[name].own_error or 0),
        ),
    )
    effects = weigh(sweep, [name for name in ranked if worth[str(kinds[name])]][:_MOST_WEIGHED], event_only=True)
    harmless = []
    for name in events:
        judgement = sweep.judgements[name]
        if name in case.accounted and not _leaves_range_anyway(case, sweep, name):
            continue
        if name in effects and _reaches(case, effects[name], str(judgement.event), judgement.sample):
            case.add(case.weighed(_finding(sweep, name), effects[name]))
        elif judgement.event == "overflow" and name not in effects and worth["overflow"] and evidence.past_limit:
            if name not in case.accounted and not evidence.model.reach([name]).isdisjoint(evidence.past_limit):
                case.doubts.append(
                    f"{sweep.units[name].last} overflows, but its effect on the outputs could not be measured."
                )
        elif judgement.event == "overflow" and name not in case.accounted:
            harmless.append(sweep.units[name].last.name)
    if harmless:
        case.notes.append(
            f"Values leave the format's range in {count(len(harmless), 'node')} ({quoted(harmless, 2)}), as attention "
            "masks do. None of that reaches an output."
        )


def _leaves_range_anyway(case: Case, sweep: Sweep, name: str) -> bool:
    """Below an earlier finding, an overflow is a cause of its own only if the reference's values are too large too."""
    tally = case.evidence.totals.get(name)
    return bool(tally and sweep.judgements[name].event == "overflow" and tally.magnitude > FP16.largest)


def _reaches(case: Case, effect: Effect, event: str, sample: int) -> bool:
    evidence, size = case.evidence, largest(effect)
    if not size or case.absent_when_plain(effect, sample):
        return False
    limit = evidence.job.options.max_error
    if event == "whole":  # a count or an index: any change to one matters
        reference = final(evidence.job.reference)
        for name, tally in effect.items():
            if tally.rel_l2 and name in evidence.outputs and evidence.outputs[name].rel_l2:
                values = reference.get(name, sample)
                if not is_unquantized_float(values) or (whole(values) and _made_of_integers(case, name)):
                    return True
        return size > limit
    part = share(effect, case.observed(sample))
    if event == "underflow":
        return size > limit and (part >= 0.3 or math.isinf(size))
    return size > limit or (size > _NOTICEABLE * FP16.unit and part >= 0.5)


def _made_of_integers(case: Case, name: str) -> bool:
    """Whole numbers are counts if they were integers once. Pixels in a float input are not."""
    model = case.evidence.model
    casts = (node for node in model.behind([name]) if node.op == "Cast")
    return any(
        (dtype := model.specs[node.inputs[0]].dtype) is not None and dtype.kind == "i" and dtype.itemsize > 2
        for node in casts
    )


def _finding(sweep: Sweep, name: str) -> Finding:
    unit, judgement = sweep.units[name], sweep.judgements[name]
    fmt = FORMATS[judgement.arithmetic or "fp16"]
    label = fmt.name.upper()
    with np.errstate(all="ignore"):
        replay = sweep.replay(name, judgement.sample)
    lost = sweep.again(name, judgement.sample).lost
    values = np.abs(widen(replay.exact(name))[lost].astype(np.float64))
    if judgement.event == "whole":
        what = (
            f"passes lengths or indices through {label}, which holds whole numbers exactly only up to {2**fmt.bits:,}. "
            f"Here they reach {values.max(initial=0):,.0f}, and {values.size:,} came out changed."
        )
    elif judgement.event == "underflow":
        what = (
            f"underflows in {label}: {count(values.size, 'value')} lost their "
            f"digits or became zero below {fmt.smallest:.1e}."
        )
    elif values.max(initial=0) > fmt.largest * 0.99:
        what = f"overflows in {label}: its values reach {values.max():.3g}, and the format ends at {fmt.largest:,.0f}."
    else:
        what = f"overflows in {label}: an operand or a sum inside it passes {fmt.largest:,.0f}, where the format ends."
    advice = f"Keep it in FP32: `layerdiff fix --precision {fmt.name}` finds the fewest nodes for that."
    if fmt is FP16 and judgement.event != "whole":
        advice += " BF16 also has the range."
    cause = "underflow" if judgement.event == "underflow" else "overflow"
    nodes = [node.name for node in unit.working]
    return Finding(cause, nodes, f"{subject_of(unit)} {what}", advice, tensor=name, sample=judgement.sample)
