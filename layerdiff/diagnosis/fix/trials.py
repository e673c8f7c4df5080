"""Unmarked runs of would-be fixes, held against the target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Metric, Worst
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.fix.mixes import Mixes
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.search import shrink
from layerdiff.graph.model import Model
from layerdiff.session.session import BudgetSpent

_ROOM = 0.5  # of the limit. Among twenty samples, the worst has about twice the error of a usual one


@dataclass(frozen=True)
class Outcome:
    """A model's error in its worst output, sample and part, its requirements, and whether it meets the target.

    It `has_room` if other inputs are likely to be within --max-error too.
    """

    error: float
    meets: bool
    worst: Worst | None = None
    metrics: Sequence[Metric] = ()
    has_room: bool = False

    @classmethod
    def of(cls, standing: Standing) -> "Outcome":
        options, error = standing.session.options, max((gap.error for gap in standing.gaps), default=math.inf)
        limited = (gap for gap in standing.gaps if gap.output not in standing.freed and not gap.is_noise)
        has_room = options.tolerance_given or all(gap.error <= _ROOM * options.max_error for gap in limited)
        return cls(error, standing.meets, standing.worst(coarse=True), standing.metrics, standing.meets and has_room)


@dataclass(frozen=True)
class KeptPart:
    """A node that stays in FP32, or a quantizer that is taken out, and why."""

    node: str
    op: str
    reason: Fact
    module: str | None = None


class FixSearch(ABC):
    """A search over the parts of `mixes`. `outcomes` holds every set that was tried.

    `unfixed` is how the outputs stand with nothing kept. Its session has the samples to search on, and the budget.
    """

    def __init__(self, mixes: Mixes, unfixed: Standing) -> None:
        self.mixes, self.unfixed, self.session = mixes, unfixed, unfixed.session
        self.outcomes: dict[frozenset[str], Outcome] = {}
        self.stopped = False  # before it was sure that nothing more could go

    @abstractmethod
    def search(self) -> list[str] | None:
        """The fewest parts that meet the target. None if that takes all of them."""

    @abstractmethod
    def describe(self, kept: Sequence[str]) -> list[KeptPart]: ...

    def holds_beyond_samples(self, kept: frozenset[str], model: Model | None) -> bool:
        """Asked of a mix that meets the target. `model` is that mix, if it has been made."""
        return True

    def ever_fewer(self, parts: Sequence[str], will_do: Callable[[Sequence[str]], bool]) -> Iterator[list[str]]:
        return shrink(parts, will_do)

    def outcome(self, kept: Sequence[str]) -> Outcome:
        key = frozenset(kept)
        if key not in self.outcomes:
            self.session.progress(f"Trying with {len(key)} in full precision (build {self.session.builds + 1})")
            model = self.mixes.make(key) if key else None
            outcome = self._on_samples(model) if model else Outcome.of(self.unfixed)
            if outcome.meets and not self.holds_beyond_samples(key, model):
                outcome = Outcome(math.inf, False)
            self.outcomes[key] = outcome
            if model:
                self.session.scratch.discard(model.folder)
        return self.outcomes[key]

    def best_miss(self) -> tuple[list[str], Outcome | None]:
        """Of the sets that missed the target, the nearest."""
        misses = {key: outcome for key, outcome in self.outcomes.items() if not outcome.meets}
        best = min(misses, key=lambda key: misses[key].error, default=frozenset())
        return list(best), misses.get(best)

    def _on_samples(self, model: Model) -> Outcome:
        try:
            results = self.session.build(model=model)
        except RunFailure:
            return Outcome(math.inf, False)
        outcome = Outcome.of(Standing(self.unfixed.layout, results, self.unfixed.expected))
        self.session.scratch.discard(results.folder)
        return outcome

    def fewest(
        self, needed: Sequence[str], ranked: Sequence[Sequence[str]], is_enough: Callable[[Outcome], bool]
    ) -> list[str] | None:
        """Beside `needed`: ever more of the ranked groups until that is enough, then without each that can go."""
        best: list[str] | None = None
        given = set(needed)

        def will_do(more: Sequence[str]) -> bool:
            return is_enough(self.outcome([*needed, *more]))

        try:
            taken = 0
            while best is None and taken < len(ranked):
                taken = min(max(2 * taken, 1), len(ranked))
                more = list(dict.fromkeys(name for group in ranked[:taken] for name in group if name not in given))
                best = more if will_do(more) else None
            for fewer in self.ever_fewer(best or [], will_do):
                best = fewer
        except (BudgetSpent, KeyboardInterrupt):
            self.stopped = True
        return None if best is None else [*needed, *best]
