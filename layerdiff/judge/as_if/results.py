"""Changes that can be read off a wrong result itself, without a replay for each."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from layerdiff.graph.model import Model
from layerdiff.judge.as_if import changes
from layerdiff.judge.as_if.changes import Change
from layerdiff.judge.as_if.guesses import Fitted, Guess, rearrangements
from layerdiff.judge.as_if.rewrite import Site
from layerdiff.numerics.formats import Array, is_unquantized_float, widen
from layerdiff.numerics.stats import distance, rms

_PROBE = 257  # elements that are compared before a whole tensor is; a prime, so that it follows no axis
_NEARER = 2  # times, for a guess to be worth its replay


def copies(site: Site, model: Model, others: Mapping[str, Array]) -> Iterator[Change]:
    """Nothing was computed. `others` are the observed tensors of the result's shape."""
    node, observed = site.node, site.observed
    if observed is None:
        return
    if observed.shape == site.result.shape and not observed.any():
        yield changes.Zeros(node)
    operands = {name: site.operands[name] for name in node.inputs if name}
    below = model.reach(node.writes)  # a reader may well hand the wrong result on as it is
    for name, value in {**operands, **others}.items():
        if name not in below and getattr(value, "shape", None) == observed.shape and _is_nearer(site, value):
            yield changes.OtherTensor(node, name, model.producer.get(name))


def of_result(site: Site) -> Iterator[Guess]:
    """The right result, spoiled afterwards."""
    node, observed, right = site.node, site.observed, site.result
    if observed is None or observed.shape != right.shape:
        return
    yield from (each for each in rearrangements(node, None, right) if _is_nearer(site, each.on(right)))
    if not is_unquantized_float(right):
        return
    for axis in range(right.ndim):
        written = observed.any(axis=tuple(each for each in range(right.ndim) if each != axis))
        blank = np.flatnonzero(~written)
        if 0 < blank.size == np.ptp(blank if blank.size else [0]) + 1 < written.size:
            yield changes.PartLeftOut(node, None, axis, int(blank[0]), int(blank[-1]) + 1)
    finite = np.isfinite(right) & np.isfinite(observed)
    ours, theirs = widen(observed)[finite], widen(right)[finite]
    if theirs.any() and _is_nearer(site, right * (np.vdot(ours, theirs) / np.vdot(theirs, theirs))):
        yield Fitted(partial(changes.Scaled, node, None), 1.0, 1.0)
    if ours.size and _is_nearer(site, right + np.mean(ours - theirs)):
        yield Fitted(partial(changes.Offset, node, None), 0.0, rms(theirs) or 1.0)


def _is_nearer(site: Site, value: Array) -> bool:
    """Than the right result is, to the observed one."""
    observed, right = site.observed, site.result
    assert observed is not None
    if value.dtype.kind in "USOc" or observed.dtype.kind in "USOc":
        return False
    stride = 1 + observed.size // _PROBE
    error = distance(right, observed) if right.shape == observed.shape else math.inf
    if distance(value.flat[::stride], observed.flat[::stride]) > max(error, 0.1):
        return False
    return _NEARER * distance(value, observed) < min(error, 1.0)
