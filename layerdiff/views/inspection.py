"""The screen of `inspect`."""

from layerdiff.analysis.inspect.makeup import computing
from layerdiff.analysis.inspect.speed import time_by_part
from layerdiff.core.answers import EngineSummary, InspectReport
from layerdiff.core.text import count, percent
from layerdiff.views.screen import Screen

_ROWS = 10


def show(screen: Screen, report: InspectReport, everything: bool) -> None:
    for makeup in (report, report.other) if report.other else (report,):
        if everything or not report.other:
            _layers(screen, makeup, everything)
    if report.other:
        _side_by_side(screen, report, report.other)
    screen.answer(report, everything)


def _layers(screen: Screen, makeup: EngineSummary, everything: bool) -> None:
    screen.paragraph(f"{makeup.engine} · {count(len(makeup.layers), 'layer')}")
    screen.line()
    timed = any(layer.time_ms is not None for layer in makeup.layers)
    shown = makeup.layers
    if not everything and len(shown) > _ROWS:
        ranked = sorted(
            shown if timed else computing(makeup) or shown,
            key=lambda each: (each.name not in makeup.fallbacks, -(each.time_ms or each.multiply_accumulates or 0)),
        )
        chosen = set(map(id, ranked[:_ROWS]))
        shown = [layer for layer in shown if id(layer) in chosen]
    rows = []
    for layer in shown:
        precision = layer.precision.upper() + " (TF32?)" * layer.tf32_possible
        cells = [f"  {', '.join(layer.nodes) or layer.name}", layer.role, precision, f"{layer.time_ms or 0:.3f}"]
        rows.append((cells[: 3 + timed], "yellow" if layer.name in makeup.fallbacks else ""))
    screen.table(["  ONNX nodes, or layer", "role", "precision", "ms"][: 3 + timed], rows)
    if len(shown) < len(makeup.layers):
        screen.line(f"  … {len(makeup.layers) - len(shown):,} more (--all)", "dim")
    screen.line()


def _side_by_side(screen: Screen, *pair: EngineSummary) -> None:
    rows = [
        (f"compute layers in {name.upper()}", [percent(each.layer_shares.get(name, 0)) for each in pair])
        for name in dict.fromkeys(name for each in pair for name in each.layer_shares)
    ]
    rows += [("layers", [str(len(each.layers)) for each in pair])]
    rows += [("reformats and casts", [str(each.reformats + each.casts) for each in pair])]
    times = [time_by_part(each) for each in pair]
    rows += [(f"ms in {name}", [f"{each.get(name, 0):.3f}" for each in times]) for name in times[0] | times[1]]
    if all(each.latency_ms for each in pair):
        rows += [("latency, ms", [f"{each.latency_ms:.3f}" for each in pair])]
    screen.table(["", *(each.engine for each in pair)], (([f"  {head}", *cells], "") for head, cells in rows))
    screen.line()
