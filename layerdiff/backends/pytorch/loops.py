"""Following the user's Python loops through one forward pass, and giving some of them another count."""

from __future__ import annotations

import builtins
import contextlib
import dis
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from layerdiff.data.capture import Loop, Recount, Step


@dataclass(frozen=True)
class _Span:
    """A loop's place in the bytecode."""

    start: int
    end: int
    line: str


def _spans(code: CodeType) -> list[_Span]:
    """Each target of a jump backwards starts a loop, be it a `for`, a `while` or a comprehension. Outer ones first."""
    ends = {
        each.argval: each.offset
        for each in dis.get_instructions(code)
        if each.opcode in (*dis.hasjrel, *dis.hasjabs) and each.argval <= each.offset
    }

    def header(start: int, end: int) -> int:  # a `while` has its test at the end
        starts = [(offset, line) for offset, line in dis.findlinestarts(code) if offset <= end]
        first = max(offset for offset, _ in starts if offset <= start)
        return min(line for offset, line in starts if line and offset >= first)

    return [_Span(start, end, f"{code.co_filename}:{header(start, end)}") for start, end in sorted(ends.items())]


class LoopTracer:
    """While it is `tracing`, tell it of each step with `note`. Code under the `ignored` paths is not followed."""

    def __init__(self, ignored: tuple[str, ...], recount: Recount | None) -> None:
        self.ignored, self.recount = ignored, recount
        self._spans: dict[CodeType, list[_Span]] = {}
        self._serial = itertools.count()
        self._turns: dict[int, dict[int, int]] = {}  # by frame and offset: when it was last reported
        self._calls: dict[int, tuple[int, str]] = {}  # by frame: a number for the call, and the module that made it
        self._runs: dict[tuple[str, str], dict[object, dict[int, list[str]]]] = {}
        self._patched: list[dict[str, Any]] = []
        self._modules = [""]

    @contextlib.contextmanager
    def tracing(self, modules: list[str]) -> Iterator[None]:
        """`modules` is the recorder's stack of those that are running."""
        before, self._modules = sys.gettrace(), modules
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            for scope in self._patched:
                del scope["range"]

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_filename.startswith(self.ignored):
            return None
        if self.recount and "range" not in frame.f_globals and self._is_recounted(code):
            frame.f_globals["range"] = self._range
            self._patched.append(frame.f_globals)
        if code not in self._spans:
            self._spans[code] = _spans(code)
        if not self._spans[code]:
            return None
        if frame.f_trace is None:  # else a generator goes on
            self._calls[id(frame)], self._turns[id(frame)] = (next(self._serial), self._modules[-1]), {}
        return self._on_line

    def _is_recounted(self, code: CodeType) -> bool:
        assert self.recount
        return any(line.rpartition(":")[0] == code.co_filename for line in self.recount.lines)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self._turns[id(frame)][frame.f_lasti] = next(self._serial)
        return self._on_line

    def _range(self, *arguments: Any) -> range:
        whole, caller, recount = builtins.range(*arguments), sys._getframe(1), self.recount
        if recount is None or f"{caller.f_code.co_filename}:{caller.f_lineno}" not in recount.lines:
            return whole
        start = whole.start + (len(whole) - recount.count) * whole.step if recount.keeps_end else whole.start
        return builtins.range(start, start + recount.count * whole.step, whole.step)

    def note(self, step: Step) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_trace == self._on_line:
                self._note_in(frame, step)
            frame = frame.f_back

    def _note_in(self, frame: FrameType, step: Step) -> None:
        call, module = self._calls[id(frame)]
        run: tuple[int, ...] = (call,)  # an inner loop runs anew in each turn of those around it
        for span in self._spans[frame.f_code]:
            if span.start <= frame.f_lasti <= span.end:
                # Within one line, newer Pythons report a jump back where it leaves, and older ones where it lands.
                turn = max(self._turns[id(frame)].get(offset, -1) for offset in (span.start, span.end))
                runs = self._runs.setdefault((span.line, module), {})
                runs.setdefault((span, run), {}).setdefault(turn, []).append(step.key)
                run += (turn,)

    def loops(self) -> list[Loop]:
        """Each with its longest run; of equal ones, the last."""
        return [
            Loop(line, module, list(max(reversed(runs.values()), key=len).values()))
            for (line, module), runs in self._runs.items()
        ]
