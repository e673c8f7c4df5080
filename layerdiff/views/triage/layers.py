"""The list of layers. It draws only the lines in view, so its length costs nothing."""

from collections.abc import Container
from typing import ClassVar

from rich.cells import set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from layerdiff.core.report import Layer
from layerdiff.core.text import figure, printable
from layerdiff.views.screen import shortened

_FIGURES = 36  # the width of all but the name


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
        self.rows: list[Layer] = []

    @property
    def current(self) -> Layer | None:
        return self.rows[self.cursor] if self.rows else None

    @property
    def tensor(self) -> str | None:
        return self.current.tensor if self.current else None

    def fill(self, rows: list[Layer], tensor: str | None) -> None:
        self.rows, self.virtual_size = rows, Size(0, len(rows) + 1)
        self.go(next((index for index, row in enumerate(rows) if row.tensor == tensor), 0))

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
            mark, cells, style = "", ("node", "op", "rel L2", "own", "in"), Style(dim=True)
        elif index < len(self.rows):
            row = self.rows[index]
            mark = "✗" if row.node in self.blamed else "!" if row.tensor in self.outside else ""
            cells = row.node, row.op, figure(row.rel_l2), figure(row.own_error), (row.arithmetic or "-").upper()
            style = Style(color="bright_red" if mark == "✗" else None, reverse=index == self.cursor)
        else:
            return Strip.blank(width, self.rich_style)
        widths = max(width - _FIGURES, 8), 10, 7, 7, 5
        text = " ".join(
            set_cell_size(shortened(printable(cell), room), room) for cell, room in zip(cells, widths, strict=True)
        )
        return Strip([Segment(set_cell_size(f"{mark:<2}{text}", width), self.rich_style + style)], width)
