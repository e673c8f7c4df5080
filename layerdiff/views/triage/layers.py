"""The list beside the detail. It draws only the lines in view, so its length costs nothing."""

from collections.abc import Container, Sequence
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from layerdiff.core.report import Layer
from layerdiff.core.text import printable
from layerdiff.views.names import tail
from layerdiff.views.triage.listings import Entry

_NARROWEST = 12  # columns for a name


class Layers(ScrollView, can_focus=True):
    """Line 0 holds the column heads, and stays in place."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("up,k", "move(-1)"),
        ("down,j", "move(1)"),
        ("pageup", "page(-1)"),
        ("pagedown", "page(1)"),
        ("home", "move(-1000000000)"),
        ("end", "move(1000000000)"),
    ]

    class Moved(Message):
        """The cursor is on another row, or the same row needs showing again."""

    def __init__(self, blamed: Container[str]) -> None:
        super().__init__()
        self.blamed, self.cursor = blamed, 0
        self.outside: Container[str] = ()
        self.heads: Sequence[str] = ("",)
        self.rows: Sequence[Entry] = []

    @property
    def entry(self) -> Entry | None:
        return self.rows[self.cursor] if self.rows else None

    @property
    def current(self) -> Layer | None:
        return self.entry.layer if self.entry else None

    @property
    def tensor(self) -> str | None:
        return self.current.tensor if self.current else None

    def fill(self, heads: Sequence[str], rows: Sequence[Entry], tensor: str | None) -> None:
        def holds(row: Entry) -> bool:
            return any(layer and layer.tensor == tensor for layer in (row.layer, *row.members))

        self.heads, self.rows, self.virtual_size = heads, rows, Size(0, len(rows) + 1)
        self.go(next((index for index, row in enumerate(rows) if holds(row)), 0))

    def go(self, index: int) -> None:
        self.cursor = max(min(index, len(self.rows) - 1), 0)
        self.call_after_refresh(self.scroll_to_region, Region(0, self.cursor, 1, 2), animate=False)
        self.refresh()
        self.post_message(self.Moved())

    def action_move(self, lines: int) -> None:
        self.go(self.cursor + lines)

    def action_page(self, pages: int) -> None:
        self.go(self.cursor + pages * (self.size.height - 1))

    def on_click(self, event: events.Click) -> None:
        if event.y:
            self.go(self.scroll_offset.y + event.y - 1)

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y - 1, self.scrollable_content_region.width
        if y == 0:
            mark, cells, style = "", self.heads, Style(dim=True)
        elif index < len(self.rows):
            mark, cells = self._mark(self.rows[index].layer), self.rows[index].cells
            style = Style(color="bright_red" if mark == "✗" else None, reverse=index == self.cursor)
        else:
            return Strip.blank(width, self.rich_style)
        widths = self._widths()
        room = max(width - 2 - sum(widths) - len(widths), _NARROWEST)
        texts = [tail(printable(cells[0]), room), *map(printable, cells[1:])]
        text = " ".join(set_cell_size(cell, size) for cell, size in zip(texts, (room, *widths), strict=True))
        return Strip([Segment(set_cell_size(f"{mark:<2}{text}", width), self.rich_style + style)], width)

    def _mark(self, layer: Layer | None) -> str:
        if layer is None or layer.harmless:
            return ""
        return "✗" if layer.node in self.blamed else "!" if layer.tensor in self.outside else ""

    def _widths(self) -> list[int]:
        """Of all but the name, for the lines in view, so that one long operator does not narrow every name."""
        in_view = self.rows[self.scroll_offset.y : self.scroll_offset.y + self.size.height]
        lines = [self.heads, *(row.cells for row in in_view)]
        return [max(cell_len(printable(line[at])) for line in lines) for at in range(1, len(self.heads))]
