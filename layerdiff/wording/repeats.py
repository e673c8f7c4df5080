"""One finding for a pattern that repeats from layer to layer. A report keeps each; this is for the eye."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.blocks import path_of, patterns_of, shared_start, without_numbers
from layerdiff.core.report import Finding, Layer
from layerdiff.core.text import count, quoted
from layerdiff.core.vocabulary import Cause

_A_PATTERN = 3  # findings; two fit on a screen in full
_VERBS = {Cause.OVERFLOW: "overflows", Cause.UNDERFLOW: "underflows", Cause.FAULT: "is wrong"}
_NORM = re.compile(r"norm|(?<![a-z])ln(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Repeat:
    """Findings that are alike, or one by itself. `rows` are those of their nodes, where the report has them all."""

    findings: Sequence[Finding]
    rows: Sequence[Layer] = ()

    @property
    def example(self) -> Finding:
        return self.findings[0]

    @property
    def message(self) -> str:
        if len(self.findings) == 1:
            return self.example.message
        names = [each.nodes[-1] for each in self.findings]
        patterns = patterns_of(names)
        named = patterns if len(patterns) < len(names) and all("/" in each or "." in each for each in names) else names
        verb = _VERBS.get(self.example.cause, "has this finding")
        return f"{self._subject} {verb} {self._extent}: {quoted(named, 2)}. The first: {self.example.message}"

    @property
    def _subject(self) -> str:
        if not self.rows:
            return "A node of one kind"
        is_norms = all(_NORM.search(row.module or row.node) for row in self.rows)
        return "The norm's square" if is_norms and self.rows[0].op == "Pow" else f"The same kind of {self.rows[0].op}"

    @property
    def _extent(self) -> str:
        """A layer is the first numbered block in which the nodes' paths part."""
        paths = [path_of(row) for row in self.rows]
        depth = len(shared_start(paths))
        layers = {tuple(path[: depth + 1]) for path in paths}
        if not paths or not all(len(layer) > depth and layer[-1][-1].isdigit() for layer in layers):
            return f"in {count(len(self.findings), 'place')}"
        times = "" if len(layers) == len(self.findings) else f"{len(self.findings)} times, "
        return f"{times}in {count(len(layers), 'layer')}"


def repeats_among(findings: Sequence[Finding], layers: Sequence[Layer]) -> list[Repeat]:
    """In the order of their first findings."""
    rows = {row.node: row for row in layers}
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        groups.setdefault(_kind(finding, rows) or number, []).append(finding)
    repeats = []
    for group in groups.values():
        if len(group) < _A_PATTERN:
            repeats += [Repeat([each]) for each in group]
        else:
            repeats.append(Repeat(group, [rows[each.nodes[-1]] for each in group if each.nodes[-1] in rows]))
    order = {id(finding): number for number, finding in enumerate(findings)}
    return sorted(repeats, key=lambda each: order[id(each.example)])


def _kind(finding: Finding, rows: dict[str, Layer]) -> object:
    """A value that is too large for one layer is so for the next. Other causes must also be in the same place."""
    if not finding.nodes:
        return None
    row = rows.get(finding.nodes[-1])
    is_range = finding.cause in (Cause.OVERFLOW, Cause.UNDERFLOW)
    if not is_range and row is None:
        return None
    place = None if is_range or row is None else without_numbers(row.module or row.node)
    return finding.cause, finding.side, row and row.op, place, finding.as_if, tuple(finding.commands)
