"""The model's outputs under honest rounding, to set beside what a side gave."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from layerdiff.backends.base import Request
from layerdiff.core.errors import InputError, RunFailure
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph.emulate import Factor, emulated, round_for_real, round_products
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import Stretch
from layerdiff.session.session import Session


class Emulations:
    """Each is run once, on the CPU, when it is first asked for. One that does not run is None."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outputs: dict[Hashable, Store | None] = {}

    def for_report(self, precision: Precision) -> Store | None:
        """None where there is nothing to learn: the CPU was the candidate, or the model itself says how it rounds."""
        session = self._session
        if session.candidate.traits.gpu is False or narrow_formats(session.model):
            return None
        return self.to_nearest(precision)

    def to_nearest(self, precision: Precision) -> Store | None:
        session = self._session
        if precision is Precision.FP32 or session.quantized:
            return None
        return self._run(
            precision, session.model, lambda model: emulated(model, precision, session.scratch.new("retyped"))
        )

    def truncating(self, factors: frozenset[Factor]) -> Store | None:
        """TF32, with these factors truncated and the others rounded."""
        session = self._session
        if session.quantized or narrow_formats(session.model):
            return None
        return self._run(factors, session.model, lambda model: round_products(model, factors))

    def as_typed(self) -> Store | None:
        """The candidate's own model, with each 16-bit result really rounded."""
        return self._run(None, self._session.candidate.model, round_for_real)

    def in_float64(self, output: str) -> Store | None:
        """This one output, replayed from the inputs. It shows what FP32 costs the reference."""
        session, key = self._session, ("float64", output)
        if key not in self._outputs:
            stretch = Stretch.of(session.model, [output], session.inputs, session.inputs)
            replays = (
                Replay(session.evaluator(session.model), stretch, session.inputs, each) for each in session.samples
            )
            try:
                with np.errstate(all="ignore"):
                    self._outputs[key] = session.store(*({output: replay.exact(output)} for replay in replays))
            except CannotReplay:
                self._outputs[key] = None
        return self._outputs[key]

    def _run(self, key: Hashable, model: Model, convert: Callable[[Model], Model]) -> Store | None:
        """Each piece is converted by itself, since the types behind a plugin are known only once it has run."""
        session = self._session

        def run(request: Request) -> Store:
            return session.workspace.oracle.run(replace(request, model=convert(request.model)))

        if key not in self._outputs:
            try:
                self._outputs[key] = session.run_on(session.workspace.oracle, Request(model, session.inputs), run)
            except (RunFailure, InputError):
                self._outputs[key] = None
        return self._outputs[key]
