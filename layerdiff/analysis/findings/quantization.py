"""A quantized form against its float model: which quantizer costs the outputs most."""

from layerdiff.analysis import quantizers
from layerdiff.analysis.findings.case import Case, quoted
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Finding, Quantizer, Report
from layerdiff.core.text import count, figure, percent

_NEGLIGIBLE = 1e-3  # the two float graphs may order their sums differently


def rank_quantizers(case: Case, report: Report) -> None:
    evidence = case.evidence
    job = evidence.job
    evidence.coarse = True
    # Below another finding, an output counts only if it is past the limit without that too.
    hidden = any(finding.cause == "optimization" for finding in case.findings)
    marked = [name for name in evidence.totals if hidden and evidence.totals[name].rel_l2 > job.options.max_error]
    past = [name for name in evidence.past_limit if name not in case.accounted or name in marked]
    case.accounted.update(evidence.model.outputs)
    errors = [
        evidence.totals[name].rel_l2
        if name in marked
        else evidence.without_padding.get(name, evidence.outputs[name].rel_l2)
        for name in past
    ]
    try:
        ranking = quantizers.rank(job)
    except RunFailure as error:
        case.doubts.append(f"The quantizers could not be weighed: {error.words}")
        return
    report.quantizers = [row for _, row in ranking.rows]
    if len(job.inputs) > quantizers.MOST_SAMPLES:
        case.notes.append(f"The quantizers were weighed on the first {quantizers.MOST_SAMPLES} samples.")
    if ranking.unknown:
        names = quoted([site.codes for site in ranking.unknown])
        case.notes.append(
            f"{count(len(ranking.unknown), 'quantizer')} could not be weighed ({names}): {job.model.label} does not "
            "hold their float values. Give the very model that was quantized, after any preprocessing."
        )
    top = report.quantizers[0] if report.quantizers else None
    if ranking.residue > _NEGLIGIBLE:
        sentence = (
            f"With every weighed quantizer taken out, {job.candidate.model.label} is still off by "
            f"{figure(ranking.residue)}, so it differs from {job.model.label} in something else too."
        )
        if not top or ranking.residue > (top.cost or 0):
            (case.doubts if past else case.notes).append(sentence)
            return
        case.notes.append(sentence)
    if past and top:
        case.findings.append(_finding(case, report.quantizers, max(errors)))
    elif past:
        case.doubts.append("The outputs are past their limit, but no quantizer of a known form was found.")


def _finding(case: Case, rows: list[Quantizer], total: float) -> Finding:
    top, options = rows[0], case.evidence.job.options
    cost = top.cost or 0.0
    limit = "the given tolerance" if options.tolerance_given else f"--max-error {options.max_error:g}"
    message = (
        f'Quantization costs the outputs {figure(total)}, past {limit}. The {top.kind} "{top.tensor}", quantized at '
        f'"{top.node}", costs most: {figure(cost)} by itself, at {top.snr_db:.0f} dB.'
    )
    advice = "`layerdiff fix --precision int8` takes out the fewest quantizers that meet the limit."
    if top.clipped > 0.005:
        message += f" Its range is too narrow: {percent(top.clipped)} of the values are clipped."
        advice = f"Calibrate on inputs like these. Or {advice}"
    elif top.range_used < 0.25:
        message += f" Its scale is too coarse: the values use {percent(top.range_used)} of the range."
        advice = f"Check its scale, and the calibration data for outliers. Or {advice}"
    if len(rows) > 1 and cost < 2 * (rows[1].cost or 0):
        message += f' It does not stand out: "{rows[1].tensor}" costs {figure(rows[1].cost)}.'
    return Finding(
        "quantization", [top.node], message, advice, share=min(cost / total, 1.0) if total else None, tensor=top.tensor
    )
