"""What a page's script draws from. Every figure is worded here, so that the page has one style of number."""

from collections.abc import Iterator, Sequence
from typing import Any

from layerdiff.core.blocks import OTHERS, Block, span_of, tree_of
from layerdiff.core.report import Finding, Layer
from layerdiff.core.text import command, dims, figure, percent, printable
from layerdiff.core.vocabulary import Cause
from layerdiff.graph.model import Node
from layerdiff.graph.origin import module_of
from layerdiff.runs.run import Run
from layerdiff.views import blocks, nodes, outputs, ranges
from layerdiff.views.page.markup import about
from layerdiff.views.page.scale import step_of
from layerdiff.wording.repeats import Repeat

_WIDEST = 50  # entries of one block; more are put into runs
_LOOSE = 6  # nodes beside the blocks in a block; more would hide those, and go into one of their own
_NEIGHBOURS = 8  # of a node, upwards
_AROUND = 10  # nodes in a finding's graph


def of(run: Run, repeats: Sequence[Repeat]) -> dict[str, Any]:
    """A node is a list of values, in the order of `keys`. The observed ones come first."""
    report = run.report
    position = {row.tensor: at for at, row in enumerate(report.layers)}
    reads, causes = _nearest_observed(run, position), _causes(run)
    described = [
        {**_of_layer(row), "reads": reads.get(row.tensor, []), "finding": causes.get(row.node, "")}
        for row in report.layers
    ]
    observed = {row.node for row in report.layers}
    others = [node for node in run.model.nodes if node.name not in observed]
    described += [{**_of_unobserved(node), "finding": causes.get(node.name, "")} for node in others]
    keys = list(dict.fromkeys(key for each in described for key in each))
    return {
        "keys": keys,
        "nodes": [[each.get(key, "") for key in keys] for each in described],
        "observed": len(report.layers),
        "start": _start(run, position),
        "by_cost": any(row.cost for row in report.layers) and not nodes.hides_when_marked(report),
        "tree": _entries(tree_of(report.layers), blocks.Summary(report)),
        "graphs": [_around(run, each.example) for each in repeats],
    }


def _causes(run: Run) -> dict[str, str]:
    return {name: str(finding.cause) for finding in reversed(run.report.findings) for name in finding.nodes}


def _of_layer(row: Layer) -> dict[str, Any]:
    texts = {
        "node": row.node,
        "op": row.op,
        "tensor": row.tensor,
        "module": row.module,
        "source": row.source,
        "shape": row.shape is not None and dims(row.shape),
        "total": figure(row.rel_l2),
        "own": figure(row.own_error),
        "inherited": figure(row.inherited_error),
        "cost": about(nodes.cost_of(row.cost, row.cost_estimated)),
        "largest": nodes.largest_difference(row),
        "outside": row.outside is not None and percent(row.outside),
        "format": nodes.arithmetic(row),
        "algorithm": row.arithmetic_detail,
        "peak": ranges.value(row.peak),
        "limit": row.format_limit and ranges.limit_of(row),
        "harmless": nodes.why_harmless(row),
        "tolerance": row.suggested and outputs.flags(row.suggested),
        "provider": row.handed_to,
        "tried": "; ".join(f"{each.hypothesis}: {each.excess:.3g}" for each in row.tried),
        "quoted": _quoted(row.node),
    }
    return {**{key: printable(text or "") for key, text in texts.items()}, "step": step_of(row.cost)}


def _of_unobserved(node: Node) -> dict[str, Any]:
    texts = {"node": node.name, "op": node.op, "module": module_of(node), "quoted": _quoted(node.name)}
    return {key: printable(text or "") for key, text in texts.items()}


def _quoted(name: str) -> str:
    """As the last words of a command, or nothing if the name can stand there as it is."""
    words = command("--", name) if name.startswith("-") else command(name)
    return "" if words == name else words


def _nearest_observed(run: Run, position: dict[str, int]) -> dict[str, list[int]]:
    """For each tensor, the rows that its node reads, past any unobserved nodes. Constants are left out."""
    model, found = run.model, dict[str, list[int]]()
    for node in model.nodes:
        operands = (name for name in node.reads if name not in model.static)
        rows = (at for name in operands for at in ([position[name]] if name in position else found.get(name, ())))
        found |= dict.fromkeys(node.writes, list(dict.fromkeys(rows))[:_NEIGHBOURS])
    return found


def _start(run: Run, position: dict[str, int]) -> int | None:
    """The row that the page opens on. Beside a finding, that is never an innocent one."""
    report = run.report
    names = (each.nodes[-1] for each in report.findings if each.nodes and each.cause is not Cause.OPTIMIZATION)
    named = (run.tensor_of(run.model.by_name[name]) for name in names if name in run.model.by_name)
    tensors = named if report.findings else (row.tensor for row in nodes.costliest(report.layers))
    return next((position[name] for name in tensors if name in position), None)


def _entries(block: Block, summary: blocks.Summary) -> list[Any]:
    """Its children and its own rows, in graph order. A row is its position."""
    children: list[Block | int] = sorted([*block.children, *block.own], key=lambda each: _rows_of(each)[-1])
    if block.children and len(block.own) > _LOOSE:
        children = [*block.children, Block(OTHERS, "", block.own, block.own)]
    while len(children) > _WIDEST:
        children = list(_in_runs(children))
    return [each if isinstance(each, int) else _of_block(each, summary) for each in children]


def _rows_of(entry: Block | int) -> list[int]:
    return [entry] if isinstance(entry, int) else entry.rows


def _in_runs(entries: Sequence[Block | int]) -> Iterator[Block]:
    for start in range(0, len(entries), _WIDEST):
        group = entries[start : start + _WIDEST]
        rows = sorted(row for each in group for row in _rows_of(each))
        children = [each for each in group if isinstance(each, Block)]
        name = f"{children[0].name} to {children[-1].name}" if children and children[0].path else span_of(rows)
        yield Block(name, "", rows, [each for each in group if isinstance(each, int)], children)


def _of_block(block: Block, summary: blocks.Summary) -> dict[str, Any]:
    found = summary.of(block.rows)
    return {
        "name": printable(block.name),
        "nodes": found.nodes,
        "error": figure(found.error),
        "cost": about(nodes.cost_of(found.cost, found.estimated)),
        "step": step_of(found.cost),
        "findings": found.findings,
        "entries": _entries(block, summary),
    }


def _around(run: Run, finding: Finding) -> list[dict[str, Any]]:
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
    shown = sorted(list(found)[:_AROUND], key=lambda node: node.index)
    return [
        {
            "node": printable(node.name),
            "blamed": node.name in finding.nodes,
            "reads": [shown.index(each) for each in before(node) if each in shown],
        }
        for node in shown
    ]
