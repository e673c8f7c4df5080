"""A look inside the unchanged engine, through its unfused debug tensors."""

from dataclasses import dataclass

from layerdiff.backends.capabilities import EngineBuilder
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Layer
from layerdiff.diagnosis.bisect.narrowing import Narrowing
from layerdiff.diagnosis.facts import Fact

_GONE_WRONG = 1 / 4  # of the wrong output's error; the layers after a fault may still magnify it


@dataclass(frozen=True)
class InsideNotShown(Fact):
    """The engine did not build with its unfused tensors exposed."""


@dataclass(frozen=True)
class Inside(Fact):
    """This many tensors of the unmarked engine were compared. `departed` is the first that a hidden fault spoils."""

    tensors: int
    worst: Layer
    departed: Layer | None


def look(narrowing: Narrowing, runtime: EngineBuilder, wrong_output: str | None) -> None:
    """`wrong_output` is that of a hidden fault, if there is one."""
    session, evidence = narrowing.session, narrowing.evidence
    session.progress("Looking inside the unmarked engine")
    try:
        store = session.run_on(runtime, session.next_build(), runtime.run_with_unfused_tensors)
    except RunFailure:
        narrowing.step(InsideNotShown())
        return
    reference, rows = evidence.reference.seen.trace, []
    for name in evidence.model.tensors:
        # An engine may pad or transpose a tensor for its own use; such a one is not compared.
        if name in store and name in reference and store.shape(name) == reference.get(name).shape:
            node = evidence.model.producer[name]
            rows.append(Layer(node.name, node.op, name, **evidence.compare(name, store, reference).figures()))
    if not rows:
        return
    departed = None
    if wrong_output:
        limit = min(evidence.outputs[wrong_output].rel_l2, 1.0) * _GONE_WRONG
        departed = next((row for row in rows if not (row.rel_l2 or 0) <= limit), None)  # NaN departs too
    narrowing.update(inside=rows)
    narrowing.step(Inside(len(rows), max(rows, key=lambda row: row.rel_l2 or 0), departed))
