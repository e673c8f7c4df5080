"""The error with everything in full precision, below which no mix can be expected to get."""

import dataclasses
from dataclasses import dataclass

from layerdiff.backends.capabilities import DefaultsToTF32
from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.fix.engine import timed
from layerdiff.diagnosis.fix.trials import Outcome
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.limit import Standing
from layerdiff.graph.model import Model
from layerdiff.session.session import Session


@dataclass(frozen=True)
class Floor:
    """As the candidate of `session` gives it. If TF32 was turned off there, `with_tf32` is the floor before."""

    session: Session
    outcome: Outcome | None  # None if the model does not run that way
    latency: float | None = None
    with_tf32: Outcome | None = None
    tf32_switch: str | None = None


def measure_floor(model: Model, unfixed: Standing) -> Floor:
    """TF32 is turned off only if the target is missed both with it and by the unfixed model."""
    session, runtime = unfixed.session, unfixed.session.candidate.runtime
    floor = _measured(session, model, unfixed)
    if floor.outcome is None or floor.outcome.meets or unfixed.meets or not isinstance(runtime, DefaultsToTF32):
        return floor
    exact = session.workspace.own(type(runtime)(dataclasses.replace(runtime.settings, precision=Precision.FP32)))
    without = _measured(session.with_candidate_source(exact), model, unfixed)
    return dataclasses.replace(without, with_tf32=floor.outcome, tf32_switch=runtime.tf32_switch)


def _measured(session: Session, model: Model, unfixed: Standing) -> Floor:
    session.progress("Running everything in full precision")
    try:
        built = timed(session, model)
    except RunFailure:
        return Floor(session, None)
    return Floor(session, Outcome.of(Standing(Layout(session), built.outputs, unfixed.expected)), built.latency)
