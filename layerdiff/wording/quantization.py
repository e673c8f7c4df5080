"""What quantizers cost."""

from layerdiff.core.report import Quantizer
from layerdiff.core.text import count, figure, percent, quoted, relative
from layerdiff.core.vocabulary import Precision, QuantizerKind
from layerdiff.diagnosis.rules import quantization as facts
from layerdiff.wording.metrics import outcome_of
from layerdiff.wording.phrases import fix_in, in_sample, limit_of
from layerdiff.wording.say import Words, explain, say


def module_to_name(row: Quantizer) -> str | None:
    """Its module, unless the tensor's own name shows that."""
    return row.module if row.module and row.module.rpartition(".")[2] not in row.tensor else None


def quantized_tensor(row: Quantizer) -> str:
    return f'"{row.tensor}"' + (f' of "{row.module}"' if module_to_name(row) else "")


@explain.register
def _costly(finding: facts.CostlyQuantizer) -> Words:
    top = finding.top
    where = "" if top.node.startswith(top.tensor) else f', quantized at "{top.node}",'
    message = (
        f"{_what_it_costs(finding)} "
        f"The {top.kind} {quantized_tensor(top)}{where} costs most: "
        f"{figure(top.worst_cost)} by itself, at {top.snr_db:.0f} dB."
    )
    fix = fix_in(Precision.INT4 if top.format.endswith("4") else Precision.INT8)
    advice = f"`{fix}` takes out the fewest quantizers that meet the limit."
    is_weight = top.kind is QuantizerKind.WEIGHT  # no calibration sets its scale
    if finding.too_narrow:
        message += f" Its range is too narrow: {percent(top.clipped)} of the values are clipped."
        advice = f"{'Check its scale' if is_weight else 'Calibrate on inputs like these'}. Or {advice}"
    elif finding.too_coarse:
        message += f" Its scale is too coarse: the values use {percent(top.range_used)} of the range."
        advice = f"Check its scale{'' if is_weight else ', and the calibration data for outliers'}. Or {advice}"
    if finding.rival:
        message += (
            f" It does not stand out: {quantized_tensor(finding.rival)} costs {figure(finding.rival.worst_cost)}."
        )
    return Words(message, advice, [fix])


def _what_it_costs(finding: facts.CostlyQuantizer) -> str:
    excess, numbering = finding.excess, finding.numbering
    lead = f"Quantization costs the outputs {relative(excess.error)}{in_sample(excess, numbering)}"
    if excess.unmet:
        return f"{lead}, and {outcome_of(excess.unmet, bool(numbering.steps))}."
    return f"{lead}, past {limit_of(finding.limit)}."


@say.register
def _failed(fact: facts.WeighingFailed) -> str:
    return f"The quantizers could not be weighed: {fact.words}"


@say.register
def _few_samples(fact: facts.WeighedOnFewSamples) -> str:
    samples = count(fact.samples, "step" if fact.are_steps else "sample")
    return f"The quantizers were weighed on {samples}, half of them the worst."


@say.register
def _unweighed(fact: facts.UnweighedQuantizers) -> str:
    return (
        f"{count(len(fact.codes), 'quantizer')} could not be weighed ({quoted(fact.codes)}): {fact.model} does not "
        "hold their float values. Give the very model that was quantized, after any preprocessing."
    )


@say.register
def _other_difference(fact: facts.OtherDifference) -> str:
    return (
        f"With every weighed quantizer taken out, {fact.quantized} is still off by {relative(fact.error)}, "
        f"so it differs from {fact.model} in something else too."
    )


@say.register
def _none_known(_: facts.NoKnownQuantizer) -> str:
    return "The outputs are past their limit, but no quantizer of a known form was found."
