"""Unmarked runs of would-be cures, held against the target."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from layerdiff.analysis.evidence import final
from layerdiff.analysis.job import BudgetSpent, Job
from layerdiff.analysis.search import shrink
from layerdiff.core.errors import RunFailure
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.model import Model
from layerdiff.numerics import task
from layerdiff.numerics.stats import Tally


@dataclass
class Outcome:
    error: float  # of the worst output
    meets: bool


def score(job: Job, results: Store, reference: Store | Trace, samples: Iterable[int]) -> Outcome:
    options, model = job.options, job.model
    tallies = {name: Tally(*options.tolerance) for name in model.outputs if name in results}
    for sample in samples:
        for name, tally in tallies.items():
            ours, theirs = results.get(name, sample), reference.get(name, sample)
            same_rows = name in model.ranked and not options.tolerance_given and task.reordered(ours, theirs, 0)
            tally.add(theirs if same_rows else ours, theirs)
    exact = options.tolerance_given
    meets = all(
        not each.outside if exact or each.exact else each.rel_l2 <= options.max_error for each in tallies.values()
    )
    return Outcome(max(each.rel_l2 for each in tallies.values()), meets)


class Trials:
    """`make` gives the model in which the named parts stay in full precision."""

    def __init__(self, job: Job, make: Callable[[Sequence[str]], Model]) -> None:
        self.job, self.make = job, make
        self.outcomes: dict[frozenset[str], Outcome] = {}
        self.stopped = False

    def outcome(self, kept: Sequence[str]) -> Outcome:
        job, key = self.job, frozenset(kept)
        if key not in self.outcomes:
            job.progress(f"Trying with {len(key)} in full precision (build {job.builds + 1})")
            model = self.make(kept)
            try:
                results = job.build(model=model)
            except RunFailure:
                if not self.outcomes:
                    raise
                self.outcomes[key] = Outcome(math.inf, False)
            else:
                self.outcomes[key] = score(job, results, final(job.reference), range(len(job.inputs)))
                job.scratch.discard(results.folder)
            job.scratch.discard(model.folder)
        return self.outcomes[key]

    def fewest(self, needed: Sequence[str], ranked: Sequence[Sequence[str]]) -> list[str] | None:
        """Beside `needed`: ever more of the ranked groups until the target is met, then without each that can go."""
        best: list[str] | None = None

        def meets(more: Sequence[str]) -> bool:
            return self.outcome([*needed, *more]).meets

        try:
            taken, size = 0, 1
            while best is None and taken < len(ranked):
                taken, size = min(size, len(ranked)), size * 2
                more = list(dict.fromkeys(name for group in ranked[:taken] for name in group if name not in needed))
                best = more if meets(more) else None
            for fewer in shrink(best or [], meets):
                best = fewer
        except (BudgetSpent, KeyboardInterrupt):
            self.stopped = True
        return None if best is None else [*needed, *best]
