"""The pieces that every terminal view is built from. Text from a model is never read as markup."""

import copy
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from layerdiff.core.report import Answer, Finding
from layerdiff.core.text import count, printable
from layerdiff.views.names import fitted, tail
from layerdiff.views.room import EVERYTHING, USUAL, Room
from layerdiff.wording.repeats import Repeat, repeats_among

_STYLES = {0: "bold green", 1: "bold red", 3: "bold red", 4: "bold yellow"}  # by exit code
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII = str.maketrans(
    {"·": "|", "…": "~", "✗": "x", "✓": "+", "±": "+-", **dict(zip(_BLOCKS, "_.-:=+*#", strict=True))}
)
_QUOTED = r'`[^`]*`|"[^"]*"'
_NARROWEST = 20  # columns of text beside a label

Row = tuple[Sequence[str], str]  # its cells and its style. In a row with fewer cells than heads, the last runs on


class Screen:
    """A console of at most 120 columns. All text passes through `text`, so no name can steer the terminal.

    `height` counts the lines so far, as a terminal of that width shows them.
    """

    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(markup=False, highlight=False, emoji=False)
        self.width = min(self.console.width, 120)
        self.height = 0
        self._unicode = "utf" in self.console.encoding.lower()
        self._prints = True

    def draft(self) -> "Screen":
        """One like it that only counts its lines."""
        other = copy.copy(self)
        other.height, other._prints = 0, False
        return other

    def text(self, content: str, style: str = "") -> Text:
        content = printable(content)
        if not self._unicode:
            encoding = self.console.encoding
            content = content.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
        return Text(content, style)

    def _put(self, text: Text) -> None:
        self.height += max(math.ceil(text.cell_len / self.console.width), 1)
        if self._prints:
            self.console.print(text, soft_wrap=True)

    def line(self, content: str = "", style: str = "") -> None:
        """One line however long, so that it can be copied."""
        self._put(self.text(content, style))

    def paragraph(
        self,
        content: str,
        label: str = "",
        style: str = "",
        indent: int | None = None,
        *,
        commands: Sequence[str] = (),
        quiet: bool = False,
    ) -> None:
        """Wrapped under a hanging label. No line breaks inside a name or a command; a long one starts further left."""
        if indent is None:
            indent = len(label) + 2 if label else 0
        room = max(self.width - indent, _NARROWEST)
        for number, line in enumerate(_wrapped(printable(content), room, commands, self.width)):
            head = label.ljust(indent) if number == 0 and label else " " * min(indent, self.width - cell_len(line))
            if head.strip() and cell_len(line) > room:
                self.line(label, style)
                head = " " * (self.width - cell_len(line))
            self._put(Text.assemble(self.text(head, style), self.text(line, "dim" if quiet else "")))

    def table(self, heads: Sequence[str], rows: Iterable[Row], *, whole_names: bool = False) -> None:
        """The first column gives way when the width is short, and no other. A name that cannot gets its own line.

        What stands within the indent of that column's head, such as a mark, is no part of the name.
        """
        lines = [([printable(cell) for cell in row], style) for row, style in ((heads, "dim"), *rows)]
        whole = [row if len(row) == len(heads) else row[:-1] for row, _ in lines]
        widths = [max(cell_len(row[at]) for row in whole if at < len(row)) for at in range(len(heads))]
        room = sys.maxsize if whole_names else max(self.room_for_names(heads, whole), cell_len(heads[0]))
        indent = len(heads[0]) - len(heads[0].lstrip())
        firsts = [_in_room(cells[0], indent, room) for cells, _ in lines]
        widths[0] = max(cell_len(each or "") for each in firsts)
        for first, (cells, style) in zip(firsts, lines, strict=True):
            if first is None:
                self.line(cells[0][:indent] + tail(cells[0][indent:], self.width - indent), style)
            cells[0] = first or ""
            padded = [set_cell_size(cell, width) for cell, width in zip(cells[:-1], widths, strict=False)]
            self.line("  ".join([*padded, cells[-1]]).rstrip(), style)

    def room_for_names(self, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
        """The width that the other columns leave to the first."""
        others = range(1, len(heads))
        return self.width - sum(2 + max(cell_len(row[at]) for row in (heads, *rows) if at < len(row)) for at in others)

    def findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._finding(Repeat([finding]))

    def _finding(self, repeat: Repeat) -> None:
        finding = repeat.example
        self.line(finding.cause, "bold red")
        self.paragraph(repeat.message, indent=2)
        self.paragraph(finding.advice, "  Next:", "bold", indent=8, commands=finding.commands)
        self.line()

    def answer(self, report: Answer, everything: bool = False) -> None:
        self.answer_in(EVERYTHING if everything else USUAL, report)

    def answer_in(self, room: Room, report: Answer, repeats: Sequence[Repeat] | None = None) -> None:
        """Notes, findings, and last the verdict, where the eye lands."""
        for note in report.notes[: room.notes]:
            self.paragraph(note, "note", "dim")
        if (others := len(report.notes) - room.notes) > 0:
            self.line(
                f"{'' if room.notes else 'note':<6}… {count(others, 'more note' if room.notes else 'note')} (--all)"
            )
        if report.notes:
            self.line()
        if room.everything:
            repeats = [Repeat([each]) for each in report.findings]
        elif repeats is None:
            repeats = repeats_among(report.findings, ())
        for repeat in repeats[: room.findings]:
            self._finding(repeat)
        if others := sum(len(each.findings) for each in repeats[room.findings :]):
            self.line(f"… {count(others, 'more finding')} (--all)")
            self.line()
        self.paragraph(report.summary, report.verdict.upper(), style_of(report))


def _in_room(cell: str, indent: int, room: int) -> str | None:
    short = fitted(cell[indent:], room - indent)
    return None if short is None else cell[:indent] + short


def _wrapped(content: str, room: int, commands: Sequence[str], widest: int) -> Iterator[str]:
    """A command is known by its text, since a name in it may hold quotes of any kind.

    One that fills a line gets that line bare, so that the whole line can be pasted.
    """
    known = [re.escape(f"`{each}`") for each in commands]
    line = ""
    for word in re.findall(rf"(?:{'|'.join([*known, _QUOTED])}|\S)+", content):
        if cell_len(word) > room // 2 and (bare := word.removesuffix(".")[1:-1]) in commands:
            yield from filter(None, [line, bare])
            line = ""
            continue
        is_path = word.startswith('"') and " " not in word
        if is_path and cell_len(word) > widest and (short := fitted(word[1:], room - 1)):
            word = f'"{short}'
        if line and cell_len(line) + 1 + cell_len(word) > room:
            yield line
            line = ""
        line = f"{line} {word}" if line else word
    if line:
        yield line


def style_of(report: Answer) -> str:
    return _STYLES[report.exit_code]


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
