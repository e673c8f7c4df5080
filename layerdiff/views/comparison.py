"""The screen of `run` and `bisect`."""

import math

from layerdiff.core.report import Difference, Layer, Report, Tolerance
from layerdiff.core.text import command, count, dims, figure, percent, plural
from layerdiff.core.vocabulary import Cause
from layerdiff.views.screen import Screen, shortened, sparkline

_ROWS = 8  # in a table, so that a report fits one screen
_QUANTIZERS = 8


def show(screen: Screen, report: Report, everything: bool = False) -> None:
    screen.paragraph(
        f"{report.model} · {count(report.samples, 'sample')} · {report.candidate.title}  vs  {report.reference.title}"
    )
    for sentence in report.setup:
        screen.paragraph(sentence)
    screen.line()
    for number, step in enumerate(report.steps, 1):
        screen.paragraph(step, f"{number:>2}.", "dim")
    if report.command == "bisect":
        screen.line(f"     {count(report.builds, 'build')}", "dim")
        screen.line()
    if report.layers:
        _layers(screen, report, everything)
    if report.quantizers:
        _quantizers(screen, report, everything)
    if report.outputs:
        _outputs(screen, report, everything)
    if report.reproducer:
        files = report.reproducer
        what = "A reproducer" if files.verified else "An extract, not seen to fail on its own,"
        screen.paragraph(f"{what} of {count(len(files.nodes), 'node')} is in {files.path}:")
        screen.line(f"  {command('cd', files.path)} && {files.command}")
        screen.line()
    screen.answer(report, everything)


def flags(tolerance: Tolerance | None) -> str:
    return "-" if tolerance is None else f"--atol {tolerance.atol:g} --rtol {tolerance.rtol:g}"


def max_abs(row: Difference) -> str:
    return "shape" if row.reference_shape is not None else figure(row.max_abs)


def arithmetic(row: Layer) -> str:
    steps = f" {row.steps:.0f} {plural('step', round(row.steps))}" if row.steps and row.steps >= 0.5 else ""
    return (row.arithmetic or "-").upper() + steps


def blamed(report: Report) -> set[str]:
    return {name for finding in report.findings for name in finding.nodes}


def _chosen(report: Report) -> list[int]:
    """The rows that tell the story: findings, the first divergence, the largest own errors, and where it ends."""
    layers = report.layers
    tensors = [finding.tensor for finding in report.findings if finding.cause is not Cause.OPTIMIZATION]
    first = report.first_divergence.tensor if report.first_divergence else None
    nodes = blamed(report)
    ranked = [index for index, row in enumerate(layers) if row.tensor == first]
    ranked += [index for index, row in enumerate(layers) if row.tensor in tensors][:5]
    ranked += [index for index, row in enumerate(layers) if row.node in nodes][:3]
    ranked += [len(layers) - 1]
    harmless = [index for index, row in enumerate(layers) if (row.own_error or 0) < 0.1]  # a mask is no story
    ranked += sorted(harmless, key=lambda index: -(layers[index].own_error or 0))
    distinct = list(dict.fromkeys(ranked))
    return sorted(
        distinct if len(layers) <= _ROWS + 1 else distinct[:_ROWS]
    )  # one more row costs no more than "1 more"


def _layers(screen: Screen, report: Report, everything: bool) -> None:
    layers, nodes = report.layers, blamed(report)
    first = report.first_divergence.tensor if report.first_divergence else None
    suggesting = everything and any(row.suggested for row in layers)
    rows = []
    for row in layers if everything else [layers[index] for index in _chosen(report)]:
        mark, style = ("✗", "red") if row.node in nodes else ("", "")
        mark, style = ("▶", style or "bold") if row.tensor == first else (mark, style)
        cells = [
            f"{mark:<2}{row.node}",
            shortened(row.op, 12),
            max_abs(row),
            figure(row.rel_l2),
            figure(row.own_error),
            arithmetic(row),
        ]
        if suggesting:
            cells.append(f"{row.suggested.atol:g}, {row.suggested.rtol:g}" if row.suggested else "-")
        rows.append((cells, style))
    heads = ["  node", "op", "max abs", "rel L2", "own error", "arithmetic"]
    screen.table([*heads, "atol, rtol"] if suggesting else heads, rows)
    more = f"… {len(layers) - len(rows):,} more (--all)" if len(rows) < len(layers) else ""
    screen.line(f"  {more:<26}error by depth {_by_depth(layers)}", "dim")
    atol, rtol = report.tolerance.atol, report.tolerance.rtol
    limit = f"{atol:g}" if atol == rtol else f"--atol {atol:g} --rtol {rtol:g}"
    if report.first_divergence:
        row = next(row for row in layers if row.tensor == first)
        detail = (
            f"{percent(row.outside or 0)} of its elements"
            if row.reference_shape is None
            else f"{dims(row.shape)} for {dims(row.reference_shape)}"
        )
        screen.paragraph(f'first outside {limit}: {row.op} "{row.node}", {detail}', "  ▶", indent=4)
    if report.unobserved:
        screen.line(f"  {count(len(report.unobserved), 'tensor')} unobserved, and judged with what follows them", "dim")
        if everything:
            screen.paragraph(", ".join(report.unobserved), indent=4)
    screen.line()


def _by_depth(layers: list[Layer], width: int = 32) -> str:
    """Each bar is the median total error of a run of layers, on a log scale."""
    errors = [row.rel_l2 if row.rel_l2 <= 1 else 1.0 for row in layers if row.rel_l2 is not None and row.rel_l2 != 0]
    bars = min(width, len(errors))
    runs = [sorted(errors[bar * len(errors) // bars : (bar + 1) * len(errors) // bars]) for bar in range(bars)]
    logs = [math.log10(run[len(run) // 2]) for run in runs]
    if not logs:
        return "none"
    low, high = min(*logs, max(logs) - 1), max(logs)
    return f"{sparkline((each - low) / (high - low) for each in logs)} to {figure(10**high)}"


def _quantizers(screen: Screen, report: Report, everything: bool) -> None:
    shown = report.quantizers if everything else report.quantizers[:_QUANTIZERS]
    rows = [
        (
            [
                f"  {row.tensor}",
                row.kind,
                row.format.upper(),
                f"{row.snr_db:.1f}",
                percent(row.clipped),
                percent(row.range_used),
                figure(row.cost),
            ],
            "",
        )
        for row in shown
    ]
    screen.table(["  quantized tensor", "kind", "type", "SNR dB", "clipped", "range", "cost"], rows)
    if len(shown) < len(report.quantizers):
        screen.line(f"  … {len(report.quantizers) - len(shown)} more (--all)", "dim")
    screen.line()


def _outputs(screen: Screen, report: Report, everything: bool) -> None:
    ordered = (
        report.outputs
        if everything or len(report.outputs) <= _ROWS
        else sorted(report.outputs, key=lambda row: -(row.rel_l2 or 0))[:_ROWS]
    )
    suggested = next((row.suggested for row in ordered if row.suggested), None)
    columns = 4 if suggested else 3
    rows = [
        ([f"  {row.name}", max_abs(row), figure(row.rel_l2), flags(row.suggested)][:columns], "") for row in ordered
    ]
    screen.table(["  output", "max abs", "rel L2", "suggested"][:columns], rows)
    if len(ordered) < len(report.outputs):
        screen.line(f"  … {len(report.outputs) - len(ordered)} more (--all)", "dim")
    for row in ordered:
        facts = [f"top-1 agrees in {percent(row.top1_agreement)}"] if row.top1_agreement is not None else []
        facts += [f"lowest cosine {row.lowest_cosine:.6f}"] if row.lowest_cosine is not None else []
        facts += [f"{number:,} new {what}" for number, what in ((row.new_nan, "NaN"), (row.new_inf, "Inf")) if number]
        if facts:
            screen.paragraph(f"{row.name}: {', '.join(facts)}", indent=2)
    if suggested:
        screen.paragraph(
            "For Polygraphy, with a margin of at least 4. NumPy adds the two, which is looser: "
            f"`np.allclose(candidate, reference, atol={suggested.atol:g}, rtol={suggested.rtol:g})`",
            indent=2,
        )
    if report.emulated:
        costs = ", ".join(f"{figure(cost)} in {name.upper()}" for name, cost in report.emulated.items())
        screen.paragraph(f"Rounding to nearest, emulated on the CPU, costs {costs}.", indent=2)
    if report.stages:
        screen.paragraph(
            "Lost in each stage: " + ", ".join(f"{name} {figure(cost)}" for name, cost in report.stages.items()) + ".",
            indent=2,
        )
    screen.line()
