"""From groups to single quantizers: only those that may be among the costliest are weighed alone, on every sample."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerdiff.diagnosis.quantizers.errors import Block, Errors
from layerdiff.graph.quantizers import Site

EXACT = 5  # so many of the costliest are sure to be weighed in full. Eight would take a fifth longer on DINOv2
_GROUP = 4  # their errors add in squares, so four cost twice what one does, and most groups can still be ruled out
_OTHER_SAMPLES = (
    2  # times. Among DINOv2's quantizers, nine in ten cost at most 2.4 times more in one image than another
)


@dataclass(eq=False)
class Weighed:
    """Quantizers that were switched on together, and the outputs' error then, by sample."""

    sites: Sequence[Site]
    errors: dict[int, float] = field(default_factory=dict)

    @property
    def cost(self) -> float:
        return math.sqrt(sum(error**2 for error in self.errors.values()) / len(self.errors))

    @property
    def worst(self) -> float:
        return max(self.errors.values())


def weigh_all(errors: Errors) -> list[Weighed]:
    """Each alone, on every sample."""
    scales, found = _Scales(errors), list[Weighed]()
    for number, block in enumerate(errors.blocks):
        errors.session.progress("Weighing the quantizers", number, len(errors.blocks))
        found += (singles := [Weighed([site]) for site in block.sites])
        scales.run(block, [(single, sample) for single in singles for sample in errors.session.samples])
    return found


def weigh_costliest(errors: Errors) -> list[Weighed]:
    """Each quantizer is in one of the results. The costliest blocks are looked into first, to rule the others out."""
    scales, progress, surveyed = _Scales(errors), errors.session.progress, []
    total = sum(len(block.nodes) for block in errors.blocks)
    for number, block in enumerate(errors.blocks):
        progress("Weighing groups of quantizers", sum(len(each.nodes) for each in errors.blocks[:number]), total)
        groups = [Weighed(block.sites[start : start + _GROUP]) for start in range(0, len(block.sites), _GROUP)]
        scales.run(block, [(group, scales.noisiest_sample(group)) for group in groups])
        surveyed.append((block, groups))
    surveyed.sort(key=lambda pair: -max(group.cost for group in pair[1]))
    found = []
    for number, (block, groups) in enumerate(surveyed):
        for group in sorted(groups, key=lambda each: -each.cost):
            left = [each for _, later in surveyed[number:] for each in later if scales.is_open(each)]
            progress("Weighing the costliest quantizers", scales.trials, scales.trials + len(left) * scales.trials_each)
            found += scales.refine(block, group)
    return found


class _Scales:
    def __init__(self, errors: Errors) -> None:
        self._errors, self._samples = errors, errors.session.samples
        self._exact: list[Weighed] = []
        self._refined: set[Weighed] = set()
        self.trials, self.trials_each = 0, len(self._samples) + 1  # so far; and about, to settle a group that is open

    def is_open(self, group: Weighed) -> bool:
        return group not in self._refined and self.may_be_costly(group)

    def noisiest_sample(self, group: Weighed) -> int:
        """A quantizer that clips in one sample only is far noisier there than in its quietest."""

        def excess(site: Site, sample: int) -> float:
            noise = [self._errors.noise.get((site.codes, each), 0.0) for each in self._samples]
            return noise[sample] / min(noise) if min(noise) else float(bool(site.quantize and noise[sample]))

        return max(self._samples, key=lambda sample: max(excess(site, sample) for site in group.sites))

    def may_be_costly(self, group: Weighed) -> bool:
        """Whether one of them can be among the costliest, or cost most in its worst sample."""
        if len(self._exact) < EXACT:
            return True
        margin = 1 if len(group.errors) == len(self._samples) else _OTHER_SAMPLES ** (1 / len(group.errors))
        bar = heapq.nlargest(EXACT, (each.cost for each in self._exact))[-1]
        return margin * group.cost > bar or margin * group.worst > max(each.worst for each in self._exact)

    def refine(self, block: Block, group: Weighed) -> list[Weighed]:
        self._refined.add(group)
        for sample in self._samples:
            if sample not in group.errors and self.may_be_costly(group):
                self.run(block, [(group, sample)])
        if len(group.sites) == 1 or not self.may_be_costly(group):
            return [group]
        singles, sample = [Weighed([site]) for site in group.sites], max(group.errors, key=group.errors.__getitem__)
        self.run(block, [(single, sample) for single in singles])
        return [each for single in sorted(singles, key=lambda each: -each.cost) for each in self.refine(block, single)]

    def run(self, block: Block, trials: Sequence[tuple[Weighed, int]]) -> None:
        self.trials += len(trials)
        costs = self._errors.costs(block, [(group.sites, sample) for group, sample in trials])
        for (group, sample), cost in zip(trials, costs, strict=True):
            group.errors[sample] = cost
            if len(group.sites) == 1 and len(group.errors) == len(self._samples):
                self._exact.append(group)
