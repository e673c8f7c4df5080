"""What each quantizer does to its tensor, and what it alone costs the outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.core.report import Quantizer
from layerdiff.core.vocabulary import QuantizerKind
from layerdiff.data.store import Store
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.limit import Standing, error_of
from layerdiff.diagnosis.screening import spread
from layerdiff.graph.inject import Change, Injectable
from layerdiff.graph.lower import lower
from layerdiff.graph.quantizers import Site, find_sites, grid_of
from layerdiff.graph.unquantize import without_any
from layerdiff.numerics.formats import Array
from layerdiff.numerics.quantize import Grid, Loss
from layerdiff.session.session import Session

MOST_SAMPLES = 8  # each is run once for every quantizer
_GROUP = 12  # quantizers in one session; each adds a pass over its tensor to every trial


@dataclass(frozen=True)
class Ranking:
    """The quantizers, the costliest first, and those that could not be weighed."""

    rows: Sequence[tuple[Site, Quantizer]] = ()
    unknown: Sequence[Site] = ()
    residue: float = 0.0  # the outputs' error with all of them taken out


def rank(overall: Standing) -> Ranking:
    """`overall` is the quantized model against the float one, and says which samples are the worst.

    Raises RunFailure if the quantized model does not run with its quantizers taken out.
    """
    session, numbers = overall.session, spread(overall, MOST_SAMPLES)
    session.progress("Taking the quantizers out")
    measurement = _Measurement(session.with_inputs(session.inputs.select(session.scratch.new("inputs"), numbers)))
    outputs = [name for name in session.scope.results if name in overall.expected]
    reference = session.store(*({name: overall.expected.get(name, each) for name in outputs} for each in numbers))
    sites, unknown, rows = measurement.sites, list(measurement.unknown), []
    residue = measurement.distance(measurement.exact, reference)
    for start in range(0, len(sites), _GROUP):
        session.progress("Weighing the quantizers", start, len(sites))
        group = sites[start : start + _GROUP]
        for site, cost in zip(group, measurement.costs(group), strict=True):
            if row := measurement.row(site, cost):
                rows.append((site, row))
            else:
                unknown.append(site)
    return Ranking(sorted(rows, key=lambda pair: -(pair[1].cost or 0)), unknown, residue)


class _Measurement:
    """Quantizers are switched on one at a time, in the quantized model's own graph with all of them taken out."""

    def __init__(self, session: Session) -> None:
        lowered = lower(session.candidate.model)
        sites, self.unknown = find_sites(lowered, session.model)
        self.session, self.lowered = session, lowered.model
        folder = session.scratch.new("float")
        self.model, self.floats = without_any(self.lowered, session.model, folder, sites, self.unknown)

        def has_own_scale(site: Site) -> bool:  # an integer operator's bias has none
            return site.kind is not QuantizerKind.BIAS or site.readers[0].name not in lowered.origin

        self.sites = [site for site in sites if self.floats[site.codes] in self.model.consumers and has_own_scale(site)]
        self.samples, self.inputs, self._layout = session.samples, session.inputs, Layout(session)
        self._results = [name for name in session.scope.results if name in self.model.outputs]
        marks = [name for name in self.floats.values() if name in self.model.producer]
        self.exact = session.experiment(self.model, self.inputs, marks)
        self._losses = {site.codes: Loss() for site in self.sites}
        self._formats: dict[str, str] = {}

    def costs(self, group: Sequence[Site]) -> list[float]:
        session = self.session
        injectable = Injectable(self.model, {self.floats[site.codes]: self._values(site, 0).dtype for site in group})

        def feeds(site: Site, sample: int) -> Iterator[tuple[str, Any]]:
            change = Change(np.ones(()), self._error(site, sample))
            return injectable.feeds(self.inputs.sample(sample), {self.floats[site.codes]: change})

        trials = Store.write(
            session.scratch.new("trials"), (feeds(site, each) for site in group for each in self.samples)
        )
        results = session.experiment(injectable.model, trials)
        costs = [self.distance(results, self.exact, number * len(self.samples)) for number in range(len(group))]
        for store in (trials, results):
            session.scratch.discard(store.folder)
        return costs

    def row(self, site: Site, cost: float) -> Quantizer | None:
        """After its cost was measured. None if its grid turned out to be no constant."""
        if site.codes not in self._formats:
            return None
        loss, fmt = self._losses[site.codes], self._formats[site.codes]
        clipped = loss.clipped / max(loss.count, 1)
        return Quantizer(site.node, site.tensor, site.kind, fmt, loss.decibels, clipped, loss.used, cost)

    def distance(self, results: Store, baseline: Store, offset: int = 0) -> float:
        """In the worst output, sample and part. In `results` the samples start at `offset`."""
        errors = (
            error_of(self._layout, name, sample, results.get(name, offset + sample), baseline.get(name, sample))
            for name in self._results
            if name in baseline
            for sample in self.samples
        )
        return max(errors, default=math.inf)

    def _values(self, site: Site, sample: int) -> Array:
        name = self.floats[site.codes]
        return self.exact.get(name, sample) if name in self.exact else self.model.weight(name)

    def _error(self, site: Site, sample: int) -> Array:
        """What the quantizer adds to its tensor. Its losses are noted on the way."""
        model, values = self.lowered, self._values(site, sample)
        grid = Grid.dynamic(values) if site.dynamic else grid_of(model, site.quantize or site.readers[0], values.shape)
        if grid is None:
            return np.zeros((), values.dtype)
        back = grid_of(model, site.readers[0], values.shape) or grid
        stored = model.value(site.codes) if site.quantize is None else None
        with np.errstate(all="ignore"):
            quantized = back.restore(grid.quantize(values) if stored is None else stored)
            self._losses[site.codes].add(values, quantized, grid)
        self._formats[site.codes] = "fp8" if "float8" in grid.dtype.name else grid.dtype.name
        return (quantized - values).astype(values.dtype)
