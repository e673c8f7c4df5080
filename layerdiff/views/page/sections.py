"""The parts of a page that need no script."""

import math
import sys
from collections.abc import Iterator, Sequence

from layerdiff.core.report import Finding, Layer, Metric, Output, Report
from layerdiff.core.text import count, figure, listing
from layerdiff.numerics.formats import FP16
from layerdiff.views import comparison, generation, nodes, outputs, quantizers, ranges
from layerdiff.views.page.markup import (
    Html,
    about,
    copyable,
    facts,
    folded,
    items,
    join,
    long_table,
    node_link,
    prose,
    table,
    tag,
    terms,
    with_commands,
)
from layerdiff.views.page.scale import step_of
from layerdiff.wording import metrics as words
from layerdiff.wording.repeats import Repeat
from layerdiff.wording.terms import CAUSES, WITNESSES, terms_in

_FULLEST = 50  # tensors; each of the others has its peak in the table of nodes


def findings(repeats: Sequence[Repeat]) -> Html:
    has_commands = any(each.example.commands for each in repeats)
    where = "A command is for the folder in which this run was made, and goes on from the last run there."
    return join(map(_finding, repeats), tag("p", where, class_="quiet") if has_commands else None)


def _finding(repeat: Repeat) -> Html:
    finding = repeat.example
    each_one = items(join(node_link(each.nodes[-1]), ": ", prose(each.message)) for each in repeat.findings[1:])
    return tag(
        "article",
        tag("h3", finding.cause),
        tag("p", CAUSES.get(finding.cause), class_="quiet"),
        tag("p", prose(repeat.message)),
        tag("p", tag("b", "Next: "), with_commands(finding.advice, finding.commands)) if finding.advice else None,
        tag("div", class_="graph"),
        facts(_particulars(finding)),
        folded(f"The other {len(repeat.findings) - 1}", each_one),
        terms(*terms_in(repeat.message, finding.advice)),
        class_="finding",
    )


def _particulars(finding: Finding) -> Iterator[tuple[str, str | None]]:
    yield "nodes" if len(finding.nodes) > 1 else "node", _links(finding.nodes)
    yield "borne out", " ".join(WITNESSES.get(each, each) for each in finding.evidence)
    yield "module", finding.module
    yield "source", finding.source


def _links(names: Sequence[str]) -> Html:
    return join(join(", " if number else None, node_link(name)) for number, name in enumerate(names))


def of_outputs(report: Report) -> Html:
    ranked = outputs.by_importance(report)
    results, state = [row for row in ranked if not row.state], [row for row in ranked if row.state]
    sentences = [*outputs.worst_sentence(report), *outputs.sentences(report, ranked, readings=False)]
    checks = [join(copyable(check), f" for {listing(names)}") for check, names in outputs.numpy_checks(results)]
    return join(
        _outputs(results),
        folded(f"The state that is fed back, in {count(len(state), 'output')}", _outputs(state)),
        items(sentences),
        join(tag("p", outputs.MARGIN), items(checks)) if checks else None,
        terms("relative error", "largest difference", "tolerance" if checks else None) if ranked else None,
    )


def _outputs(rows: Sequence[Output]) -> Html:
    heads = ["output", "relative error", "largest difference", "suggested tolerance"]
    columns = len(heads) if any(row.suggested for row in rows) else len(heads) - 1
    lines = [
        [tag("span", name, class_="part") if name[:1] == " " else name, error, largest, flags]
        for name, error, largest, flags in outputs.cells(rows, math.inf)
    ]
    lines = [[*line[:-1], line[-1] if line[-1] == "-" else copyable(line[-1])] for line in lines]
    return long_table(heads[:columns], [line[:columns] for line in lines])


def metrics(report: Report) -> Html:
    def cells(metric: Metric) -> list[str]:
        required = "-" if metric.limit is None else f"{metric.comparison} {metric.limit:g}"
        outcome = {True: ": holds", False: ": fails", None: ""}[metric.holds]
        value = words.reading_of(metric) if metric.limit is None else words.value_of(metric)
        basis = words.basis_of(metric, bool(report.generation))
        return [
            metric.name,
            metric.output,
            value,
            tag("b" if metric.holds is False else "span", required, outcome),
            basis,
        ]

    measured = [*report.metrics, *report.other_metrics]
    rows = long_table(["metric", "output", "value", "required", "rests on"], list(map(cells, measured)))
    return join(rows, terms(*terms_in(*(each.name for each in measured))))


def steps(report: Report) -> Html:
    if report.generation is None:
        return Html()
    lines = list(generation.of_decoder(report.generation, sys.maxsize))
    errors = [
        [f"step {step}", join(tag("i", class_=f"step{step_of(error)}"), figure(error))]
        for step, error in enumerate(report.generation.errors)
    ]
    return join(
        facts((label, prose(text)) for label, text in lines),
        long_table(["step", "relative error"], errors),
        folded("The text of each sequence", items(report.generation.text if report.generation.sequences > 1 else ())),
        terms("relative error", *terms_in(*(part for line in lines for part in line))),
    )


def of_quantizers(report: Report) -> Html:
    if not report.quantizers:
        return Html()
    heads = quantizers.heads_for(report.quantizers)
    rows = [
        [node_link(row.node, quantizers.name_of(row)), *(about(quantizers.cells_of(row)[head]) for head in heads)]
        for row in report.quantizers
    ]
    return join(
        tag("p", "The costliest first. Each was weighed with all others taken out."),
        long_table(["quantized tensor", *heads], rows),
        terms("quantizer", "SNR", "clipped", "range used", "cost"),
    )


def of_ranges(report: Report) -> Html:
    """Where no format is as narrow as FP16, the question is whether that would do."""
    ranked = ranges.fullest(report.layers)
    if not ranked:
        return Html()
    is_wide = all(row.format_limit != FP16.largest for row in ranked)
    real = [row for row in ranked if not row.harmless]
    masks = [row for row in ranked if row.harmless and (row.peak or 0) > FP16.largest]

    def lines(rows: Sequence[Layer]) -> list[list[str]]:
        last = ranges.use_in_fp16 if is_wide else ranges.use_of
        return [[node_link(row.node), ranges.value(row.peak), ranges.limit_of(row), last(row)] for row in rows]

    heads = ["node", "peak", "its format's limit", "of FP16's limit" if is_wide else "of that limit"]
    return join(
        tag("p", "The tensors that come nearest to the largest value which their format holds."),
        long_table(heads, lines(real[:_FULLEST])),
        folded(f"{count(len(masks), 'harmless one')}, such as masks", table(heads, lines(masks[:_FULLEST]))),
        terms("peak", "FP16"),
    )


def notes(report: Report, of_the_run: Sequence[str]) -> Html:
    sentences = [*of_the_run, *report.notes, *report.setup]
    padding = [f'"{each.input}" marks padding in {listing(each.axes)}.' for each in report.padding]
    lists = {
        "unjudged": report.unjudged,
        "unverified": report.unverified,
        **{f"left to the {provider} provider": names for provider, names in report.handed_over.items()},
    }
    unobserved = comparison.unobserved_of(report)
    used = [*sentences, *padding, *(name for name, each in {**lists, "unobserved": unobserved}.items() if each)]
    return join(
        items([*sentences, *padding]),
        (folded(f"{count(len(names), 'node')} {what}", _links(names)) for what, names in lists.items()),
        folded(f"{count(len(unobserved), 'tensor')} unobserved", ", ".join(unobserved)),
        folded("Findings that were allowed", items(f"{each.cause}: {each.message}" for each in report.allowed)),
        _pairing(report),
        terms(*terms_in(*used)),
    )


def _pairing(report: Report) -> Html:
    if (pairing := report.pairing) is None:
        return Html()
    rows = [[module, ", ".join(tensors)] for module, tensors in pairing.modules.items()]
    rows += [[module, f"folded into {other}"] for module, other in pairing.folded.items()]
    rows += [[module, "none"] for module in pairing.unpaired]
    return folded("PyTorch's modules, and their tensors", table(["module", "ONNX tensors"], rows))


def search(report: Report) -> Html:
    if not report.steps and not report.reproducer:
        return Html()
    inside = [[node_link(row.node), figure(row.rel_l2), nodes.largest_difference(row)] for row in report.inside]
    sentence, command = comparison.reproducer_of(report.reproducer) if report.reproducer else (None, None)
    return join(
        tag("ol", (tag("li", step) for step in report.steps)),
        tag("p", f"It took {count(report.builds, 'build')}."),
        folded("Inside the unmarked engine", table(["node", "relative error", "largest difference"], inside)),
        tag("p", sentence, " ", copyable(command)) if command else None,
        terms(*terms_in(*report.steps), *(("relative error", "largest difference") if inside else ())),
    )
