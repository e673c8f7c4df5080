"""A model by block: each one's figures, and their table on a screen."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, pairwise

from layerdiff.core.blocks import OTHERS, sections_of, shared_start, span_of, without_numbers
from layerdiff.core.report import Report
from layerdiff.core.text import count, figure
from layerdiff.views.names import parts_of
from layerdiff.views.nodes import blamed, cost_of, flagged
from layerdiff.views.screen import Screen

DEEP = 40  # rows; fewer are taken in without a summary
_MERGED_WITH_CARE = 100  # sections; that takes the square of their number, so more are first joined evenly
_WORTH_A_LINE = 0.5  # of the costliest block's cost, for the nodes between the blocks


@dataclass(frozen=True)
class Figures:
    """Of some rows together. `error` is the total of the last one that has a telling error."""

    nodes: int
    error: float | None
    cost: float | None
    estimated: bool
    findings: int


def _largest_seen(report: Report) -> float:
    results = [row for row in report.outputs if not row.state] or report.outputs
    errors = [error for row in results for error in (row.rel_l2, row.marked_rel_l2) if error is not None]
    errors += [report.worst.error] if report.worst else []
    return max(errors) if errors and all(map(math.isfinite, errors)) else math.inf


def together(report: Report, costs: Sequence[float]) -> float:
    """Costs add in squares. Large ones overlap, so adding never takes them past what the outputs were seen to have.

    One alone may be past that: a fault that both sides share is weighed against the right value.
    """
    return min(math.hypot(*costs), max([_largest_seen(report), *costs]))


class Summary:
    """Gives the figures of any block of one report."""

    def __init__(self, report: Report) -> None:
        self._report, self._blamed = report, blamed(report)
        self._ends = Counter(finding.nodes[-1] for finding in report.findings if finding.nodes)
        # Nodes that were weighed together have one cost, so a block that holds them all has theirs exactly.
        self._groups = Counter(row.cost for row in report.layers if row.cost_estimated)

    def of(self, positions: Sequence[int]) -> Figures:
        rows = [self._report.layers[at] for at in positions]
        costs = [row.cost for row in rows if row.cost is not None]
        groups = Counter(row.cost for row in rows if row.cost_estimated)
        is_cut = any(self._report.quantizers or number < self._groups[cost] for cost, number in groups.items())
        errors = [row.rel_l2 for row in rows if row.rel_l2 is not None and not row.harmless]
        nodes = {row.node for row in rows}
        is_known = any(costs) or len(costs) == len(rows)
        return Figures(
            nodes=len(nodes),
            error=next(filter(None, reversed(errors)), 0.0 if errors else None),
            cost=together(self._report, costs) if is_known else None,
            estimated=is_cut,
            findings=sum(self._ends[name] for name in nodes) or int(not nodes.isdisjoint(self._blamed)),
        )


def titled_sections(report: Report) -> list[tuple[str, list[int]]]:
    """Each with its rows, and without the start that all paths share."""
    sections = sections_of(report.layers)
    paths = [parts_of(block.path)[:-1] for block in sections if block.path]
    shared = "".join(shared_start(paths))
    return [(block.path.removeprefix(shared) or block.name, block.rows) for block in sections]


@dataclass(frozen=True)
class _Run:
    """Neighbouring sections that share a line."""

    titles: Sequence[str]
    rows: Sequence[int]
    is_by_depth: bool = False

    @cached_property
    def pattern(self) -> str:
        return without_numbers(self.titles[0])

    @cached_property
    def is_series(self) -> bool:
        return len({without_numbers(each) for each in self.titles}) == 1

    @property
    def title(self) -> str:
        first, last = self.titles[0], self.titles[-1]
        if len(self.titles) == 1:
            return first
        if self.is_by_depth:
            return span_of(self.rows)
        stem = first.rstrip("0123456789")
        if self.is_series and last.startswith(stem):
            return f"{first} to {last.removeprefix(stem)}"
        shared = len(shared_start([parts_of(first)[:-1], parts_of(last)[:-1]]))
        return f"{''.join(parts_of(first)[: shared + 1]).rstrip('.')} to {parts_of(last)[shared].rstrip('.')}"


class Table:
    """The sections of one report, in as many lines as there is room for."""

    def __init__(self, report: Report) -> None:
        self._summary, sections = Summary(report), titled_sections(report)
        figures = {title: self._summary.of(rows) for title, rows in sections}
        self._has_findings = {title: bool(each.findings) for title, each in figures.items()}
        self._runs = self._few([each for each in sections if each[0] != OTHERS])
        self._merges = {len(self._runs): self._runs}  # by their length; a shorter one goes on from the nearest
        dearest = max(each.cost or 0 for title, each in figures.items() if title != OTHERS)
        between = figures.get(OTHERS)
        matters = between is not None and (between.findings or (between.cost or 0) > dearest * _WORTH_A_LINE)
        self._between = [_Run([title], rows) for title, rows in sections if title == OTHERS and matters]

    def _few(self, sections: Sequence[tuple[str, list[int]]]) -> list[_Run]:
        length, runs = math.ceil(len(sections) / _MERGED_WITH_CARE), []
        for _, alike in groupby(sections, key=lambda each: self._has_findings[each[0]]):
            neighbours = list(alike)
            for start in range(0, len(neighbours), length):
                titles, rows = zip(*neighbours[start : start + length], strict=True)
                runs.append(_Run(titles, sorted(chain(*rows)), titles[0] == span_of(rows[0])))
        return runs

    def _merged(self, most: int) -> list[_Run]:
        """Neighbours join until they fit: first a series, then those of one module, and last across a finding."""

        def reluctance(pair: tuple[_Run, _Run]) -> tuple[bool, bool, int, int]:
            first, second = pair
            is_mixed = self._has_findings[first.titles[0]] != self._has_findings[second.titles[0]]
            is_alike = first.is_series and second.is_series and first.pattern == second.pattern
            shared = 0 if is_alike else len(shared_start([parts_of(first.titles[0]), parts_of(second.titles[-1])]))
            return is_mixed, not is_alike, -shared, len(first.rows) + len(second.rows)

        runs = list(self._merges[min(each for each in self._merges if each >= min(most, len(self._runs)))])
        while len(runs) > most:
            at, (first, second) = min(enumerate(pairwise(runs)), key=lambda each: reluctance(each[1]))
            rows = sorted([*first.rows, *second.rows])
            runs[at : at + 2] = [_Run([*first.titles, *second.titles], rows, first.is_by_depth)]
        self._merges[len(runs)] = runs
        return runs

    def show(self, screen: Screen, most: int) -> None:
        runs = [*self._merged(most - len(self._between)), *self._between]
        figures = [self._summary.of(run.rows) for run in runs]
        heads = ["nodes", "error after"]
        if any(each.cost for each in figures):
            heads.append("cost")
        rows = []
        for run, each in zip(runs, figures, strict=True):
            error = "-" if run in self._between else figure(each.error)
            cells = [f"{each.nodes:,}", error, cost_of(each.cost, each.estimated)][: len(heads)]
            found = count(each.findings, "finding") if each.findings else ""
            rows.append(([flagged(run.title, bool(found)), *cells, found], "red" if found else ""))
        screen.table(["  block", *heads, ""], rows)
