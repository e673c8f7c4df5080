"""Which of several peaks overflowed in the plain run. An engine keeps some nodes in FP32 of its own accord."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from layerdiff.diagnosis.peaks import Overflows, Peak
from layerdiff.diagnosis.weigh import Effect, largest

_MOST_ROUNDS = 8  # of the search, each a run for every peak. Beyond that it only wanders among poor fits
_CLEARLY_NEARER = 0.98  # of the distance; less is no progress
_SHOWS = 1.5  # times the distance, without an overflow that the plain run has. Its rounding alone makes up the first


@dataclass(frozen=True)
class Fit:
    """With these overflows a sound run has this effect, and is so far from the plain outputs."""

    peaks: Sequence[Peak]
    effect: Effect
    apart: float


@dataclass(frozen=True)
class PeakSearch:
    """Among the peaks that were weighed `alone`. Those `besides` overflow in every trial."""

    overflows: Overflows
    alone: Mapping[Peak, Effect]
    besides: Sequence[Peak]
    errors: Mapping[str, float]  # of the plain outputs that are to be explained

    def nearest(self) -> Fit:
        """From all, or all but those in one place of each block, it goes to ever nearer sets."""
        everything = list(self.alone)
        best = _best(self._fits([self._toggled(everything, left_out) for left_out in ((), *_twins(everything))]))
        least = min(map(largest, self.alone.values()))
        for _ in range(_MOST_ROUNDS):
            if best.apart < least / 2:  # so none can be missing
                break
            fits = self._fits([self._toggled(best.peaks, [each]) for each in everything])
            helping = [peak for peak, fit in zip(everything, fits, strict=True) if fit.apart < best.apart]
            nearer = _best([*fits, *self._fits([self._toggled(best.peaks, helping)])])
            if not nearer.apart < _CLEARLY_NEARER * best.apart:
                break
            best = nearer
        return self._without_moot(best)

    def _without_moot(self, best: Fit) -> Fit:
        """Below one overflow, another tensor may stay in range. The plain run then says nothing of that."""
        if len(best.peaks) < 2:
            return best
        fits = self._fits([self._toggled(best.peaks, [each]) for each in best.peaks])
        shown = [peak for peak, fit in zip(best.peaks, fits, strict=True) if fit.apart > _SHOWS * best.apart]
        [fewer] = self._fits([shown])
        return fewer if fewer.apart <= _SHOWS * best.apart else best

    def _toggled(self, chosen: Sequence[Peak], changing: Sequence[Peak]) -> list[Peak]:
        return [each for each in self.alone if (each in chosen) != (each in changing)]

    def _fits(self, groups: Sequence[Sequence[Peak]]) -> list[Fit]:
        effects = self.overflows.effects([[*group, *self.besides] for group in groups])
        return [
            Fit(group, effect, sum(effect[name].left if name in effect else x for name, x in self.errors.items()))
            for group, effect in zip(groups, effects, strict=True)
        ]


def _best(fits: Iterable[Fit]) -> Fit:
    return min(fits, key=lambda fit: fit.apart)


def _twins(peaks: Iterable[Peak]) -> list[list[Peak]]:
    """Those that have one place in several blocks, by their names. A builder tends to treat them alike."""
    places = defaultdict(list)
    for peak in peaks:
        places[re.sub(r"\d+", "", peak.node.name, count=1)].append(peak)
    return [each for each in places.values() if len(each) > 1]
