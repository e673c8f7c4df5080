"""One node, for `show` and for the triage screen."""

from collections.abc import Iterator, Mapping

from layerdiff.core.answers import Detail, Operand
from layerdiff.core.report import Attempt
from layerdiff.core.text import count, dims, figure, listing
from layerdiff.views import ranges
from layerdiff.views.nodes import arithmetic, cost_of, why_harmless
from layerdiff.views.room import LINES
from layerdiff.views.screen import Screen

_BAR = 30
_INDENT = 10
_BRIEF = 3  # hypotheses, and elements, where all would not fit


def show(screen: Screen, detail: Detail, everything: bool = False) -> None:
    _draw(draft := screen.draft(), detail, brief=False)
    _draw(screen, detail, brief=not everything and draft.height > LINES)


def _draw(screen: Screen, detail: Detail, *, brief: bool) -> None:
    screen.paragraph(f'{detail.op} "{detail.node}" · {detail.model} · sample {detail.sample}')
    screen.line()
    screen.findings(detail.findings)
    for label, text in _facts(detail):
        if text:
            screen.paragraph(text, label, "dim", indent=_INDENT)
    screen.line()
    operands = [*(("in ", each) for each in detail.inputs), *(("out", each) for each in detail.outputs)]
    screen.table(["      tensor", "shape", "range", "rel. error"], ((_cells(*each), "") for each in operands))
    screen.line()
    if tried := detail.layer and detail.layer.tried:
        nearest = sorted(tried, key=lambda each: each.excess)[: _BRIEF if brief else None]
        screen.table(["  hypothesis", "times its limit", "in"], (_attempt(each) for each in tried if each in nearest))
        screen.line()
    if detail.worst:
        _errors(screen, detail, brief=brief)
    elif detail.histogram:
        screen.line(f"  It equals the {detail.against} in every element.")
    if brief:
        screen.line("  … and more (--all)", "dim")


def _facts(detail: Detail) -> Iterator[tuple[str, str | None]]:
    yield from (("note", note) for note in detail.notes)
    if row := detail.layer:
        errors = f"total {figure(row.rel_l2)}, own {figure(row.own_error)}, inherited {figure(row.inherited_error)}"
        yield "error", f"{errors} (relative); largest difference {figure(row.max_abs)}"
        cost = None if row.cost is None else f"{cost_of(row.cost, row.cost_estimated)} at the outputs"
        yield "cost", "; ".join(filter(None, [cost, why_harmless(row)]))
        yield "ran in", row.arithmetic and ", ".join(filter(None, [arithmetic(row), row.arithmetic_detail]))
        yield "peak", ranges.sentence(row)
    if detail.fits:
        left = ", ".join(f"{figure(error)} in {_label(name)}" for name, error in detail.fits.items())
        yield "replayed", f"the own error left is {left}"
    if len(before := detail.stretch[:-1]):
        yield "judged", f"with {count(len(before), 'unobserved node')} before it: {listing(before)}"
    yield "module", detail.module
    yield "source", detail.source
    yield "with", ", ".join(f"{name}={value}" for name, value in detail.attributes.items())


def _attempt(attempt: Attempt) -> tuple[list[str], str]:
    holds = attempt.excess <= 1
    return [
        f"  {attempt.hypothesis}",
        f"{attempt.excess:.3g}",
        "holds" if holds else attempt.check,
    ], "bold" if holds else ""


def _label(arithmetic: str) -> str:
    name, _, mode = arithmetic.partition(" ")
    return "float64" if name == "exact" else f"{name.upper()} {mode}".rstrip()


def _cells(direction: str, operand: Operand) -> list[str]:
    span = f"{operand.range[0]:.3g} to {operand.range[1]:.3g}" if operand.range else "-"
    shape = "-" if operand.shape is None else dims(operand.shape)
    return [f"  {direction} {operand.name}", shape, span, figure(operand.rel_l2)]


def _errors(screen: Screen, detail: Detail, *, brief: bool) -> None:
    rows = [
        (
            [
                f"  {each.index}",
                f"{each.candidate:.7g}",
                f"{each.reference:.7g}",
                figure(abs(each.candidate - each.reference)),
            ],
            "",
        )
        for each in detail.worst[: _BRIEF if brief else None]
    ]
    screen.table(["  worst elements", detail.side, detail.against, "difference"], rows)
    screen.line()
    if not brief:
        _histogram(screen, detail.histogram)
    where = (
        f"The error lies {listing(detail.places)}."
        if detail.places
        else "The error is spread out: no channel, row or border holds most of it."
    )
    screen.paragraph(where, indent=2)


def _histogram(screen: Screen, histogram: Mapping[str, int]) -> None:
    most, width = max(histogram.values()), min(_BAR, max(screen.width - 26, 4))
    screen.line("  error from   elements", "dim")
    for label, number in histogram.items():
        screen.line(f"  {label:<10}{number:>11,}  {'█' * -(-width * number // most)}")
    screen.line()
