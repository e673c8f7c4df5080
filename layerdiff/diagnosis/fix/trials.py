"""Unmarked runs of would-be fixes, held against the target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.search import shrink
from layerdiff.graph.model import Model
from layerdiff.numerics import task
from layerdiff.numerics.stats import Tally
from layerdiff.session.observe import Observer
from layerdiff.session.session import BudgetSpent, Session


@dataclass(frozen=True)
class Outcome:
    """The error of a model's worst output, and whether all of them meet the target."""

    error: float
    meets: bool


@dataclass(frozen=True)
class KeptPart:
    """A node that stays in FP32, or a quantizer that is taken out, and why."""

    node: str
    op: str
    reason: Fact


def score(session: Session, results: Store, reference: Store | Trace, samples: Iterable[int]) -> Outcome:
    options, model = session.options, session.model
    tallies = {name: Tally(*options.tolerance) for name in model.outputs if name in results}
    for sample in samples:
        for name, tally in tallies.items():
            ours, theirs = results.get(name, sample), reference.get(name, sample)
            same_rows = name in model.ranked and not options.tolerance_given and task.reordered(ours, theirs, 0)
            tally.add(theirs if same_rows else ours, theirs)

    def meets(tally: Tally) -> bool:
        return not tally.outside if options.tolerance_given or tally.exact else tally.rel_l2 <= options.max_error

    return Outcome(max(each.rel_l2 for each in tallies.values()), all(map(meets, tallies.values())))


class FixSearch(ABC):
    """A search over named parts that can stay in full precision. `outcomes` holds every set that was tried.

    `reference` has been observed on the session's inputs.
    """

    def __init__(self, session: Session, reference: Observer) -> None:
        self.session, self.reference = session, reference.result()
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

    def outcome(self, kept: Sequence[str]) -> Outcome:
        key = frozenset(kept)
        if key not in self.outcomes:
            self.session.progress(f"Trying with {len(key)} in full precision (build {self.session.builds + 1})")
            self.outcomes[key] = self._try(self.make(kept))
        return self.outcomes[key]

    def best_miss(self) -> tuple[list[str], float]:
        """Of the sets that missed the target, the nearest, and its error."""
        misses = {key: outcome.error for key, outcome in self.outcomes.items() if not outcome.meets}
        best = min(misses, key=misses.__getitem__, default=frozenset())
        return list(best), misses.get(best, 0.0)

    def _try(self, model: Model) -> Outcome:
        session = self.session
        try:
            results = session.build(model=model)
        except RunFailure:
            if not self.outcomes:  # the first has nothing kept, so the model itself is at fault
                raise
            outcome = Outcome(math.inf, False)
        else:
            outcome = score(session, results, self.reference.shipped, session.samples)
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
