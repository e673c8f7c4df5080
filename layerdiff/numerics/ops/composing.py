"""Building a fused operator's kernel from those of its steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from layerdiff.numerics.formats import FP32, Array
from layerdiff.numerics.ops import norms, pointwise, products
from layerdiff.numerics.ops.base import Algorithm, Call, Computed, Unsupported, summing

_OPSET = 23  # the first that has all of the steps


def refuse_unknown(call: Call, *attributes: str, inputs: int) -> None:
    """These operators gain attributes and operands with each release. One that is ignored would blame a sound node."""
    if not set(call.attributes) <= set(attributes) or any(each is not None for each in call.inputs[inputs:]):
        raise Unsupported


def step(op: str, *inputs: Any, **attributes: Any) -> Computed:
    """One standard operator, by its own kernel."""
    family = next(each for each in (pointwise, products, norms) if op in each.KERNELS)
    return family.KERNELS[op](Call(op, inputs, attributes, _OPSET, 1))


def spread_of(computed: Computed) -> Array:
    return computed.spread() if computed.spread else np.zeros(computed.values[0].shape)


def _drift_of(computed: Computed) -> Array:
    return computed.drift() if computed.drift else spread_of(computed)


def composed(first: Computed, second: Computed, slope: Callable[[], Array | float]) -> Computed:
    """`second` works on the result of `first`, element by element, and passes on its error `slope` times."""

    def in_first(algorithm: Algorithm) -> Algorithm:
        return replace(algorithm, allowance=lambda u: slope() * algorithm.allowance(u) + u * spread_of(second))

    def in_second(algorithm: Algorithm) -> Algorithm:
        def allowance(u: float) -> Array:
            unit = max(u, first.fp32_unit * summing(first.terms, FP32))
            return algorithm.allowance(u) + unit * slope() * spread_of(first)

        return replace(algorithm, allowance=allowance)

    sizes = first.summed_sizes
    return Computed(
        second.values,
        lambda: slope() * spread_of(first) + spread_of(second),
        drift=lambda: slope() * _drift_of(first) + _drift_of(second),
        fp32_unit=max(each.fp32_unit for each in (first, second) if each.spread),
        summed_sizes=(lambda: slope() * sizes() + spread_of(second)) if sizes else None,
        terms=max(first.terms, second.terms),
        equal_terms=first.equal_terms,
        peak=second.peak or first.peak or (lambda: np.abs(first.values[0])),
        result_on_overflow=second.result_on_overflow,
        algorithms=[*map(in_first, first.algorithms), *map(in_second, second.algorithms)],
    )


def plus(product: Computed, term: Array) -> Computed:
    """A product with one more term in its sum."""
    y = product.values[0] + term
    added = Computed([y], lambda: np.abs(y) + np.abs(term), fp32_unit=product.fp32_unit)
    return replace(composed(product, added, lambda: 1.0), parts=(*product.parts, term))


def with_results(call: Call, main: Computed, *further: Computed) -> Computed:
    """The node's first result with those after it, as many as it has."""
    if call.outputs > 1 + len(further):
        raise Unsupported
    others = dict(enumerate(further[: call.outputs - 1], start=1))
    return replace(main, values=[*main.values, *(each.values[0] for each in others.values())], others=others)
