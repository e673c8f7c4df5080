"""Which quantizers a quantized model cannot afford."""

from layerdiff.analysis import quantizers
from layerdiff.analysis.fix.trials import Trials
from layerdiff.analysis.job import Job
from layerdiff.core.answers import Kept
from layerdiff.core.text import figure, percent
from layerdiff.graph.unquantize import without


class Integers:
    def __init__(self, job: Job) -> None:
        self.job, quantized = job, job.candidate.model
        self.trials = Trials(job, lambda codes: without(quantized, job.model, job.scratch.new("model"), codes))
        self.ranking = quantizers.Ranking()

    def search(self) -> list[str] | None:
        if self.trials.outcome([]).meets:
            return []
        self.ranking = quantizers.rank(self.job)
        removed = self.trials.fewest([], [[site.codes] for site, _ in self.ranking.rows])
        return None if removed is None or len(removed) == len(self.ranking.rows) else removed

    def describe(self, removed: list[str]) -> list[Kept]:
        return [
            Kept(
                row.node,
                row.kind,
                f'"{row.tensor}" costs {figure(row.cost)} by itself: '
                f"{row.snr_db:.0f} dB, {percent(row.clipped)} clipped",
            )
            for site, row in self.ranking.rows
            if site.codes in removed
        ]
