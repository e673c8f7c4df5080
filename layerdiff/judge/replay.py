"""Computing a stretch again: exactly, with rounded operands, or with rounding noise."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from layerdiff.data.store import Store, as_array
from layerdiff.graph.model import Node, subgraphs
from layerdiff.graph.operators import Trait
from layerdiff.judge.evaluate import CannotReplay, Evaluator
from layerdiff.judge.integers import with_integer_bias
from layerdiff.judge.judgement import Reason, Why
from layerdiff.judge.stretch import Stretch
from layerdiff.numerics.formats import (
    CONVERTED_SIZES,
    FP32,
    TF32,
    Array,
    Format,
    Mode,
    is_unquantized_float,
    past_whole_numbers,
    round_to,
    storage,
    whole,
    widen,
)
from layerdiff.numerics.ops.base import FP32_UNIT, IEEE_UNIT, Computed, summing
from layerdiff.numerics.peers import among_peers
from layerdiff.numerics.stats import gap, rms

_WHOLE_TYPES = {helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bBhHiIqQ"}  # bool and the integers
_MODE_NAMES = {Mode.EVEN: "rounded to even", Mode.AWAY: "rounded", Mode.ZERO: "truncated", Mode.CLAMP: "clamped"}
_FEW_CONSTANTS = 8  # up to this many are parameters, such as scales and sizes, which runtimes keep exact
_VARIANTS_KEPT = 3  # those of one format's hypotheses
_PAIRS = 2  # of opposite trials, so that a near-tie flips in one of the two
_PROBE = 2.0**-14  # large against the FP32 rounding of the evaluator, small enough to act linearly


def multiplies(node: Node) -> bool:
    """Whether a GPU may run some of this node in TF32."""
    return node.has(Trait.PRODUCT, Trait.HOLDS_PRODUCTS) or not node.standard or any(subgraphs(node.proto))


def decides(node: Node) -> bool:
    """Whether a small change to a float input can change this node's result by a whole step."""
    if node.op == "Cast":
        return node.attributes.get("to") in _WHOLE_TYPES
    return (
        node.has(Trait.RANKS, Trait.STEPS, Trait.QUANTIZES)
        or node.op in ("NonMaxSuppression", "QGemm")
        or node.op.startswith("QLinear")
    )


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


@dataclass
class Noise:
    """How far honest rounding moved each tensor of interest in a few trials."""

    moved: dict[str, Array] = field(default_factory=dict)
    flipped: bool = False  # some decision came out differently


class Replay:
    """One stretch on one sample: exactly, with rounded operands, or with rounding noise."""

    def __init__(
        self, evaluator: Evaluator, stretch: Stretch, inputs: Store, sample: int, integer_bias: bool = False
    ) -> None:
        self.integer_bias = integer_bias
        self.evaluator, self.model, self.stretch = evaluator, evaluator.model, stretch
        self.feeds = {name: self._observed(name, inputs, sample) for name in stretch.sources}
        self.values: dict[str, Any] = {}  # the last node's inputs and outputs
        self.single = True  # only the last node can round
        self.fp32_unit = IEEE_UNIT  # of the operator that FP32 kernels compute least closely
        self._inputs, self._sample = inputs, sample
        self._variants: dict[Rounding, Variant] = {}
        self.decided: dict[int, list[Any]] = {}  # the exact results of the decisions before the last node
        self._noise: dict[tuple[str, float], Noise] = {}
        self.values = self._walk(self._exactly)

    def _observed(self, name: str, inputs: Store, sample: int) -> Any:
        store = inputs if name in inputs else self.stretch.store
        spec = self.model.specs.get(name)
        if name not in store:
            if spec and spec.optional:
                return None
            raise CannotReplay(Reason(Why.UNKNOWN_INPUT, name))
        value = store.get(name, sample)
        # Files and older engines hand integers back in other types.
        if spec and spec.dtype is not None and spec.dtype != value.dtype and spec.dtype.kind not in "OUS":
            return value if is_unquantized_float(np.zeros((), spec.dtype)) else value.astype(spec.dtype)
        return value

    def _walk(self, step: Callable[[Node, dict[str, Any]], list[Any]]) -> dict[str, Any]:
        values, nodes = dict(self.feeds), self.stretch.nodes
        last_read = {name: node.index for node in nodes for name in node.reads}
        for node in nodes:
            if unknown := [name for name in node.reads if name not in values and name not in self.model.initializers]:
                raise CannotReplay(Reason(Why.UNKNOWN_INPUT, unknown[0]))
            operands = {name: values[name] if name in values else self.model.weight(name) for name in node.reads}
            operands = with_integer_bias(self.model, node, operands) if self.integer_bias else operands
            results = dict(zip(node.outputs, step(node, operands), strict=False))
            values |= results
            for name in (*node.reads, *node.outputs):
                if last_read.get(name, -1) <= node.index:
                    values.pop(name, None)
        return operands | results

    def _exactly(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        self.computed, self.source = self.evaluator.compute(node, operands)
        if self.computed.spread or self.computed.probe:
            self.fp32_unit = max(self.fp32_unit, self.computed.fp32_unit)
        if node is not self.stretch.last:
            deciding = decides(node) and (
                any(map(is_unquantized_float, operands.values())) or node.has(Trait.QUANTIZED)
            )
            if deciding:
                self.decided[node.index] = self.computed.values
            rounds = self.computed.spread or self.computed.probe
            if deciding or (rounds and not self._is_plain_constant(node, self.computed)):
                self.single = False
            if rounds and self._is_plain_constant(node, self.computed):  # its rounding comes on top
                self.fp32_unit = FP32_UNIT
        return self.computed.values

    def _is_plain_constant(self, node: Node, computed: Computed) -> bool:
        """A weight that is cast, or a few numbers. A table that is computed, such as of sines, errs like any result."""
        if not self.model.static.issuperset(node.writes):
            return False
        return node.has(Trait.ROUNDS_ONCE) or as_array(computed.values[0]).size <= _FEW_CONSTANTS

    def exact(self, name: str) -> Array:
        return as_array(self.values[name])

    def with_operands(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        return self._walk(lambda node, operands: self.evaluator.compute(node, change(operands))[0].values)

    def may_read_otherwise(self, fmt: Format, fuses: bool) -> bool:
        """Whether the last node can have read other values than those that were seen, by a rounding to `fmt`.

        An operand may be rounded for it, or, on a side that `fuses`, reach it unrounded.
        """
        floats = [name for name in self.stretch.last.reads if is_unquantized_float(self.values[name])]
        if not self.single or (fuses and any(self._was_rounded(name, fmt) for name in floats)):
            return True
        return any(fmt not in storage(self.values[name]) for name in floats)

    def _was_rounded(self, name: str, fmt: Format) -> bool:
        """False only for an input that the format holds, and for what is picked from one."""
        while (node := self.model.producer.get(name)) is not None:
            if len(node.reads) != 1 or not (node.has(Trait.EXACT, Trait.CLAMPS) or node.op == "Cast"):
                return True
            [name] = node.reads
        value = self._inputs.get(name, self._sample) if name in self._inputs else None
        return not is_unquantized_float(value) or fmt not in storage(as_array(value))

    def variant(self, rounding: Rounding) -> Variant:
        """Only the latest few are kept, since each is as large as the result."""
        if rounding not in self._variants:
            self._variants = dict(list(self._variants.items())[-_VARIANTS_KEPT + 1 :])
            variant = Variant()
            values = self._walk(lambda node, operands: self._with_rounded(node, operands, rounding, variant))
            variant.values = {name: values[name] for name in self.stretch.last.writes}
            self._variants[rounding] = variant
        return self._variants[rounding]

    def _with_rounded(self, node: Node, operands: dict[str, Any], rounding: Rounding, variant: Variant) -> list[Any]:
        def rounded(name: str, value: Any, mode: Mode) -> Any:
            constant = name in self.model.static
            if not is_unquantized_float(value):
                return value
            result = round_to(value, rounding.format, rounding.constants if constant and rounding.constants else mode)
            if not rounding.only_factors:
                _note_losses(variant, value, result, rounding.format, constant=constant)
            return result

        if rounding.only_factors:
            names = node.inputs[:2] if node.has(Trait.PRODUCT) else []
        elif node.op == "Gather":  # only the rows that it picks, of a table that may be huge
            return [rounded(node.inputs[0], self.evaluator.compute(node, operands)[0].values[0], rounding.first)]
        elif node.op in ("Resize", "Upsample") or node.has(Trait.QUANTIZED):
            names = node.inputs[:1]  # scales stay exact
        else:
            names = list(operands)
        for position, name in enumerate(names):
            operands[name] = rounded(name, operands[name], rounding.others if position else rounding.first)
        return self.evaluator.compute(node, operands)[0].values

    def slack(self, name: str, fmt: Format) -> Array:
        """How far rounding in the stretch may move each element of one of the last node's operands."""
        moved = self.noise(fmt).moved[name]
        return moved + among_peers(moved, widen(self.values[name]))[0]

    def noise(self, fmt: Format, boost: float = 1.0) -> Noise:
        """Push every result, and every operand of a decision, by what rounding in `fmt` may cost it."""
        if (fmt.name, boost) not in self._noise:
            noise = self._noise[fmt.name, boost] = Noise()
            for seed in range(_PAIRS):
                for sign in (boost, -boost):
                    self._trial(noise, fmt, np.random.default_rng(seed), sign)
        return self._noise[fmt.name, boost]

    def _trial(self, noise: Noise, fmt: Format, random: np.random.Generator, sign: float) -> None:
        def step(node: Node, operands: dict[str, Any]) -> list[Any]:
            coarse = fmt is not FP32 and (fmt is not TF32 or multiplies(node))
            size = sign * (fmt.unit / 2 if coarse else FP32_UNIT / 2)
            if node.index in self.decided:
                pushed = operands | dict(self._pushed(node, operands, 4 * size, random))
                results = self.evaluator.compute(node, pushed)[0].values
                before = self.decided[node.index]
                noise.flipped |= not all(
                    np.array_equal(a, b)
                    for a, b in zip(results, before, strict=True)
                    if not is_unquantized_float(a) or node.has(Trait.STEPS)
                )
                return results
            computed = self.evaluator.compute(node, operands)[0]
            if computed.probe:
                return self._probed(node, operands, computed, size, random)
            if computed.spread is None or (
                computed.values[0].size <= _FEW_CONSTANTS and self.model.static.issuperset(node.writes)
            ):
                return computed.values
            spread = np.nan_to_num(computed.spread(), posinf=0) * summing(computed.terms, fmt if coarse else FP32)
            return [computed.values[0] + size * spread * _signs(random, spread.shape), *computed.values[1:]]

        try:
            values = self._walk(step)
        except CannotReplay:  # a decision changed a shape
            noise.flipped = True
            values = self.values
        for name in (*self.stretch.targets, *(self.stretch.last.reads if decides(self.stretch.last) else ())):
            exact, moved = self.exact(name), as_array(values[name])
            noise.flipped |= moved.shape != exact.shape
            usable = moved.shape == exact.shape and exact.dtype.kind not in "USc"
            distance = np.nan_to_num(np.abs(gap(moved, exact)), posinf=0) if usable else np.zeros(exact.shape)
            noise.moved[name] = np.maximum(noise.moved.get(name, 0.0), distance)

    def _pushed(
        self, node: Node, operands: Mapping[str, Any], size: float, random: np.random.Generator
    ) -> Iterator[tuple[str, Array]]:
        """Operands moved by a relative `size`. Parameters and whole numbers are exact, so they stay."""
        for position, (name, value) in enumerate(operands.items()):
            parameter = position and (
                node.has(Trait.QUANTIZES) or (name in self.model.static and np.size(value) <= _FEW_CONSTANTS)
            )
            if is_unquantized_float(value) and not parameter and not whole(value):
                yield name, widen(value) * (1 + size * _signs(random, value.shape))

    def _probed(
        self, node: Node, operands: dict[str, Any], computed: Computed, size: float, random: np.random.Generator
    ) -> list[Any]:
        """For an opaque node: its measured response to its operands, and rounding at its own scale."""
        try:
            pushed = operands | dict(self._pushed(node, operands, _PROBE, random))
            probed = self.evaluator.compute(node, pushed)[0].values
        except CannotReplay:
            probed = computed.values
        results = []
        for exact, moved in zip(computed.values, probed, strict=True):
            if is_unquantized_float(exact):
                exact = widen(exact)
                response = gap(moved, exact) / _PROBE if np.shape(moved) == exact.shape else 0.0
                own = (np.abs(exact) + rms(exact)) * _signs(random, exact.shape)
                # A jump is a decision inside the node; it does not grow with the format.
                limit = 100 * (np.abs(exact) + rms(exact))
                exact = exact + 2 * size * np.nan_to_num(np.clip(response, -limit, limit) + own, posinf=0, neginf=0)
            results.append(exact)
        return results


def _note_losses(variant: Variant, value: Array, rounded: Array, fmt: Format, *, constant: bool) -> None:
    sizes = np.abs(widen(value[np.isfinite(value)]))
    largest = sizes.max(initial=0)
    variant.range_left |= bool(largest > fmt.largest)
    if largest > 2.0**fmt.bits and past_whole_numbers(widen(value), fmt):
        variant.whole_numbers_lost |= not np.array_equal(rounded, value)
    if constant:
        least, greatest = CONVERTED_SIZES[Mode.CAUTIOUS_CONVERTER]
        variant.extreme_constants |= bool(largest > greatest or ((sizes > 0) & (sizes < least)).any())


def _signs(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.integers(0, 2, shape, np.int8) * 2 - 1
