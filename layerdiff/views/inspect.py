"""The screen of `inspect`."""

from layerdiff.core.answers import EngineSummary, InspectReport
from layerdiff.core.text import count, percent
from layerdiff.diagnosis.engines.summary import computing
from layerdiff.diagnosis.engines.timing import time_by_part
from layerdiff.views.screen import Screen
from layerdiff.wording.engines import PARTS

_ROWS = 10


def show(screen: Screen, report: InspectReport, everything: bool) -> None:
    for engine in (report, report.other) if report.other else (report,):
        if everything or not report.other:
            _layers(screen, engine, everything)
    if report.other:
        _side_by_side(screen, report, report.other)
    screen.answer(report, everything)


def _layers(screen: Screen, engine: EngineSummary, everything: bool) -> None:
    screen.paragraph(" · ".join(filter(None, [engine.engine, count(len(engine.layers), "layer"), engine.runtime])))
    screen.line()
    timed = any(layer.time_ms is not None for layer in engine.layers)
    shown = engine.layers
    if not everything and len(shown) > _ROWS:
        ranked = sorted(
            shown if timed else computing(engine) or shown,
            key=lambda each: (each.name not in engine.fallbacks, -(each.time_ms or each.multiply_accumulates or 0)),
        )
        chosen = set(map(id, ranked[:_ROWS]))
        shown = [layer for layer in shown if id(layer) in chosen]
    rows = []
    for layer in shown:
        precision = layer.precision.upper() + (" (TF32)" if layer.tf32 else " (TF32?)" if layer.tf32_possible else "")
        cells = [f"  {', '.join(layer.nodes) or layer.name}", layer.role, precision]
        if timed:
            cells.append(f"{layer.time_ms or 0:.3f}")
        rows.append((cells, "yellow" if layer.name in engine.fallbacks else ""))
    heads = ["  ONNX nodes, or layer", "role", "precision"]
    screen.table([*heads, "ms"] if timed else heads, rows)
    if len(shown) < len(engine.layers):
        screen.line(f"  … {len(engine.layers) - len(shown):,} more (--all)", "dim")
    screen.line()


def _side_by_side(screen: Screen, *pair: EngineSummary) -> None:
    rows = [
        (f"compute layers in {name.upper()}", [percent(each.layer_shares.get(name, 0)) for each in pair])
        for name in dict.fromkeys(name for each in pair for name in each.layer_shares)
    ]
    rows += [("layers", [str(len(each.layers)) for each in pair])]
    rows += [("reformats and casts", [str(each.reformats + each.casts) for each in pair])]
    times = [time_by_part(each) for each in pair]
    rows += [(f"ms in {PARTS[part]}", [f"{each.get(part, 0):.3f}" for each in times]) for part in times[0] | times[1]]
    if all(each.latency_ms for each in pair):
        rows += [("latency, ms", [f"{each.latency_ms:.3f}" for each in pair])]
    screen.table(["", *(each.engine for each in pair)], (([f"  {head}", *cells], "") for head, cells in rows))
    screen.line()
