"""Longer stretches that end in the same node, for a side whose readers may not get what it returns."""

from collections.abc import Iterator

import numpy as np

from layerdiff.data.store import Store
from layerdiff.graph.model import Model
from layerdiff.graph.operators import Trait
from layerdiff.judge.judgement import Assumptions, Judgement, Reason, Status, Why
from layerdiff.judge.stretch import LONG_STRETCH, Stretch
from layerdiff.numerics.formats import is_unquantized_float

_RECOMPUTED_DEPTH = 3  # nodes that compute; a rotary embedding is two products and their sum, and may be scaled
_LARGEST_RECOMPUTED = 0.5  # own error; a sum that cancels further has no digit left, and is not worth three replays
_SCALE_OF_A_COPY = 2  # times its limit; two copies may round a constant differently, and else differ at random


def stretches(
    model: Model, stretch: Stretch, inputs: Store, sample: int, assumed: Assumptions, unsound: Judgement
) -> Iterator[tuple[str, Stretch]]:
    """Each with the words for its hypothesis, the shortest first."""
    if assumed.fuses and unsound.reason == Reason(Why.BROKEN_INPUTS):
        yield from (("an operand read before it overflowed", each) for each in _finite(model, stretch, inputs, sample))
    # A product reads each operand many times, so it gets them from memory.
    elif assumed.recomputes and _may_be_a_copy(unsound) and not stretch.last.has(Trait.PRODUCT):
        yield from (("an operand computed twice", each) for each in _cheap(model, stretch, inputs))


def _may_be_a_copy(unsound: Judgement) -> bool:
    if unsound.status is not Status.FAULT or unsound.reason:
        return False
    return (unsound.own_error or 0) < _LARGEST_RECOMPUTED and unsound.scale <= _SCALE_OF_A_COPY


def _finite(model: Model, stretch: Stretch, inputs: Store, sample: int) -> Iterator[Stretch]:
    """From above the infinities. A fused kernel holds in FP32 what overflows only as it is returned."""
    store, known = stretch.store, {*inputs.names, *stretch.store.names}
    for _ in range(LONG_STRETCH):
        values = {name: store.get(name, sample) for name in stretch.sources if name in store and name in model.producer}
        broken = {name for name, value in values.items() if is_unquantized_float(value) and np.isinf(value).any()}
        if not broken:
            yield stretch
            return
        known -= broken
        stretch = Stretch.of(model, stretch.targets, store, known)


def _cheap(model: Model, stretch: Stretch, inputs: Store) -> Iterator[Stretch]:
    """A compiler may compute a cheap operand twice, to return it and to use it, and round the two differently.

    Each step up makes the allowance wider and may take in a fault, so the nearest arithmetic is tried by itself first.
    """
    known, front = {*inputs.names, *stretch.store.names}, stretch.sources
    steps = [{name for name in front if _is_cheap_arithmetic(model, name)}]
    for _ in range(_RECOMPUTED_DEPTH):
        passed, front = _step_up(model, front)
        steps.append(steps[-1] | passed)
    for twice in dict.fromkeys(frozenset(step) for step in steps if step):
        longer = Stretch.of(model, stretch.targets, stretch.store, known - twice)
        if not all(node.has(Trait.CHEAP, Trait.EXACT) for node in longer.working if node not in stretch.nodes):
            return
        yield longer


def _is_cheap_arithmetic(model: Model, name: str) -> bool:
    node = model.producer.get(name)
    return node is not None and name not in model.static and node.has(Trait.CHEAP) and not node.has(Trait.EXACT)


def _step_up(model: Model, front: list[str]) -> tuple[set[str], list[str]]:
    """The tensors from these up to the nearest cheap arithmetic, through what only moves values; and where to go on.

    It ends at a sum, since the rounding of its terms is all that two copies of it differ by.
    """
    passed, above, pending = set[str](), [], list(front)
    while pending:
        node = model.producer.get(name := pending.pop())
        if node is None or name in passed or name in model.static or not node.has(Trait.CHEAP, Trait.EXACT):
            continue
        passed.add(name)
        if node.has(Trait.EXACT):
            pending += node.reads
        elif not node.has(Trait.SUM):
            above += node.reads
    return passed if any(_is_cheap_arithmetic(model, name) for name in passed) else set(), above
