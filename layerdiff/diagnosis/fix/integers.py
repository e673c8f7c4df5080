"""Which quantizers a quantized model cannot afford."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.report import Quantizer
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.fix.trials import FixSearch, KeptPart
from layerdiff.diagnosis.quantizers.ranking import Ranking, rank


@dataclass(frozen=True)
class CostsTooMuch(Fact):
    """Why a quantizer was taken out."""

    quantizer: Quantizer


class QuantizerSearch(FixSearch):
    """The costliest go first."""

    _ranking = Ranking()

    def search(self) -> list[str] | None:
        if self.outcome([]).meets:
            return []
        self._ranking = rank(self.unfixed)
        rows = sorted(self._ranking.rows, key=lambda pair: -(pair[1].worst_cost or 0))  # the limit is for each sample
        removed = self.fewest([], [[site.codes] for site, _ in rows], lambda outcome: outcome.meets)
        return None if removed is None or len(removed) == len(rows) else removed

    def describe(self, kept: Sequence[str]) -> list[KeptPart]:
        rows = (row for site, row in self._ranking.rows if site.codes in kept)
        return [KeptPart(row.node, row.kind, CostsTooMuch(row), row.module) for row in rows]
