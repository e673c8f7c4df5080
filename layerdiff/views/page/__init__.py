"""A run as one HTML file that works offline. It holds figures and coarse error maps, never a weight or a tensor."""

import base64
import hashlib
import json
from importlib import resources
from string import Template

from layerdiff import __version__
from layerdiff.core.report import Report
from layerdiff.runs.run import Run
from layerdiff.views import comparison, nodes, outputs
from layerdiff.views.page import account, data, maps, scale, sections
from layerdiff.views.page.markup import Html, facts, join, prose, tag, terms
from layerdiff.wording.repeats import repeats_among
from layerdiff.wording.runs import SOUND_WHEN_MARKED
from layerdiff.wording.terms import VERDICTS, terms_in

_SCRIPTS = ("shared.js", "node.js", "plot.js", "blocks.js", "table.js", "graph.js", "start.js")
_OF_A_NODE = ("total error", "own error", "cost", "ran in", "peak")


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def render(run: Run) -> str:
    report, script = run.report, "".join(map(_asset, _SCRIPTS))
    repeats = repeats_among(report.findings, report.layers)
    parts = [
        ("findings", "Findings", sections.findings(repeats)),
        ("outputs", "Outputs", sections.of_outputs(report)),
        ("metrics", "Metrics", sections.metrics(report)),
        ("generation", "Step by step", sections.steps(report)),
        ("account", "Where the error comes from", account.section(report)),
        ("notes", "Notes", sections.notes(report, run.notes)),
        ("bisection", "The search", sections.search(report)),
        ("quantizers", "Quantizers", sections.of_quantizers(report)),
        ("depth", "Error by depth", _plot(report)),
        ("node", "One node", _node(run)),
        ("blocks", "Blocks", _blocks(report)),
        ("ranges", "Ranges", sections.of_ranges(report)),
        ("maps", "Error maps", maps.section(run)),
        ("nodes", "All nodes", _table(report)),
    ]
    parts = [each for each in parts if each[2]]
    return Template(_asset("page.html")).substitute(
        title=join(f"{report.verdict}: {report.model}"),
        header=_header(report),
        links=join(tag("a", title, href=f"#{name}") for name, title, _ in parts),
        sections=join(tag("section", tag("h2", title), content, id=name) for name, title, content in parts),
        version=__version__,
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data.of(run, repeats), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _header(report: Report) -> Html:
    sides = [*comparison.sides_of(report), ("inputs", outputs.size_of(report))]
    return join(
        tag("h1", tag("span", report.verdict, class_=f"verdict exit{report.exit_code}"), " ", report.model),
        tag("p", VERDICTS.get(report.verdict), class_="quiet"),
        tag("p", prose(report.summary), class_="summary"),
        facts(sides),
        terms("candidate", "reference", *terms_in(report.summary)),
    )


def _if_hidden(report: Report) -> Html | None:
    return tag("p", SOUND_WHEN_MARKED, class_="caution") if nodes.hides_when_marked(report) else None


def _plot(report: Report) -> Html:
    if not report.layers:
        return Html()
    first = None if nodes.hides_when_marked(report) else nodes.first_outside(report)
    marks = {"total": "total error", "own": "own error"}
    if nodes.blamed(report):
        marks["blame"] = "finding"
    if any(row.harmless for row in report.layers):
        marks["harmless"] = "harmless, and off the scale"
    return join(
        _if_hidden(report),
        tag("ul", (tag("li", tag("i", class_=kind), label) for kind, label in marks.items()), class_="marks"),
        tag("svg", id="plot", tabindex=0, role="slider", aria_label="The nodes in graph order", aria_valuemin=1),
        tag("p", id="pointed"),
        tag("p", prose(first)) if first else None,
        terms("total error", "own error", *terms_in(_if_hidden(report) or "", first or "")),
    )


def _node(run: Run) -> Html:
    explained = terms(*_OF_A_NODE, "inherited error", "largest difference", "hypothesis", "replay")
    return join(_if_hidden(run.report), tag("div", id="selected", aria_live="polite"), explained)


def _blocks(report: Report) -> Html:
    if not report.layers:
        return Html()
    is_weighed = any(row.cost for row in report.layers)
    unweighed = "No cost was measured: the nodes round no more than FP32 does, or the model could not be weighed."
    return join(
        _if_hidden(report),
        scale.key("Cost") if is_weighed else tag("p", unweighed),
        tag("div", id="tree"),
        terms("block", "cost", "total error"),
    )


def _table(report: Report) -> Html:
    hint = "Words in a name, operator or module"
    return join(
        _if_hidden(report),
        Html(f'<input id="search" type="search" placeholder="{hint}" aria-label="Search the nodes">'),
        tag("p", id="count", role="status"),
        tag("table", tag("thead", tag("tr")), tag("tbody"), id="layers"),
        tag("button", id="more", type="button"),
        terms(*_OF_A_NODE),
    )
