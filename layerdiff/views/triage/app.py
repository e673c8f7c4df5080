"""The layers of a saved run beside one node's detail, and the keys that walk them."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from rich.console import Console
from rich.text import Text
from textual import events, work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll
from textual.timer import Timer
from textual.widgets import Input, Static
from textual.worker import get_current_worker

from layerdiff.core.text import count, listing, printable
from layerdiff.runs.detail import examine
from layerdiff.runs.run import Run
from layerdiff.views import detail
from layerdiff.views.screen import Screen, style_of
from layerdiff.views.triage.layers import Layers

BROWSING_KEYS = (
    ("n", "next finding"), ("p", "producer"), ("c", "consumer"), ("b", "back"), ("/", "search"), ("s", "sort"),
    ("[ ]", "sample"), ("t", "tolerance"),
)  # fmt: skip
LEAVING_KEYS = (("tab", "scroll detail"), ("q", "quit"))
_ORDERS = {"graph order": None, "own error": "own_error", "total error": "rel_l2", "max abs": "max_abs"}
_SIDE_BY_SIDE = 130  # columns


class Browser(App[None]):
    """Only looks at the run. `legend` lists the keys, with those that a subclass adds."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #verdict { max-height: 2; }
    #status { height: 1; background: $panel; }
    #panes { height: 1fr; }
    #panes.wide { layout: horizontal; }
    Layers { height: 2fr; overflow-x: hidden; scrollbar-size-vertical: 1; }
    #scroll { height: 3fr; border-top: solid $panel; scrollbar-size-vertical: 1; }
    .wide Layers { width: 1fr; height: 1fr; }
    .wide #scroll { width: 1fr; height: 1fr; border-top: none; border-left: solid $panel; padding-left: 1; }
    #scroll:focus { background: $boost; }
    Input, Input:focus { display: none; height: 1; border: none; padding: 0; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q", "quit"),
        ("n", "finding"),
        ("p", "neighbour(True)"),
        ("c", "neighbour(False)"),
        ("b", "retrace"),
        ("s", "sort"),
        ("slash", "ask('search')"),
        ("t", "ask('tolerance')"),
        ("left_square_bracket", "sample(-1)"),
        ("right_square_bracket", "sample(1)"),
        Binding("escape", "clear", priority=True),
    ]

    def __init__(self, run: Run, legend: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.legend = legend
        report = run.report
        self.saved, self.table = run, Layers({name for finding in report.findings for name in finding.nodes})
        self.table.outside = {row.tensor for row in report.layers if row.outside}
        self.tolerance = report.tolerance.atol, report.tolerance.rtol
        self.sample = report.findings[0].sample if report.findings else run.samples[0]
        self.order, self.words, self.asking = "graph order", "", ""
        self.trail: list[str] = []
        self.visits: dict[tuple[str, bool], int] = {}
        self.pending: Timer | None = None

    def compose(self) -> ComposeResult:
        report = self.saved.report
        verdict = report.verdict.upper(), style_of(report)
        yield Static(Text.assemble(verdict, printable(f"  {report.model}: {report.summary}")), id="verdict")
        with Container(id="panes"):
            yield self.table
            with VerticalScroll(id="scroll"):
                yield Static(id="detail")
        yield Static(id="status")
        yield Input()
        keys = [Text.assemble((key, "bold"), f" {label}") for key, label in self.legend]
        yield Static(Text("\n").join(Text("  ").join(line) for line in (keys[:6], keys[6:])))

    def on_mount(self) -> None:
        self.table.focus()
        self.refill(self.saved.locate(None) if self.saved.report.layers else None)

    def on_resize(self, event: events.Resize) -> None:
        self.query_one("#panes").set_class(event.size.width >= _SIDE_BY_SIDE, "wide")
        self.table.go(self.table.cursor)

    def say(self, message: str = "") -> None:
        atol, rtol = self.tolerance
        rows = count(len(self.table.rows), "layer") + (f' with "{self.words}"' if self.words else "")
        samples = self.saved.samples
        held = f"0 to {samples[-1]}" if len(samples) == samples[-1] + 1 else f"of {listing(map(str, samples), 8)}"
        state = f"{rows} by {self.order} · sample {self.sample} ({held}) · ! outside {atol:g}, {rtol:g}"
        self.query_one("#status", Static).update(Text(printable(message or state), no_wrap=True, overflow="ellipsis"))

    def refill(self, tensor: str | None) -> None:
        rows = [
            row
            for row in self.saved.report.layers
            if self.words.lower() in f"{row.node}\n{row.op}\n{row.tensor}\n{row.module or ''}".lower()
        ]
        if key := _ORDERS[self.order]:
            rows.sort(key=lambda row: -math.inf if math.isnan(value := getattr(row, key) or 0) else -value)
        self.table.fill(rows, tensor)
        self.say()

    def on_layers_moved(self) -> None:
        if self.pending:  # while a key is held down, no node is replayed
            self.pending.stop()
        self.pending = self.set_timer(0.05, lambda: self.describe(self.query_one("#detail").size.width))

    @work(thread=True, exclusive=True, group="detail")
    def describe(self, width: int) -> None:
        console = Console(
            file=io.StringIO(),
            width=max(width - 1, 30),
            force_terminal=True,
            markup=False,
            highlight=False,
            emoji=False,
        )
        with console.capture() as capture:
            if row := self.table.current:
                detail.show(Screen(console), examine(self.saved, row.tensor, self.sample))
            else:
                Screen(console).answer(self.saved.report)
        self.unless_cancelled(lambda: self.query_one("#detail", Static).update(Text.from_ansi(capture.get())))

    def unless_cancelled(self, change: Callable[[], object]) -> None:
        if not get_current_worker().is_cancelled:
            self.call_from_thread(change)

    def jump(self, tensors: Iterable[str], otherwise: str) -> None:
        if (tensor := next(iter(tensors), None)) is None:
            self.say(otherwise)
            return
        self.trail += [self.table.current.tensor] if self.table.current else []
        self.words = ""
        self.refill(tensor)

    def action_finding(self) -> None:
        layers, row = self.saved.report.layers, self.table.current
        after = next((index + 1 for index, each in enumerate(layers) if each is row), 0)
        blamed = (each.tensor for each in layers[after:] + layers[:after] if each.node in self.table.blamed)
        self.jump(blamed, "No finding names a layer.")

    def action_neighbour(self, upwards: bool) -> None:
        """The worst one first. Back here, the same key takes the next."""
        if row := self.table.current:
            found = self.saved.neighbours(row.tensor, upwards=upwards)
            visit = self.visits[row.tensor, upwards] = self.visits.get((row.tensor, upwards), -1) + 1
            role = "producer" if upwards else "consumer"
            self.jump(found[visit % len(found) :] if found else (), f"It has no observed {role}.")
            if len(found) > 1:
                self.say(f"{role} {visit % len(found) + 1} of {len(found)}; b, then {role[0]} again, takes the next")

    def action_retrace(self) -> None:
        if self.trail:
            self.words = ""
            self.refill(self.trail.pop())

    def action_sort(self) -> None:
        orders = list(_ORDERS)
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        row = self.table.current
        self.refill(row.tensor if row and _ORDERS[self.order] is None else None)

    def action_sample(self, step: int) -> None:
        samples = self.saved.samples
        self.sample = samples[(samples.index(self.sample) + step) % len(samples)]
        self.table.go(self.table.cursor)
        self.say()

    def action_ask(self, what: str) -> None:
        field, self.asking = self.query_one(Input), what
        field.placeholder = "Part of a name or an operator" if what == "search" else "atol and rtol, as 1e-3 1e-2"
        field.value, field.display = "", True
        field.focus()

    def action_clear(self) -> None:
        self.asking, self.words, self.query_one(Input).display = "", "", False
        self.table.focus()
        self.refill(self.table.tensor)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.asking == "search":
            self.words = event.value
            self.refill(self.table.tensor)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        asked, self.asking, event.input.display = self.asking, "", False
        self.table.focus()
        if asked == "tolerance":
            try:
                numbers = [float(word) for word in event.value.replace(",", " ").split()]
            except ValueError:
                numbers = []
            if 1 <= len(numbers) <= 2 and all(0 <= number < math.inf for number in numbers):
                self.say("Comparing again")
                self.compare_again(numbers[0], numbers[-1])
            else:
                self.say("Give one or two numbers, 0 or more.")

    @work(thread=True, exclusive=True, group="tolerance")
    def compare_again(self, atol: float, rtol: float) -> None:
        worker = get_current_worker()
        rows = itertools.takewhile(lambda _: not worker.is_cancelled, self.saved.report.layers)
        outside = [row for row in rows if self.saved.is_outside(row, atol, rtol)]

        def adopt() -> None:
            self.tolerance, self.table.outside = (atol, rtol), {row.tensor for row in outside}
            self.table.refresh()
            first = f', first "{outside[0].node}"' if outside else ""
            self.say(f"{count(len(outside), 'layer')} outside --atol {atol:g} --rtol {rtol:g}{first}")

        self.unless_cancelled(adopt)
