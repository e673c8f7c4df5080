"""The account of the outputs' error: what was seen, and what is known to cause it."""

from collections.abc import Iterator, Sequence

from layerdiff.core.report import Finding, Layer, Quantizer, Report
from layerdiff.core.text import count, figure, percent, sample_names
from layerdiff.core.vocabulary import Cause, Verdict
from layerdiff.views import outputs
from layerdiff.views.blocks import together
from layerdiff.views.page.markup import Html, join, node_link, table, tag, terms
from layerdiff.wording.phrases import output_or_part
from layerdiff.wording.repeats import repeats_among

Entry = tuple[str, str, str]  # what, its relative error, and a remark


def section(report: Report) -> Html:
    if not report.outputs:
        return Html()
    entries = [*_seen(report), *_causes(report), *_yardsticks(report)]
    is_balanced = report.verdict in (Verdict.MATCH, Verdict.ROUNDING) and not report.allowed
    return join(
        table(["entry", "relative error", "remark"], entries),
        tag("p", "Nothing is left over: an honest run can err by as much.") if is_balanced else None,
        terms(
            "relative error",
            "cost",
            "marked",
            "emulation" if report.emulated else None,
            "honest run" if is_balanced else None,
        ),
    )


def _seen(report: Report) -> Iterator[Entry]:
    worst = report.worst
    if worst is None:
        first = outputs.by_importance(report)[0]
        yield tag("b", f'Seen in "{first.name}"'), figure(first.rel_l2), ""
        return
    where = sample_names([worst.sample], report.samples, outputs.steps_of(report)) if report.samples > 1 else ""
    is_padded = any(worst.output in each.axes for each in report.padding) and report.max_error is not None
    remark = ", ".join(filter(None, [where, "padding aside" if is_padded else None]))
    yield tag("b", f"Seen in {output_or_part(worst.output, worst.part)}"), figure(worst.error), remark


def _causes(report: Report) -> Iterator[Entry]:
    for findings, kind in ((report.findings, "Cost of "), (report.allowed, "Allowed: ")):
        for repeat in repeats_among(findings, report.layers):
            if repeat.example.cause not in (Cause.AMPLIFIED, Cause.QUANTIZATION):  # those are the entry below
                yield _finding(kind, repeat.findings)
    named = {each.tensor for each in (*report.findings, *report.allowed) if each.cost is not None}
    if report.quantizers:
        what = f"Cost of {count(len(report.quantizers), 'quantizer')}"
        yield what, _together(report, report.quantizers), "each by itself, added in squares"
    others = [] if report.quantizers else [row for row in report.layers if row.cost and row.tensor not in named]
    if gross := [row for row in others if row.errs_grossly]:
        yield f"Cost of {count(len(gross), 'other node')} far off", _together(report, gross), "in the marked run"
    if rounding := [row for row in others if not row.errs_grossly]:
        yield "Cost of the nodes' rounding", _together(report, rounding), "in the marked run, added in squares"
    for stage, error in report.stages.items():
        yield f"Lost from {stage}", figure(error), ""


def _together(report: Report, rows: Sequence[Layer] | Sequence[Quantizer]) -> str:
    return figure(together(report, [row.cost or 0 for row in rows]))


def _finding(kind: str, findings: Sequence[Finding]) -> Entry:
    first, costs = findings[0], [each.cost for each in findings if each.cost is not None]
    if len(findings) > 1:
        span = f"{figure(min(costs))} to {figure(max(costs))}" if costs else "-"
        return f"{kind}{len(findings)} findings of {first.cause}", span, "each by itself"
    others = f" and {count(len(first.nodes) - 1, 'node')} before it" if first.nodes[1:] else None
    where = join(" at ", node_link(first.nodes[-1]), others) if first.nodes else None
    what = join(f"{kind}the {first.cause}", where)
    if first.share is None:
        return what, figure(first.cost), "" if costs else "not measured"
    cost = "all of it" if first.share == 1 and not costs else figure(first.cost)
    return what, cost, f"{percent(first.share)} of what was seen"


def _yardsticks(report: Report) -> Iterator[Entry]:
    name = report.worst.output if report.worst else outputs.by_importance(report)[0].name
    for row in (each for each in report.outputs if each.name == name and each.marked_rel_l2 is not None):
        yield "The same output, marked", figure(row.marked_rel_l2), f"as a whole, where {figure(row.rel_l2)} was seen"
    for precision, error in report.emulated.items():
        yield f"An emulation of {precision.upper()}", figure(error), "rounding to nearest"
    if report.max_error is not None:
        is_freed = any(name in each.output.split(",") for each in report.metrics)
        yield "The limit", figure(report.max_error), "a requirement replaces it" if is_freed else "--max-error"
