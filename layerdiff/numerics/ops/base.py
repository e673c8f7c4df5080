"""What an operator takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerdiff.numerics.formats import Array

# FP32 kernels use fast division, square roots and polynomials: a few units in the last place, not half of one.
FP32_UNIT = 2.0**-21


@dataclass
class Call:
    """One use of an operator: its operands, with floats in float64 and absent ones None, and its attributes."""

    op: str
    inputs: Sequence[Any]
    attributes: Mapping[str, Any]
    opset: int
    outputs: int

    def optional(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)


@dataclass
class Algorithm:
    """A legitimate way to compute an operator that costs more than its format's rounding."""

    name: str
    allowance: Callable[[float], Array]  # from the format's unit
    on_cpu: bool = True


@dataclass
class Computed:
    """Exact results, and what rounding can do to the first of them.

    Rounding operands and result by a relative `u` moves each element by about `u * spread()`.
    With no `spread` the operator only moves values about; with `probe`, its spread has to be measured.
    """

    values: list[Any]
    spread: Callable[[], Array] | None = None
    probe: bool = False
    terms: int = 1  # the length of its sums
    peak: Callable[[], Array] | None = None  # the largest intermediate behind each element
    result_on_overflow: Array | float | None = None  # finite, though such an intermediate overflowed
    algorithms: list[Algorithm] = field(default_factory=list)


class Unsupported(Exception):
    """This form of the operator is left to another evaluator."""


Kernel = Callable[[Call], Computed]
