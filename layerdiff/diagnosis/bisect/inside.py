"""A look inside the unchanged engine, through its unfused debug tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.backends.capabilities import EngineBuilder
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Layer
from layerdiff.data.store import Store
from layerdiff.diagnosis.bisect.narrowing import Narrowing
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.ledger import FAR_APART
from layerdiff.numerics.formats import widen
from layerdiff.numerics.stats import distance

_GONE_WRONG = 1 / 4  # of the wrong output's error; the layers after a fault may still magnify it
_ANOTHER_TENSOR = 0.1  # relative error; from here on, a likeness of two tensors proves nothing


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
        if name in store and name in reference and store.shape(name) == reference.get(name).shape:
            node = evidence.model.producer[name]
            rows.append(Layer(node.name, node.op, name, **evidence.compare(name, store, reference).figures()))
    rows, departed = borne_out(evidence, store, rows, wrong_output)
    if rows:
        narrowing.update(inside=rows)
        narrowing.step(Inside(len(rows), max(rows, key=lambda row: row.rel_l2 or 0), departed))


def borne_out(
    evidence: Evidence, store: Store, rows: Sequence[Layer], wrong_output: str | None
) -> tuple[list[Layer], Layer | None]:
    """The rows whose names are certain, and the first of them that has gone wrong.

    An engine may transpose a tensor for its own use, or fold a scale into it, and still list only its node. So a name
    holds if the values are the marked run's. Other values hold only if they lead on to the wrong output.
    """
    marked = evidence.candidate.seen.trace

    def is_same(name: str, error: float) -> bool:
        honest = max(evidence.totals[name].rel_l2 if name in evidence.totals else 0.0, evidence.format.unit)
        return error <= min(FAR_APART * honest, _ANOTHER_TENSOR)

    def is_as_marked(row: Layer) -> bool:
        apart = evidence.compare(row.tensor, store, marked).rel_l2 if row.tensor in marked else math.inf
        return is_same(row.tensor, min(apart, row.rel_l2 or 0.0))

    def is_reordered(row: Layer) -> bool:
        ours, theirs = (np.sort(widen(each.get(row.tensor)), None) for each in (store, evidence.reference.seen.trace))
        return is_same(row.tensor, distance(ours, theirs))

    sound = {row.tensor for row in rows if is_as_marked(row)}
    spoiled: set[str] = set()
    if wrong_output:
        limit = min(evidence.outputs[wrong_output].rel_l2, 1.0) * _GONE_WRONG
        wrong = {row.tensor: row for row in rows if not (row.rel_l2 or 0) <= limit}  # NaN is wrong too
        on_the_way = evidence.model.behind([wrong_output], lambda name: name in sound and name not in wrong)
        spoiled = {name for node in on_the_way for name in node.writes if name in wrong}
        spoiled = {name for name in spoiled if name == wrong_output or not is_reordered(wrong[name])}
    kept = [row for row in rows if row.tensor in sound or row.tensor in spoiled]
    return kept, next((row for row in kept if row.tensor in spoiled), None)
