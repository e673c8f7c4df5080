"""The model's outputs under honest rounding, to set beside what a GPU gave."""

from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.graph.emulate import emulated
from layerdiff.graph.float_types import narrow_formats
from layerdiff.session.session import Session


class Emulations:
    """Each precision is run once, on the CPU, when it is first asked for."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outputs: dict[Precision, Store | None] = {}

    def outputs(self, precision: Precision) -> Store | None:
        """None where there is nothing to learn: the CPU was the candidate, or the model itself says how it rounds."""
        session = self._session
        if session.candidate.traits.gpu is False or precision is Precision.FP32:
            return None
        if session.quantized or narrow_formats(session.model):
            return None
        if precision not in self._outputs:
            try:
                model = emulated(session.model, precision, session.scratch.new("retyped"))
                self._outputs[precision] = session.experiment(model, session.inputs)
            except RunFailure:
                self._outputs[precision] = None
        return self._outputs[precision]
