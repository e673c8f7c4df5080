"""Unmarked runs of would-be fixes, held against the target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Metric, Worst
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.layout import Layout, Outputs
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.search import shrink
from layerdiff.graph.model import Model
from layerdiff.session.session import BudgetSpent, Session


@dataclass(frozen=True)
class Outcome:
    """A model's error in its worst output, sample and part, its requirements, and whether it meets the target."""

    error: float
    meets: bool
    worst: Worst | None = None
    metrics: Sequence[Metric] = ()

    @classmethod
    def of(cls, standing: Standing) -> "Outcome":
        error = max((gap.error for gap in standing.gaps), default=math.inf)
        return cls(error, standing.meets, standing.worst(coarse=True), standing.metrics)


@dataclass(frozen=True)
class KeptPart:
    """A node that stays in FP32, or a quantizer that is taken out, and why."""

    node: str
    op: str
    reason: Fact


class FixSearch(ABC):
    """A search over named parts that can stay in full precision. `outcomes` holds every set that was tried.

    `reference` holds the reference's outputs on the session's inputs.
    """

    def __init__(self, session: Session, reference: Outputs) -> None:
        self.session, self._expected, self._layout = session, reference, Layout(session)
        self.outcomes: dict[frozenset[str], Outcome] = {}
        self.stopped = False  # before it was sure that nothing more could go

    @abstractmethod
    def make(self, kept: Sequence[str]) -> Model:
        """The model in which these parts stay in full precision."""

    @abstractmethod
    def search(self) -> list[str] | None:
        """The fewest parts that meet the target. None if that takes all of them."""

    @abstractmethod
    def describe(self, kept: Sequence[str]) -> list[KeptPart]: ...

    @cached_property
    def unfixed(self) -> Standing:
        """With nothing kept. If that does not run, the model itself is at fault, so this raises."""
        return Standing(self._layout, self.session.build(model=self.make([])), self._expected)

    def outcome(self, kept: Sequence[str]) -> Outcome:
        key = frozenset(kept)
        if key not in self.outcomes:
            self.session.progress(f"Trying with {len(key)} in full precision (build {self.session.builds + 1})")
            self.outcomes[key] = self._try(self.make(kept)) if kept else Outcome.of(self.unfixed)
        return self.outcomes[key]

    def best_miss(self) -> tuple[list[str], Outcome | None]:
        """Of the sets that missed the target, the nearest."""
        misses = {key: outcome for key, outcome in self.outcomes.items() if not outcome.meets}
        best = min(misses, key=lambda key: misses[key].error, default=frozenset())
        return list(best), misses.get(best)

    def _try(self, model: Model) -> Outcome:
        session = self.session
        try:
            results = session.build(model=model)
        except RunFailure:
            outcome = Outcome(math.inf, False)
        else:
            outcome = Outcome.of(Standing(self._layout, results, self._expected))
            session.scratch.discard(results.folder)
        session.scratch.discard(model.folder)
        return outcome

    def fewest(self, needed: Sequence[str], ranked: Sequence[Sequence[str]]) -> list[str] | None:
        """Beside `needed`: ever more of the ranked groups until the target is met, then without each that can go."""
        best: list[str] | None = None

        def meets(more: Sequence[str]) -> bool:
            return self.outcome([*needed, *more]).meets

        try:
            taken = 0
            while best is None and taken < len(ranked):
                taken = min(max(2 * taken, 1), len(ranked))
                more = list(dict.fromkeys(name for group in ranked[:taken] for name in group if name not in needed))
                best = more if meets(more) else None
            for fewer in shrink(best or [], meets):
                best = fewer
        except (BudgetSpent, KeyboardInterrupt):
            self.stopped = True
        return None if best is None else [*needed, *best]
