"""The screen of `run` and `bisect`."""

from layerdiff.core.report import Layer, Quantizer, Report
from layerdiff.core.text import change_folder, count, dims, figure, percent, plural
from layerdiff.core.vocabulary import Cause, QuantizerKind
from layerdiff.views import generation, outputs
from layerdiff.views.outputs import max_abs
from layerdiff.views.screen import Screen, error_bars, shortened
from layerdiff.wording.quantization import module_to_name

_ROWS = 8  # in a table, so that a report fits one screen
_QUANTIZERS = 8


def show(screen: Screen, report: Report, everything: bool = False) -> None:
    screen.paragraph(
        f"{report.model} · {outputs.size_of(report)} · {report.candidate.title}  vs  {report.reference.title}"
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
        outputs.show(screen, report, everything)
    if report.generation:
        generation.show(screen, report.generation)
    if report.reproducer:
        files = report.reproducer
        what = "A reproducer" if files.verified else "An extract, not seen to fail on its own,"
        far = files.interpreter
        there = f". Its command is for Python {far.python} on {far.host}" if far else ""
        screen.paragraph(f"{what} of {count(len(files.nodes), 'node')} is in {files.path}{there}:")
        screen.line(f"  {change_folder(files.path)} && {files.command}")
        screen.line()
    screen.answer(report, everything)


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
    # A mask is no story, and nor is the same rounded constant in each layer.
    harmless = [index for index, row in enumerate(layers) if (row.own_error or 0) < 0.1 and row.op != "Constant"]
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
    for provider, names in report.handed_over.items() if everything else ():
        screen.paragraph(f"left to the {provider} provider: {', '.join(names)}", " ", indent=4)
    if report.unobserved:
        screen.line(f"  {count(len(report.unobserved), 'tensor')} unobserved, and judged with what follows them", "dim")
        if everything:
            screen.paragraph(", ".join(report.unobserved), indent=4)
    screen.line()


def _by_depth(layers: list[Layer], width: int = 32) -> str:
    errors = [row.rel_l2 if row.rel_l2 <= 1 else 1.0 for row in layers if row.rel_l2 is not None and row.rel_l2 != 0]
    if not errors:
        return "none"
    bars, highest = error_bars(errors, width)
    return f"{bars} to {figure(highest)}"


def _quantizers(screen: Screen, report: Report, everything: bool) -> None:
    shown = report.quantizers if everything else report.quantizers[:_QUANTIZERS]
    heads = ["  quantized tensor", "kind", "type", "SNR dB", "clipped", "range", "cost", "worst"]
    columns = len(heads) - all(row.worst_cost in (None, row.cost) for row in shown)
    screen.table(heads[:columns], [(_quantizer_cells(row)[:columns], "") for row in shown])
    if len(shown) < len(report.quantizers):
        screen.line(f"  … {len(report.quantizers) - len(shown)} more (--all)", "dim")
    screen.line()


def _quantizer_cells(row: Quantizer) -> list[str]:
    """An exporter's name for a weight says nothing that its module's does not."""
    module, about = module_to_name(row), "~" * row.estimated
    name = module if row.kind is QuantizerKind.WEIGHT else module and f"{module}: {row.tensor}"
    return [
        f"  {name or row.tensor}",
        row.kind,
        row.format.upper(),
        f"{row.snr_db:.1f}",
        percent(row.clipped),
        percent(row.range_used),
        about + figure(row.cost),
        about + figure(row.worst_cost),
    ]
