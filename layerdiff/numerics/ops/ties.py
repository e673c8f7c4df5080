"""Results that jump where a float crosses a threshold inside an operator."""

from collections.abc import Callable

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Algorithm

NEAR_TIE = "near-tie"
# Of the step to the other side. Every element may take it, and an error that leans may use half its allowance.
_WHOLE_STEP = 2


def near_tie(rounding: Callable[[float], Array], step: Callable[[float], Array]) -> Algorithm:
    """Allows `rounding` everywhere, and the `step` of each element that a format's unit could take across."""
    return Algorithm(NEAR_TIE, lambda u: rounding(u) + _WHOLE_STEP * step(u), leans=1.0, coarse=True)
