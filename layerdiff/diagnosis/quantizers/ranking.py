"""The quantizers in the order of their costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.core.report import Quantizer
from layerdiff.core.vocabulary import QuantizerKind
from layerdiff.diagnosis.limit import Standing
from layerdiff.diagnosis.quantizers.costs import Weighed, weigh_all, weigh_costliest
from layerdiff.diagnosis.quantizers.errors import Errors
from layerdiff.diagnosis.screening import spread
from layerdiff.graph.files import weight_bytes
from layerdiff.graph.model import Model
from layerdiff.graph.origin import module_of
from layerdiff.graph.quantizers import Site

MOST_SAMPLES = 8
_QUICK = 32 << 30  # bytes that the trials of all quantizers may touch, which takes a CPU some ten seconds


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
    errors = Errors(session.with_inputs(session.inputs.select(session.scratch.new("inputs"), numbers)))
    outputs = [name for name in session.scope.results if name in overall.expected]
    reference = session.store(*({name: overall.expected.get(name, each) for name in outputs} for each in numbers))
    residue = max(errors.distance(errors.exact, at, reference, at) for at in range(len(numbers)))
    trials = len(numbers) * sum(len(block.sites) for block in errors.blocks)
    is_quick = trials * (weight_bytes(errors.model) + sum(errors.session.sizes.values())) <= _QUICK
    pairs = [(site, each) for each in (weigh_all if is_quick else weigh_costliest)(errors) for site in each.sites]
    rows = [(site, _row(errors, site, weighed)) for site, weighed in pairs if site.codes in errors.losses]
    unknown = [*errors.unknown, *(site for site, _ in pairs if site.codes not in errors.losses)]
    return Ranking(sorted(rows, key=lambda pair: (-(pair[1].cost or 0), pair[1].snr_db)), unknown, residue)


def _row(errors: Errors, site: Site, weighed: Weighed) -> Quantizer:
    """The members of a group get equal shares of its squared cost."""
    loss, share = errors.losses[site.codes], 1 / math.sqrt(len(weighed.sites))
    return Quantizer(
        site.node,
        site.tensor,
        site.kind,
        errors.formats[site.codes],
        loss.decibels,
        loss.clipped / max(loss.count, 1),
        loss.used,
        cost=share * weighed.cost,
        worst_cost=share * weighed.worst,
        estimated=len(weighed.sites) > 1 or len(weighed.errors) < len(errors.session.samples),
        module=_module(errors.session.model, site),
    )


def _module(original: Model, site: Site) -> str | None:
    """That of the node which writes an activation, or which reads a weight."""
    if site.kind is QuantizerKind.ACTIVATION:
        nodes = [original.producer[site.tensor]] if site.tensor in original.producer else []
    else:
        nodes = original.consumers.get(site.tensor, [])
    return next(filter(None, map(module_of, nodes)), None)
