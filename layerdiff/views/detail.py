"""One node, for `show` and for the triage screen."""

from layerdiff.core.answers import Detail, Operand
from layerdiff.core.report import Attempt
from layerdiff.core.text import count, dims, figure, listing
from layerdiff.views.comparison import arithmetic
from layerdiff.views.screen import Screen

_BAR = 30
_INDENT = 10


def show(screen: Screen, detail: Detail, everything: bool = False) -> None:
    def fact(label: str, text: str | None) -> None:
        if text:
            screen.paragraph(text, label, "dim", indent=_INDENT)

    screen.paragraph(f'{detail.op} "{detail.node}" · {detail.model} · sample {detail.sample}')
    screen.line()
    screen.findings(detail.findings)
    for note in detail.notes:
        fact("note", note)
    if row := detail.layer:
        own = f"own {figure(row.own_error)}, inherited {figure(row.inherited_error)}"
        fact(
            "error",
            f"total {figure(row.rel_l2)}, {own} (relative L2, all judged samples); largest {figure(row.max_abs)}",
        )
        fact(
            "ran in",
            row.arithmetic and arithmetic(row) + (f", {row.arithmetic_detail}" if row.arithmetic_detail else ""),
        )
    if len(detail.stretch) > 1:
        fact(
            "judged",
            f"with {count(len(detail.stretch) - 1, 'unobserved node')} before it: {listing(detail.stretch[:-1])}",
        )
    fact("module", detail.module)
    fact("source", detail.source)
    fact("with", ", ".join(f"{name}={value}" for name, value in detail.attributes.items()))
    screen.line()
    operands = [*(("in ", each) for each in detail.inputs), *(("out", each) for each in detail.outputs)]
    screen.table(["      tensor", "shape", "range", "rel L2"], ((_cells(*each), "") for each in operands))
    screen.line()
    if detail.fits:
        best = min(detail.fits, key=detail.fits.__getitem__)
        rows = [
            ([f"  {_label(name)}", figure(left)], "bold" if name == best else "") for name, left in detail.fits.items()
        ]
        screen.table(["  replayed in", "error left"], rows)
        screen.line()
    if detail.layer and detail.layer.tried:
        screen.table(["  hypothesis", "times its limit", "in"], map(_attempt, detail.layer.tried))
        screen.line()
    if detail.worst:
        _errors(screen, detail)
    elif detail.histogram:
        screen.line(f"  It equals the {detail.against} in every element.")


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


def _errors(screen: Screen, detail: Detail) -> None:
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
        for each in detail.worst
    ]
    screen.table(["  worst elements", detail.side, detail.against, "off by"], rows)
    screen.line()
    most, width = max(detail.histogram.values()), min(_BAR, max(screen.width - 26, 4))
    screen.line("  error from   elements", "dim")
    for label, number in detail.histogram.items():
        screen.line(f"  {label:<10}{number:>11,}  {'█' * -(-width * number // most)}")
    screen.line()
    where = (
        f"The error lies {listing(detail.places)}."
        if detail.places
        else "The error is spread out: no channel, row or border holds most of it."
    )
    screen.paragraph(where, indent=2)
