"""The allowance of an operator that is evaluated by ONNX's definition of it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from layerdiff.graph.model import Node
from layerdiff.judge.control import Step
from layerdiff.numerics.formats import Array, is_unquantized_float, whole, widen
from layerdiff.numerics.ops.base import Computed

_NUDGE = 2.0**-20  # large against a Cast to FP32 inside the definition, small enough to act linearly
_NUDGED_RUNS = 3  # in one, the nudges of an element may cancel


def with_spreads(
    results: list[Any], compute: Callable[[Node, dict[str, Any]], Computed], run: Callable[[Step], list[Any]]
) -> Computed:
    """Rounding inside a definition may cost far more than its operands' does, so each of its nodes is nudged.

    `run` goes through the definition with the step that it is given.
    """
    random = np.random.default_rng(0)

    def nudging(inner: Node, operands: dict[str, Any]) -> list[Any]:
        computed = compute(inner, operands)
        first, *others = computed.values
        if computed.spread and not whole(first):
            first = first + _NUDGE * np.nan_to_num(computed.spread()) * random.choice([-1, 1], first.shape)
        return [np.asarray(first), *others] if computed.spread else computed.values

    @functools.cache
    def nudged() -> list[list[Any]]:
        return [run(nudging) for _ in range(_NUDGED_RUNS)]

    def spread(position: int) -> Array:
        exact = widen(results[position])
        moved = [np.nan_to_num(np.abs(widen(each[position]) - exact), posinf=0) for each in nudged()]
        return np.abs(exact) + np.max(moved, axis=0) / _NUDGE

    first, *others = (Computed(results, functools.partial(spread, at), probe=True) for at in range(len(results)))
    first.others = dict(enumerate(others, 1))
    return first if all(map(is_unquantized_float, results)) else Computed(results, probe=True)
