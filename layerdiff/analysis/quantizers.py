"""What each quantizer does to its tensor, and what it alone costs the outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.analysis.evidence import final
from layerdiff.analysis.job import Job
from layerdiff.core.report import Quantizer
from layerdiff.data.store import Store
from layerdiff.graph.cut import with_dials
from layerdiff.graph.lower import lower
from layerdiff.graph.quantizers import Site, find_sites, grid_of
from layerdiff.graph.unquantize import without_any
from layerdiff.numerics import task
from layerdiff.numerics.formats import Array
from layerdiff.numerics.quantize import Grid, Loss
from layerdiff.numerics.stats import Tally

MOST_SAMPLES = 8
_GROUP = 12  # quantizers in one session; each adds a pass over its tensor to every trial


@dataclass
class Ranking:
    rows: list[tuple[Site, Quantizer]] = field(default_factory=list)  # the costliest first
    unknown: list[Site] = field(default_factory=list)
    residue: float = 0.0  # the outputs' error with all of them taken out


class _Measurement:
    """Quantizers are switched on one at a time, in the quantized model's own graph with all of them taken out."""

    def __init__(self, job: Job) -> None:
        self.job, lowered = job, lower(job.candidate.model)
        self.lowered = lowered.model
        self.sites, self.unknown = find_sites(lowered, job.model)
        self.model, self.floats = without_any(
            self.lowered, job.model, job.scratch.new("float"), self.sites, self.unknown
        )
        self.sites = [
            site
            for site in self.sites  # an integer operator's bias has no scale of its own
            if self.floats[site.codes] in self.model.consumers
            and (site.kind != "bias" or site.readers[0].name not in lowered.origin)
        ]
        self.samples = range(min(len(job.inputs), MOST_SAMPLES))
        self.inputs = job.store(*map(job.inputs.sample, self.samples))
        marks = [name for name in self.floats.values() if name in self.model.producer]
        self.exact = job.oracle.run(self.model, self.inputs, marks)
        self.losses = {site.codes: Loss() for site in self.sites}
        self.formats: dict[str, str] = {}

    def error(self, site: Site, sample: int) -> Array:
        name, model = self.floats[site.codes], self.lowered
        values = self.exact.get(name, sample) if name in self.exact else self.model.weight(name)
        grid = Grid.dynamic(values) if site.dynamic else grid_of(model, site.quantize or site.readers[0], values.shape)
        if grid is None:
            return np.zeros((), values.dtype)
        back = grid_of(model, site.readers[0], values.shape) or grid
        stored = model.value(site.codes) if site.quantize is None else None
        with np.errstate(all="ignore"):
            quantized = back.restore(grid.quantize(values) if stored is None else stored)
            self.losses[site.codes].add(values, quantized, grid)
        self.formats[site.codes] = "fp8" if "float8" in grid.dtype.name else grid.dtype.name
        return (quantized - values).astype(values.dtype)

    def costs(self, group: list[Site]) -> list[float]:
        job, names = self.job, [self.floats[site.codes] for site in group]
        dtypes = {
            name: (self.exact.get(name) if name in self.exact else self.model.weight(name)).dtype for name in names
        }
        dialled, dials = with_dials(self.model, dtypes)

        def feeds(site: Site, sample: int) -> Iterator[tuple[str, Any]]:
            yield from self.inputs.sample(sample).items()
            for name, (factor, shift) in dials.items():
                yield factor, np.ones((), dtypes[name])
                yield shift, self.error(site, sample) if name == self.floats[site.codes] else np.zeros((), dtypes[name])

        trials = Store.write(
            job.scratch.new("trials"), (feeds(site, sample) for site in group for sample in self.samples)
        )
        results = job.oracle.run(dialled, trials)
        costs = [self.distance(results, self.exact, number * len(self.samples)) for number in range(len(group))]
        for store in (trials, results):
            job.scratch.discard(store.folder)
        return costs

    def distance(self, ours: Store, theirs: Any, offset: int = 0) -> float:
        """The worst output's error, leaving padding out."""
        tallies = {name: Tally() for name in self.model.outputs if name in theirs}
        for sample in self.samples:
            for name, tally in tallies.items():
                one, other = ours.get(name, offset + sample), theirs.get(name, sample)
                real = (
                    task.real_positions(self.inputs.sample(sample), other.shape) if one.shape == other.shape else None
                )
                tally.add(*((one, other) if real is None else (one[real], other[real])))
        return max((tally.rel_l2 for tally in tallies.values()), default=math.inf)


def rank(job: Job) -> Ranking:
    """Raises RunFailure if the float form of the quantized model does not run."""
    job.progress("Taking the quantizers out")
    measurement = _Measurement(job)
    ranking = Ranking([], measurement.unknown, measurement.distance(measurement.exact, final(job.reference)))
    sites = measurement.sites
    for start in range(0, len(sites), _GROUP):
        job.progress("Weighing the quantizers", start, len(sites))
        group = sites[start : start + _GROUP]
        for site, cost in zip(group, measurement.costs(group), strict=True):
            if site.codes not in measurement.formats:
                ranking.unknown.append(site)
                continue
            loss, fmt = measurement.losses[site.codes], measurement.formats[site.codes]
            clipped = loss.clipped / max(loss.count, 1)
            ranking.rows.append(
                (site, Quantizer(site.node, site.tensor, site.kind, fmt, loss.decibels, clipped, loss.used, cost))
            )
    ranking.rows.sort(key=lambda row: -(row[1].cost or 0))
    return ranking
