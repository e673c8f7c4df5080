"""A runtime's lowest failing optimization level, and the fewest passes to switch off."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerdiff.backends.base import Request
from layerdiff.backends.capabilities import Optimization, OptimizedRun, Optimizer
from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.diagnosis.bisect.narrowing import Narrowing
from layerdiff.diagnosis.facts import Fact, PassCure
from layerdiff.diagnosis.search import shrink

_ROUNDS = 5  # of switching off every pass that ran; each brings out the passes that those had forestalled


@dataclass(frozen=True)
class FailsUnoptimized(Fact):
    """No optimization of this runtime is to blame."""

    runtime: str


@dataclass(frozen=True)
class LowestFailingLevel(Fact):
    """At every level below this one the result was right."""

    level: str


@dataclass(frozen=True)
class RightWithout(Fact):
    """With these passes off the result was right."""

    passes: Sequence[str]


@dataclass(frozen=True)
class PassSearch:
    """Gives the finding at `index` a `PassCure`. Each try runs the whole model, so each cure was seen to work."""

    narrowing: Narrowing
    index: int
    runtime: Optimizer
    is_right: Callable[[Store], bool]
    marks: Sequence[str] = ()
    inputs: Store | None = None

    def run(self) -> None:
        narrowing, runtime, levels = self.narrowing, self.runtime, self.runtime.levels
        narrowing.session.progress("Trying optimization levels")
        failing = next((level for level in levels[:-1] if not self._works(Optimization(level))), levels[-1])
        if failing == levels[0]:
            narrowing.step(FailsUnoptimized(runtime.product))
            return
        cure = PassCure(failing, runtime.code_for_level(levels[levels.index(failing) - 1]))
        narrowing.revise(self.index, pass_cure=cure)
        narrowing.step(LowestFailingLevel(failing))

        narrowing.session.progress("Switching passes off")
        if not (passes := self._enough_passes()):
            return
        self._adopt(cure, passes)
        for fewer in shrink(passes, lambda names: self._works(Optimization(disabled=names))):
            self._adopt(cure, fewer)
            passes = fewer
        narrowing.step(RightWithout(passes))

    def _adopt(self, cure: PassCure, passes: list[str]) -> None:
        cure = dataclasses.replace(cure, passes=passes, passes_code=self.runtime.code_for_disabling(passes))
        self.narrowing.revise(self.index, pass_cure=cure)

    def _try(self, optimization: Optimization) -> tuple[bool, OptimizedRun]:
        session, pieces = self.narrowing.session, list[OptimizedRun]()

        def run(request: Request) -> Store:
            pieces.append(piece := self.runtime.run_optimized(request, optimization))
            if piece.outputs is None:
                raise RunFailure("This piece did not run.")
            return piece.outputs

        outputs = None
        with contextlib.suppress(RunFailure):
            outputs = session.run_on(self.runtime, session.next_build(self.marks, inputs=self.inputs), run)
        changing = list(dict.fromkeys(name for piece in pieces for name in piece.changing))
        others = list(dict.fromkeys(name for piece in pieces for name in piece.others if name not in changing))
        return outputs is not None and self.is_right(outputs), OptimizedRun(outputs, changing, others)

    def _works(self, optimization: Optimization) -> bool:
        return self._try(optimization)[0]

    def _enough_passes(self) -> list[str]:
        """With one pass off, another may match the same pattern, so the log is read again until nothing new shows."""
        disabled: list[str] = []
        for _ in range(_ROUNDS):
            right, run = self._try(Optimization(disabled=disabled, logged=True))
            if right:
                return disabled
            new = [name for name in run.changing if name not in disabled]
            new = new or [name for name in run.others if name not in disabled]
            if not new:
                break
            disabled = [*disabled, *new]
        return []
