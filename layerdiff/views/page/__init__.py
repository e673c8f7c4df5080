"""A run as one HTML file that works offline. It holds figures and coarse error maps, never a weight or a tensor."""

import base64
import hashlib
import html
import json
import math
from importlib import resources
from string import Template
from typing import Any

from layerdiff.core.report import Finding, Report
from layerdiff.core.serial import encode
from layerdiff.core.text import printable
from layerdiff.graph.model import Node
from layerdiff.runs.detail import examine
from layerdiff.runs.run import Run
from layerdiff.views import generation, outputs
from layerdiff.views.comparison import arithmetic
from layerdiff.wording.metrics import outcome_of

_MAPS = 12
_MAPS_IN_A_ROW = 4
_GRAPHS = 8
_AROUND = 14  # nodes in one graph


def _text(content: str) -> str:
    return html.escape(printable(content))


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def render(run: Run) -> str:
    report, script = run.report, _asset("page.js")
    sides = f"{outputs.size_of(report)} · {report.candidate.title} vs {report.reference.title}"
    return Template(_asset("page.html")).substitute(
        model=_text(report.model),
        verdict=_text(report.verdict),
        summary=_text(report.summary),
        sides=_text(sides),
        findings="".join(map(_finding, report.findings)),
        notes="".join(f"<li>{_text(note)}</li>" for note in (*run.notes, *report.setup, *report.notes, *report.steps)),
        outputs=_outputs(report),
        measures="".join(f"<li>{_text(line)}</li>" for line in _measures(report)),
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(encode(_data(run)), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _finding(finding: Finding) -> str:
    return (
        f'<article class="finding"><h3>{_text(finding.cause)}</h3><p>{_text(finding.message)}</p>'
        f"<p><b>Next:</b> {_text(finding.advice)}</p></article>"
    )


def _outputs(report: Report) -> str:
    rows = outputs.cells(sorted(report.outputs, key=lambda row: row.state), math.inf)
    return "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows)


def _measures(report: Report) -> list[str]:
    required = [outcome_of(each, bool(report.generation)) for each in report.metrics]
    steps = [f"{label}: {text}" for label, text in generation.lines(report.generation)] if report.generation else []
    return [*required, *outputs.sentences(report, report.outputs), *steps]


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.2e}")


def _data(run: Run) -> dict[str, Any]:
    report, model = run.report, run.model
    blamed = {name for finding in report.findings for name in finding.nodes}
    position = {row.tensor: index for index, row in enumerate(report.layers)}
    layers = [
        {
            **{key: printable(getattr(row, key) or "") for key in ("node", "op", "tensor", "module", "source")},
            **{key: _short(getattr(row, key)) for key in ("max_abs", "rel_l2", "own_error", "inherited_error")},
            "arithmetic": arithmetic(row),
            "blamed": row.node in blamed,
        }
        for row in report.layers
    ]
    tensors = [
        run.tensor_of(model.by_name[name])
        for finding in report.findings
        for name in finding.nodes[-1:]
        if name in model.by_name
    ]
    first = [report.first_divergence.tensor] if report.first_divergence else []
    largest = [row.tensor for row in sorted(report.layers, key=lambda row: -(row.own_error or 0)) if row.own_error]
    chosen = [name for name in dict.fromkeys((*tensors, *first, *largest)) if name in position]
    shown = (len(tensors) // _MAPS_IN_A_ROW + 1) * _MAPS_IN_A_ROW  # those of the findings, and others to fill the row
    details = (examine(run, name) for name in chosen[: min(shown, _MAPS)])
    maps = [
        {
            "layer": position[each.tensor],
            "cells": each.heatmap,
            "places": each.places,
            "against": each.against,
            "fits": each.fits,
        }
        for each in details
        if each.heatmap
    ]
    graphs = [_around(run, finding, position) for finding in report.findings[:_GRAPHS]]
    return {"layers": layers, "first": position[first[0]] if first else None, "maps": maps, "graphs": graphs}


def _around(run: Run, finding: Finding, position: dict[str, int]) -> list[dict[str, Any]]:
    """The finding's nodes, and their neighbours for two steps each way. Constants are left out."""
    model = run.model
    found = dict.fromkeys(model.by_name[name] for name in finding.nodes[-_AROUND:] if name in model.by_name)

    def before(node: Node) -> list[Node]:
        return [model.producer[name] for name in node.reads if name in model.producer and name not in model.static]

    above = below = list(found)
    for _ in range(2):
        above = [each for node in above for each in before(node)][:_AROUND]
        below = [each for node in below for name in node.writes for each in model.consumers.get(name, ())][:_AROUND]
        found |= dict.fromkeys((*above, *below))
    nodes = sorted(list(found)[:_AROUND], key=lambda node: node.index)
    return [
        {
            "node": printable(node.name),
            "op": printable(node.op),
            "blamed": node.name in finding.nodes,
            "layer": next((position[name] for name in node.writes if name in position), None),
            "reads": [nodes.index(each) for each in before(node) if each in nodes],
        }
        for node in nodes
    ]
