"""A model that the candidate refuses or crashes on, narrowed to the nodes that do it."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.backends.capabilities import Optimizer
from layerdiff.core.errors import RunFailure
from layerdiff.core.text import count
from layerdiff.core.vocabulary import Cause, Verdict
from layerdiff.diagnosis.bisect.narrowing import Narrowing
from layerdiff.diagnosis.bisect.passes import PassSearch
from layerdiff.diagnosis.bisect.region import Region, refuses_alike
from layerdiff.diagnosis.facts import Diagnosis, Fact, FindingFact
from layerdiff.diagnosis.search import shrink
from layerdiff.graph.model import Model, Node


@dataclass(frozen=True, kw_only=True)
class Refusal(FindingFact):
    """Cut out, these nodes fail in the candidate as the whole model does. The reference runs them."""

    cause: Cause = Cause.FAULT
    failure: RunFailure


@dataclass(frozen=True)
class Refuses(Fact):
    """The summary of a refusal."""

    failure: RunFailure
    nodes: Sequence[str]


@dataclass(frozen=True)
class FailAlone(Fact):
    """How far the search got."""

    nodes: int
    total: int


def _suspects(model: Model) -> list[Node]:
    return [node for node in model.nodes if node.op != "Constant"]


def of_whole_model(model: Model, failure: RunFailure) -> Diagnosis:
    """Where `narrow` starts from."""
    names = [node.name for node in _suspects(model)]
    finding = Refusal(nodes=names, failure=failure)
    return Diagnosis(verdict=Verdict.DIVERGED, summary=Refuses(failure, names), findings=[finding])


def narrow(narrowing: Narrowing, failure: RunFailure) -> None:
    session = narrowing.session

    def fails(nodes: list[Node]) -> bool:
        session.progress(f"Building {count(len(nodes), 'node')} (build {session.builds + 1})")
        return refuses_alike(session, Region.of(narrowing.evidence, nodes, 0), failure)

    suspects = _suspects(session.candidate.model)
    for fewer in shrink(suspects, fails):
        names = [node.name for node in fewer]
        narrowing.revise(0, nodes=names)
        narrowing.update(summary=Refuses(failure, names))
    narrowing.step(FailAlone(len(narrowing.diagnosis.findings[0].nodes), len(suspects)))
    if isinstance(runtime := session.candidate.source, Optimizer):
        PassSearch(narrowing, 0, runtime, is_right=lambda _: True).run()  # here, to run at all is to be right
        if narrowing.diagnosis.findings[0].pass_cure:
            narrowing.revise(0, cause=Cause.OPTIMIZATION)
