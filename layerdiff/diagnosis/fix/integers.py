"""Which quantizers a quantized model cannot afford."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.report import Quantizer
from layerdiff.diagnosis.facts import Fact
from layerdiff.diagnosis.fix.trials import FixSearch, KeptPart
from layerdiff.diagnosis.quantizer_costs import Ranking, rank
from layerdiff.graph.model import Model
from layerdiff.graph.unquantize import without


@dataclass(frozen=True)
class CostsTooMuch(Fact):
    """Why a quantizer was taken out."""

    quantizer: Quantizer


class QuantizerSearch(FixSearch):
    """The parts are quantizers, named by their codes."""

    _ranking = Ranking()

    def make(self, kept: Sequence[str]) -> Model:
        session = self.session
        return without(session.candidate.model, session.model, session.scratch.new("model"), kept)

    def search(self) -> list[str] | None:
        if self.outcome([]).meets:
            return []
        self._ranking = rank(self.unfixed)
        removed = self.fewest([], [[site.codes] for site, _ in self._ranking.rows])
        return None if removed is None or len(removed) == len(self._ranking.rows) else removed

    def describe(self, kept: Sequence[str]) -> list[KeptPart]:
        return [
            KeptPart(row.node, row.kind, CostsTooMuch(row)) for site, row in self._ranking.rows if site.codes in kept
        ]
