"""The screen of `run` and `bisect`."""

from collections.abc import Sequence

from layerdiff.core.report import Report, Reproducer
from layerdiff.core.text import change_folder, count
from layerdiff.views import blocks, generation, nodes, outputs, quantizers
from layerdiff.views.names import Names
from layerdiff.views.room import EVERYTHING, LINES, Room, most_that_fits
from layerdiff.views.screen import Screen
from layerdiff.wording.repeats import repeats_among

_LABEL = 11  # columns
_RANKED = 5  # quantizers; with room for fewer, their ranking needs it more than the blocks do
_SHORT_NAME = 32  # characters, which leave the rest of a sentence on the line


def show(screen: Screen, report: Report, everything: bool = False) -> None:
    """As much as fits in `LINES`, with those that the screen has already."""
    view = _View(report)

    def fits(room: Room) -> bool:
        view.draw(draft := screen.draft(), room)
        return screen.height + draft.height <= LINES

    view.draw(screen, EVERYTHING if everything else most_that_fits(fits))


def sides_of(report: Report) -> list[tuple[str, str]]:
    """Each role, with the file and the runtime that have it."""
    return [
        ("candidate", f"{report.candidate_model or report.model} · {report.candidate.title}"),
        (
            "reference",
            f"{report.model} · {report.reference.title}" if report.candidate_model else report.reference.title,
        ),
    ]


def reproducer_of(files: Reproducer) -> tuple[str, str]:
    """A sentence, and the command that it leads to."""
    what = "A reproducer" if files.verified else "An extract, not seen to fail on its own,"
    far = files.interpreter
    there = f". Its command is for Python {far.python} on {far.host}" if far else ""
    sentence = f"{what} of {count(len(files.nodes), 'node')} is in {files.path}{there}:"
    return sentence, f"{change_folder(files.path)} && {files.command}"


def unobserved_of(report: Report) -> Sequence[str]:
    """Constants and shapes are never asked of a compiler, so they are not missed."""
    return report.unobserved if report.unobserved_activations is None else report.unobserved_activations


class _View:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._names = Names(row.node for row in report.layers)
        self._repeats = repeats_among(report.findings, report.layers)
        has_structure = len(report.layers) >= blocks.DEEP and any(row.rel_l2 or row.cost for row in report.layers)
        self._blocks = blocks.Table(report) if has_structure else None

    def draw(self, screen: Screen, room: Room) -> None:
        report = self._report
        self._header(screen, room)
        self._steps(screen, room)
        # Where only the unmarked model is wrong, the layers would point at innocent nodes.
        if report.layers and (room.everything or not nodes.hides_when_marked(report)):
            self._layers(screen, room)
        if report.quantizers:
            self._quantizers(screen, room)
        if report.outputs:
            outputs.show(screen, report, room)
        if report.generation:
            generation.show(screen, report.generation, brief=room.extras < Room.extras)
        if report.reproducer:
            sentence, command = reproducer_of(report.reproducer)
            screen.paragraph(sentence)
            screen.line(f"  {command}")
            screen.line()
        screen.answer_in(room, report, self._repeats)

    def _header(self, screen: Screen, room: Room) -> None:
        report = self._report
        (candidate, ours), (reference, theirs) = sides_of(report)
        screen.paragraph(ours, candidate, "dim", _LABEL)
        screen.paragraph(f"{theirs} · {outputs.size_of(report)}", reference, "dim", _LABEL)
        others = len(report.setup[room.setup :])
        screen.paragraph(" ".join(report.setup[: room.setup]) + (f" … {others} more (--all)" if others else ""))
        screen.line()

    def _steps(self, screen: Screen, room: Room) -> None:
        """The last ones, since each narrows down what those before it found."""
        report = self._report
        skipped = max(len(report.steps) - room.steps, 0)
        for number, step in enumerate(report.steps[skipped:], skipped + 1):
            screen.paragraph(step, f"{number:>2}.", "dim")
        if report.command == "bisect":
            earlier = f", and {count(skipped, 'earlier step')} (--all)" if skipped else ""
            screen.line(f"     {count(report.builds, 'build')}{earlier}", "dim")
            screen.line()

    def _layers(self, screen: Screen, room: Room) -> None:
        report, is_deep = self._report, len(self._report.layers) >= blocks.DEEP
        rows = report.layers if room.everything else nodes.chosen(report, room.nodes, beside_blocks=is_deep)
        has_blocks = bool(self._blocks and room.blocks and (not report.quantizers or room.quantizers >= _RANKED))
        if self._blocks and has_blocks:
            self._blocks.show(screen, room.blocks)
        if has_blocks and rows:
            screen.line()
        if room.everything:
            nodes.show_all(screen, report)
        elif rows:
            nodes.show(screen, report, rows, self._names)
        nodes.show_depth(screen, report.layers, len(rows))
        if room.extras and (rows or has_blocks):
            screen.paragraph(_terms(bool(rows), any(row.cost for row in report.layers)), indent=2, quiet=True)
        first = report.first_divergence
        if first and (room.extras >= Room.extras or not report.findings):
            name = first.node if room.everything or len(first.node) <= _SHORT_NAME else self._names.short(first.node)
            screen.paragraph(str(nodes.first_outside(report, name)), indent=2)
        self._unseen(screen, room)
        screen.line()

    def _quantizers(self, screen: Screen, room: Room) -> None:
        if room.everything:
            quantizers.show_all(screen, self._report)
        else:
            quantizers.show(screen, self._report, room.quantizers)
        screen.line()

    def _unseen(self, screen: Screen, room: Room) -> None:
        for provider, names in self._report.handed_over.items() if room.everything else ():
            screen.paragraph(f"left to the {provider} provider: {', '.join(names)}", " ", indent=4)
        if unobserved := unobserved_of(self._report):
            screen.line(f"  {count(len(unobserved), 'tensor')} unobserved, and judged with what follows them", "dim")
            if room.everything:
                screen.paragraph(", ".join(unobserved), indent=4)


def _terms(has_nodes: bool, has_costs: bool) -> str:
    own = " Own error: what the node adds." if has_nodes else ""
    cost = " Cost: at the outputs." if has_costs else " No cost was measured."
    return f"Errors are relative.{own}{cost}"
