"""The pieces that every terminal view is built from. Text from a model is never read as markup."""

import math
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from layerdiff.core.report import Answer, Finding
from layerdiff.core.text import count, printable, quoted
from layerdiff.core.vocabulary import Cause

_STYLES = {0: "bold green", 1: "bold red", 3: "bold red", 4: "bold yellow"}  # by exit code
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII = str.maketrans(
    {"▶": ">", "·": "|", "…": "~", "✗": "x", "✓": "+", "±": "+-", **dict(zip(_BLOCKS, "_.-:=+*#", strict=True))}
)
_GLUE = "\ue000"  # stands for a space that a line must not break at
_FEW_FINDINGS = 3  # so many fit on the screen in full
_MOST_FINDINGS = 5
_MOST_NOTES = 8


class Screen:
    """A console of at most 120 columns. All text passes through `text`, so no name can steer the terminal."""

    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(markup=False, highlight=False, emoji=False)
        self.width = min(self.console.width, 120)
        self._unicode = "utf" in self.console.encoding.lower()

    def text(self, content: str, style: str = "") -> Text:
        content = printable(content)
        if not self._unicode:
            encoding = self.console.encoding
            content = content.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
        return Text(content, style)

    def line(self, content: str = "", style: str = "") -> None:
        """One line however long, so that it can be copied."""
        self.console.print(self.text(content, style), soft_wrap=True)

    def paragraph(self, content: str, label: str = "", style: str = "", indent: int | None = None) -> None:
        """Wrapped under a hanging label. Names and commands stay whole."""
        if indent is None:
            indent = len(label) + 2 if label else 0
        glued = re.sub(r'`[^`]*`|"[^"]*"', lambda match: match[0].replace(" ", _GLUE), printable(content))
        lines = textwrap.wrap(glued, max(self.width - indent, 20), break_long_words=False, break_on_hyphens=False)
        for number, text in enumerate(lines):
            head = self.text((label if number == 0 else "").ljust(indent), style)
            self.console.print(Text.assemble(head, self.text(text.replace(_GLUE, " "))), soft_wrap=True)

    def table(self, heads: Sequence[str], rows: Iterable[tuple[Sequence[str], str]], names: int = 0) -> None:
        """Rows with their styles. Column `names` gives way, in the middle of each name, when the width is short.

        What stands within the indent of that column's head, such as a mark, is no part of the name.
        """
        cells = [([printable(cell) for cell in row], style) for row, style in rows]
        widths = [
            max(cell_len(row[column]) for row in (heads, *(row for row, _ in cells))) for column in range(len(heads))
        ]
        room = max(self.width - sum(widths) + widths[names] - 2 * (len(heads) - 1), 12)
        table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
        for head in heads:
            table.add_column(self.text(head), no_wrap=True, overflow="crop")
        for row, style in cells:
            lead = row[names][: len(heads[names]) - len(heads[names].lstrip())]
            row[names] = lead + shortened(row[names].removeprefix(lead), room - len(lead))
            table.add_row(*map(self.text, row), style=style)
        self.console.print(table)

    def findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._finding(finding)

    def _finding(self, finding: Finding, alike: Sequence[Finding] = ()) -> None:
        self.line(finding.cause, "bold red")
        self.paragraph(finding.message, indent=2)
        if alike:
            nodes = quoted((each.nodes[-1] for each in alike), 2)
            self.paragraph(f"{count(len(alike), 'more finding')} like it (--all): {nodes}.", indent=2)
        self.paragraph(finding.advice, "  Next:", "bold", indent=8)
        self.line()

    def answer(self, report: Answer, everything: bool = False) -> None:
        """Notes, findings, and last the verdict, where the eye lands."""
        for note in report.notes if everything else report.notes[:_MOST_NOTES]:
            self.paragraph(note, "note", "dim")
        if len(report.notes) > _MOST_NOTES and not everything:
            self.paragraph(f"and {len(report.notes) - _MOST_NOTES} more (--all)", indent=6)
        if report.notes:
            self.line()
        groups = [[each] for each in report.findings] if everything else _alike(report.findings)
        for first, *others in groups if everything else groups[:_MOST_FINDINGS]:
            self._finding(first, others)
        if len(groups) > _MOST_FINDINGS and not everything:
            self.line(f"… {sum(map(len, groups[_MOST_FINDINGS:]))} more findings (--all)")
            self.line()
        self.paragraph(report.summary, report.verdict.upper(), style_of(report))


def _alike(findings: Sequence[Finding]) -> list[list[Finding]]:
    """A value that is too large for one layer is so for each layer after it. Those findings go together."""
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        repeats = finding.cause in (Cause.OVERFLOW, Cause.UNDERFLOW) and finding.nodes and len(findings) > _FEW_FINDINGS
        groups.setdefault((finding.cause, finding.advice) if repeats else number, []).append(finding)
    return list(groups.values())


def style_of(report: Answer) -> str:
    return _STYLES[report.exit_code]


def shortened(name: str, width: int) -> str:
    """Names differ most in their last part, and in their first number."""
    if cell_len(name) <= width:
        return name
    numbered = re.match(r"(.*?)([A-Za-z]{0,8}\W?\d+)", name[: -width // 2])
    if numbered and len(numbered[2]) < width // 2:
        lead = numbered[0] if numbered.end() < width // 2 else f"…{numbered[2]}"
        rest = name[numbered.end() :]
        return lead + (rest if len(lead + rest) <= width else f"…{rest[len(lead) + 1 - width :]}")
    start = (width - 1) // 3
    return f"{name[:start]}…{name[start + 1 - width :]}"


def sparkline(levels: Iterable[float]) -> str:
    """Levels from 0 to 1."""
    return "".join(_BLOCKS[min(int(max(level, 0) * len(_BLOCKS)), len(_BLOCKS) - 1)] for level in levels)


def error_bars(errors: Sequence[float], width: int) -> tuple[str, float]:
    """Each bar is the median of a run of these errors, which are above zero, on a log scale; and the highest's."""
    bars = min(width, len(errors))
    runs = [sorted(errors[bar * len(errors) // bars : (bar + 1) * len(errors) // bars]) for bar in range(bars)]
    logs = [math.log10(run[len(run) // 2]) for run in runs]
    low, high = min(*logs, max(logs) - 1), max(logs)
    return sparkline((each - low) / (high - low) for each in logs), 10**high


def errors() -> Screen:
    return Screen(Console(file=sys.stderr, markup=False, highlight=False, emoji=False))
