"""A stretch replayed with rounding noise, which measures an allowance where there is no formula for one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.data.store import as_array
from layerdiff.graph.model import Node
from layerdiff.graph.operators import Trait
from layerdiff.judge.evaluate import CannotReplay
from layerdiff.judge.replay import FEW_CONSTANTS, Replay, asked_for, decides, multiplies
from layerdiff.numerics.formats import FP32, TF32, Array, Format, is_unquantized_float, whole, widen
from layerdiff.numerics.ops.base import FP32_UNIT, MASK, Computed, summing
from layerdiff.numerics.peers import among_peers
from layerdiff.numerics.stats import gap, rms

TIES = 8  # times harder that decisions are pushed, since two pairs of trials flip only the nearest ties
_TAILS = 4  # times what a few replays moved an operand by, since every element has to stay within it
_PAIRS = 2  # of opposite trials, so that a near-tie flips in one of the two
_PROBE = 2.0**-14  # large against the FP32 rounding of the evaluator, small enough to act linearly
_DECISION_PUSH = 4  # half roundings: of the operand, and of what it is compared with or divided by
_STEEPEST = 100  # times a result's size; a steeper response is a decision inside the node, and no rounding


@dataclass
class Noise:
    """How far honest rounding moved each tensor of interest in a few trials."""

    moved: dict[str, Array] = field(default_factory=dict)
    flipped: bool = False  # some decision came out differently

    def slack(self, name: str, values: Array) -> Array:
        """How far any element of this operand of a decision may have been moved."""
        return _TAILS * (self.moved[name] + among_peers(self.moved[name], widen(values))[0])


def noise_of(replay: Replay, fmt: Format, boost: float = 1.0, *, in_constants: bool = False) -> Noise:
    """Push every result, and every operand of a decision, by what rounding in `fmt` may cost it.

    `in_constants` pushes the decisions among constants too, which a build makes once and for all.
    """
    noise, last = Noise(), replay.stretch.last
    for seed in range(_PAIRS):
        for sign in (boost, -boost):
            trial = _Trial(replay, noise, fmt, np.random.default_rng(seed), sign)
            try:
                values = replay.walk(trial.step, folding=not in_constants)
            except CannotReplay:  # a decision changed a shape
                noise.flipped, values = True, replay.values
            for name in (*replay.stretch.targets, *(last.reads if decides(last) else ())):
                exact, moved = replay.exact(name), as_array(values[name])
                noise.flipped |= moved.shape != exact.shape
                usable = moved.shape == exact.shape and exact.dtype.kind not in "USc"
                distance = np.nan_to_num(np.abs(gap(moved, exact)), posinf=0) if usable else np.zeros(exact.shape)
                noise.moved[name] = np.maximum(noise.moved.get(name, 0.0), distance)
    return noise


@dataclass
class _Trial:
    """One replay. The opposite trial has the same `random`, and the other `sign`."""

    replay: Replay
    noise: Noise
    format: Format
    random: np.random.Generator
    sign: float

    def step(self, node: Node, operands: dict[str, Any]) -> list[Any]:
        replay, fmt = self.replay, self.format
        coarse = fmt is not FP32 and (fmt is not TF32 or multiplies(node))
        size = self.sign * (fmt.unit if coarse else FP32_UNIT) / 2
        if node.index in replay.decided or (node.index in replay.folded and decides(node)):
            return self._decide(node, operands, size)
        computed = replay.evaluator.compute(node, operands)[0]
        if not (computed.spread or computed.probe) or _counts(operands, computed):
            return computed.values
        if computed.spread is None:
            return self._probe(node, operands, computed, size)
        result, *others = computed.values
        if result.size <= FEW_CONSTANTS and replay.model.static.issuperset(node.writes):
            return computed.values
        spread = np.nan_to_num(computed.spread(), posinf=0) * summing(computed.terms, fmt if coarse else FP32)
        if costlier := asked_for(computed) or next((each for each in computed.algorithms if each.usual), None):
            spread = spread + np.nan_to_num(costlier.allowance(0.0), posinf=0) * abs(self.sign / size) / 2
        return [result + size * spread * (np.abs(result) < MASK) * self._signs(spread.shape), *others]

    def _signs(self, shape: tuple[int, ...]) -> Array:
        return self.random.integers(0, 2, shape, np.int8) * 2 - 1

    def _decide(self, node: Node, operands: dict[str, Any], size: float) -> list[Any]:
        pushed = operands | dict(self._pushed(node, operands, _DECISION_PUSH * size))
        results = self.replay.evaluator.values(node, pushed)
        for now, before in zip(results, self.replay.decided.get(node.index, ()), strict=False):
            if not is_unquantized_float(now) or node.has(Trait.STEPS):
                self.noise.flipped |= not np.array_equal(now, before)
        return results

    def _pushed(self, node: Node, operands: Mapping[str, Any], size: float) -> Iterator[tuple[str, Array]]:
        """Operands moved by a relative `size`. Parameters and whole numbers are exact, so they stay."""
        for position, (name, value) in enumerate(operands.items()):
            few_constants = name in self.replay.model.static and np.size(value) <= FEW_CONSTANTS
            parameter = position and (node.has(Trait.QUANTIZES) or few_constants)
            if is_unquantized_float(value) and not parameter and not whole(value):
                yield name, widen(value) * (1 + size * self._signs(value.shape))

    def _probe(self, node: Node, operands: dict[str, Any], computed: Computed, size: float) -> list[Any]:
        """For an opaque node: its measured response to its operands, and rounding at its own scale."""
        try:
            pushed = operands | dict(self._pushed(node, operands, _PROBE))
            probed = self.replay.evaluator.values(node, pushed)
        except CannotReplay:
            probed = computed.values
        results = []
        for exact, moved in zip(computed.values, probed, strict=True):
            if is_unquantized_float(exact):
                exact = widen(exact)
                scale = np.abs(exact) + rms(exact)
                response = gap(moved, exact) / _PROBE if np.shape(moved) == exact.shape else 0.0
                moves = np.clip(response, -_STEEPEST * scale, _STEEPEST * scale) + scale * self._signs(exact.shape)
                exact = exact + 2 * size * np.nan_to_num(moves, posinf=0, neginf=0)
            results.append(exact)
        return results


def _counts(operands: Mapping[str, Any], computed: Computed) -> bool:
    """Whole numbers that give whole numbers are not rounded. Noise on `1 - mask` would next be times 3e38."""
    floats = [value for value in (*computed.values, *operands.values()) if is_unquantized_float(value)]
    return all(map(whole, floats))
