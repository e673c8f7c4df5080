"""A stretch replayed with its operands rounded, which reproduces what a narrow format does to them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.graph.model import Node
from layerdiff.graph.operators import Trait
from layerdiff.judge.replay import Replay
from layerdiff.numerics.formats import (
    CHUNK,
    CONVERTED_SIZES,
    DTYPES,
    TF32,
    Array,
    Format,
    Mode,
    extreme_sizes,
    is_unquantized_float,
    past_whole_numbers,
    round_to,
    widen,
)

_MODE_NAMES = {Mode.EVEN: "rounded to even", Mode.AWAY: "rounded", Mode.ZERO: "truncated", Mode.CLAMP: "clamped"}


@dataclass(frozen=True)
class Rounding:
    """How a replay rounds operands: the first of each node, the others, and the constants if they differ."""

    format: Format
    first: Mode = Mode.EVEN
    others: Mode = Mode.EVEN
    constants: Mode | None = None

    @property
    def only_factors(self) -> bool:
        """TF32 touches the two factors of a product, and nothing else."""
        return self.format is TF32

    @property
    def truncates(self) -> bool:
        return Mode.ZERO in (self.first, self.others)

    @property
    def name(self) -> str:
        if self.constants:
            return "weights held within {:.0e} and {:,.0f}".format(*CONVERTED_SIZES[self.constants])
        if self.first is self.others:
            return f"operands {_MODE_NAMES[self.first]}"
        return f"data {_MODE_NAMES[self.first]}, weights {_MODE_NAMES[self.others]}"


@dataclass
class Variant:
    """A replay with rounded operands, and what that rounding met."""

    values: dict[str, Any] = field(default_factory=dict)
    range_left: bool = False
    whole_numbers_lost: bool = False
    extreme_constants: bool = False  # some converter would have moved one


def variant_of(replay: Replay, rounding: Rounding) -> Variant:
    variant = Variant()

    def rounded(name: str, value: Any, mode: Mode) -> Any:
        if not is_unquantized_float(value):
            return value
        constant = name in replay.model.static
        mode = rounding.constants if constant and rounding.constants else mode
        if rounding.only_factors:
            return round_to(value, rounding.format, mode)
        sizes = extreme_sizes(np.asarray(value))
        if mode in CONVERTED_SIZES and _lie_within(sizes, mode):
            mode = Mode.EVEN
        result = value if _needs_no_copy(value, rounding.format, mode) else round_to(value, rounding.format, mode)
        variant.range_left |= sizes[1] > rounding.format.largest
        variant.extreme_constants |= constant and not _lie_within(sizes, Mode.CAUTIOUS_CONVERTER)
        if sizes[1] > 2.0**rounding.format.bits and past_whole_numbers(widen(value), rounding.format):
            variant.whole_numbers_lost |= not np.array_equal(result, value)
        return result

    def step(node: Node, operands: dict[str, Any]) -> list[Any]:
        if rounding.only_factors:
            names = node.inputs[:2] if node.has(Trait.PRODUCT) else []
            names = node.reads[:3] if node.has(Trait.HOLDS_PRODUCTS) else names  # as queries, keys and values
        elif node.op == "Gather":  # only the rows that it picks, of a table that may be huge
            return [rounded(node.inputs[0], replay.evaluator.values(node, operands)[0], rounding.first)]
        elif node.op in ("Resize", "Upsample") or node.has(Trait.QUANTIZED):
            names = node.inputs[:1]  # scales stay exact
        else:
            names = list(operands)
        for position, name in enumerate(names):
            operands[name] = rounded(name, operands[name], rounding.others if position else rounding.first)
        return replay.evaluator.values(node, operands)

    values = replay.walk(step)
    variant.values = {name: values[name] for name in replay.stretch.last.writes}
    return variant


def _needs_no_copy(value: Array, fmt: Format, mode: Mode) -> bool:
    """Whether it is large, and in that format already."""
    is_held_so = fmt.name in DTYPES and value.dtype == DTYPES[fmt.name]
    return is_held_so and value.size > CHUNK and mode not in CONVERTED_SIZES


def _lie_within(sizes: tuple[float, float], converter: Mode) -> bool:
    """Whether that converter leaves values between these sizes as they are."""
    least, greatest = CONVERTED_SIZES[converter]
    return least <= sizes[0] and sizes[1] <= greatest
