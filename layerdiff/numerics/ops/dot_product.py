"""Scaled dot-product attention, which all attention operators come down to, and what rounding does to it.

An error e in the score of one key moves the result by p * e * (v - y), for that key's probability and value. So a row
that rests on one key is exact however large its scores are, and a near-tie between large scores is not.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import product

import numpy as np

from layerdiff.numerics.formats import FP16, FP16_STEP, FP32, Array, Format, repetitive
from layerdiff.numerics.ops.base import DIVISION_UNIT, MASK, Algorithm, Computed, Unsupported, summing
from layerdiff.numerics.ops.heads import Operand, join_heads
from layerdiff.numerics.ops.pointwise import FAST_TANH

_BLOCK = 1 << 18  # scores that are held at once
_SPLITS = 4  # ways to halve the keys; with fewer, two groups of like keys too often fall into the same half each time
# Half of a drift may lean. The root of the scale is rounded once and used twice, and truncation to TF32 takes 0.7 units
# off each of the second product's factors.
_SCALE_DRIFT, _RESULT_DRIFT = 4, 3
# A row that rests on few keys errs as a whole, by about 0.2 of its spread. This is for six deviations of their mean.
_ROW_DRIFT = 2.4


class Stage(IntEnum):
    """How far the scores have come. The numbers are those of ONNX's `qk_matmul_output_mode`."""

    PRODUCT = 0
    CAPPED = 1
    MASKED = 2
    PROBABILITIES = 3


@dataclass
class Attention:
    """Queries, keys and values are (batch, head, position, size). Each head of keys serves a run of query heads."""

    q: Operand
    k: Operand
    v: Operand
    scale: float | None = None
    softcap: float = 0.0
    biases: Sequence[Array] = ()  # added to the scores, to whose shape they broadcast
    first: Array | int = 0  # the first and the last key that each query sees; they broadcast to (batch, query)
    last: Array | int | None = None
    sinks: Array | None = None  # for each head, the score of one more key, whose value is 0
    padded: Array | bool = False  # the queries whose result is left to the runtime, in the same shape
    joined: bool = False  # whether the result is (batch, position, hidden)
    softmax_format: Format | None = None  # a narrow one that the node asks for
    terms: int = 1  # the length of the sums that made the operands

    def computed(self) -> Computed:
        if not self.k.values.size or not self.q.values.size or self.q.values.shape[1] % self.k.values.shape[1]:
            raise Unsupported
        y, along_scale = self._gathered(lambda block: (block.y, block.along_scale))
        equal = repetitive(self.v.values, zeros_count=False)
        return Computed(
            [y],
            lambda: self._spread,
            drift=lambda: self._drift(y, along_scale),
            parts=(along_scale,),
            fp32_unit=DIVISION_UNIT,
            summed_sizes=lambda: self._spread + self._each(lambda block: block.p @ np.abs(block.v)),
            terms=self._terms,
            equal_terms=equal,
            peak=lambda: self._each(_Block.peak),
            algorithms=list(self._algorithms(equal)),
        )

    def scores(self, stage: Stage) -> Computed:
        def whole(of: Callable[[_Block], Array]) -> Array:
            result = np.empty(self.shape)
            for block in self._blocks():
                result[block.at] = of(block)
            return result

        return Computed(
            [whole(lambda block: block.at_stage(stage))],
            lambda: whole(lambda block: block.spread_at_stage(stage)),
            terms=self._terms,
            peak=lambda: whole(_Block.peak),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the scores."""
        return (*self.q.values.shape[:3], self.k.values.shape[2])

    @cached_property
    def inherited(self) -> list[Array]:
        return [each.inherited() for each in (self.q, self.k, self.v)]

    @property
    def _terms(self) -> int:
        return max(self.terms, *self.k.values.shape[2:])

    @cached_property
    def _spread(self) -> Array:
        return self._each(_Block.spread)

    def _drift(self, y: Array, along_scale: Array) -> Array:
        of_rows = _ROW_DRIFT / math.sqrt(math.prod(self.shape[:3])) * self._spread
        inherited = self._each(_Block.inherited_by_values) if self.v.spread else 0.0
        return np.sqrt((_SCALE_DRIFT * along_scale) ** 2 + (_RESULT_DRIFT * y) ** 2 + of_rows**2) + inherited

    def _algorithms(self, equal: bool) -> Iterator[Algorithm]:
        def allowance(u: float) -> Array:
            unit = max(u, DIVISION_UNIT * summing(self._terms, FP32))
            return unit * self._spread + self._each(lambda block: block.past_first_order(unit))

        def long_sum(rate: float) -> Callable[[float], Array]:
            return lambda u: allowance(u) + self._terms * rate * FP32.unit * self._spread

        def only_factors(u: float) -> Array:
            """Less than the spread. The judge holds an error that is far below its allowance to a stricter shape."""
            return allowance(0.0) + u * self._each(lambda block: block.spread_from(block.capped_spread))

        def fast_tanh(u: float) -> Array:
            return allowance(u) + FAST_TANH * self._each(lambda block: block.response(np.abs(block.capped)))

        yield Algorithm("saturated softmax", allowance, leans=1.0)
        # The rates are those of a matrix product.
        yield Algorithm("long sum", long_sum(1 / 2 if equal else 1 / 8), on_cpu=equal, leans=1.0)
        yield Algorithm("softmax in FP32", only_factors, on_cpu=False)
        if self.softcap:
            yield Algorithm("fast tanh", fast_tanh, on_cpu=False, coarse=True)
        if fmt := self.softmax_format:
            name = f"softmax in {fmt.name.upper()}"
            yield Algorithm(name, lambda u: allowance(max(u, fmt.unit)), leans=1.0, coarse=True)

    def _blocks(self) -> Iterator["_Block"]:
        batch, heads, queries, keys = self.shape
        rows = max(1, _BLOCK // keys)
        together = max(1, rows // queries)
        for sample, head, row in product(range(batch), range(0, heads, together), range(0, queries, rows)):
            yield _Block(self, sample, slice(head, head + together), slice(row, row + rows))

    def _gathered(self, of: Callable[["_Block"], Sequence[Array]]) -> list[Array]:
        """Tensors in the shape of the result, from their parts in each block."""
        results: list[Array] = []
        for block in self._blocks():
            parts = of(block)
            results = results or [np.empty((*self.shape[:3], self.v.values.shape[3])) for _ in parts]
            for result, part in zip(results, parts, strict=True):
                result[block.at] = part
        return [join_heads(each) if self.joined else each for each in results]

    def _each(self, of: Callable[["_Block"], Array]) -> Array:
        return self._gathered(lambda block: [of(block)])[0]


class _Block:
    """Some queries of some heads of one sample, against all keys. Arrays are (head, query, key or size)."""

    def __init__(self, whole: Attention, sample: int, heads: slice, rows: slice) -> None:
        self.whole, self.at = whole, (sample, heads, rows)
        count = whole.shape[1]
        self.at_keys = (sample, np.arange(count)[heads] // (count // whole.k.values.shape[1]))
        self.q, self.k, self.v = whole.q.values[self.at], whole.k.values[self.at_keys], whole.v.values[self.at_keys]
        self.scale = whole.scale or 1 / math.sqrt(self.q.shape[-1])
        self.product = self.scale * self.q @ self.k.swapaxes(1, 2)
        self.capped = whole.softcap * np.tanh(self.product / whole.softcap) if whole.softcap else self.product
        bias = self._bias()
        self.masked = self.capped + bias
        self.best = self.masked.max(-1, keepdims=True)
        sink = -np.inf if whole.sinks is None else whole.sinks[heads, None, None]
        self.top = np.maximum(np.maximum(self.best, sink), np.finfo(np.float64).min)
        self.p = np.exp(self.masked - self.top)
        total = self.p.sum(-1, keepdims=True) + np.exp(sink - self.top)
        self.total = np.where(total == 0, 1.0, total)
        self.p /= self.total
        self.p[np.broadcast_to(np.isneginf(bias).all(-1), self.p.shape[:2])] = 0  # a query that sees no key gives 0
        self.y = self.p @ self.v

    def _of_queries(self, values: Array | int) -> Array:
        batch, _, queries, _ = self.whole.shape
        return np.broadcast_to(values, (batch, queries))[self.at[0], self.at[2], None]

    def _bias(self) -> Array:
        whole, keys = self.whole, np.arange(self.whole.shape[3])
        last = len(keys) if whole.last is None else whole.last
        seen = (keys >= self._of_queries(whole.first)) & (keys <= self._of_queries(last))
        return sum((np.broadcast_to(each, whole.shape)[self.at] for each in whole.biases), np.where(seen, 0, -np.inf))

    @property
    def along_scale(self) -> Array:
        """How the result follows a relative change of the scale."""
        return self._moved_by(self.p * self.capped)

    def _moved_by(self, weights: Array) -> Array:
        return weights @ self.v - weights.sum(-1, keepdims=True) * self.y

    def _squares_moved_by(self, weights: Array) -> Array:
        """The same where each weight has a sign of its own."""
        squared, y = weights * weights, self.y
        return np.abs(squared @ self.v**2 - 2 * y * (squared @ self.v) + squared.sum(-1, keepdims=True) * y * y)

    @cached_property
    def _product_spread(self) -> Array:
        of_q, of_k, _ = self.whole.inherited
        q, k = self.q**2, (self.k**2).swapaxes(1, 2)
        squares = (q + of_q[self.at] ** 2) @ k + q @ (k + (of_k[self.at_keys] ** 2).swapaxes(1, 2))
        return np.sqrt(self.scale**2 * squares + 2 * self.product**2)  # it is rounded before and after it is scaled

    @cached_property
    def capped_spread(self) -> Array:
        if not self.whole.softcap:
            return self._product_spread
        return self._product_spread * (1 - (self.capped / self.whole.softcap) ** 2) + 2 * np.abs(self.capped)

    @cached_property
    def _score_spread(self) -> Array:
        """With the rounding of the bias, of its sum, and of the exponential. A mask that has swallowed it has none."""
        bias = self.masked - self.capped
        squares = self.capped_spread**2 + bias**2 + self.masked**2 * (bias != 0) + (self.masked - self.top) ** 2 + 1
        return np.where(np.abs(self.masked) < MASK, np.sqrt(squares), 1.0)

    def response(self, score_errors: Array) -> Array:
        """Like keys round alike, and share the error of the query, so their errors add up where others cancel.

        That is measured by giving opposite signs to the keys on the two sides of a few planes.
        """
        weights = self.p * score_errors
        planes = np.random.default_rng(0).standard_normal((self.k.shape[-1], _SPLITS))
        heights = (self.k @ planes).swapaxes(1, 2)[:, :, None]
        middles = (self.p @ self.k @ planes).swapaxes(1, 2)[..., None]  # of the keys that each query attends to
        halves = (np.copysign(weights, heights[:, each] - middles[:, each]) for each in range(_SPLITS))
        together = sum(self._moved_by(half) ** 2 for half in halves) / _SPLITS
        return np.sqrt(np.maximum(self._squares_moved_by(weights), together))

    def inherited_by_values(self) -> Array:
        """Values that were projected by the same rounded weights err alike, so nothing averages out."""
        return self.p @ self.whole.inherited[2][self.at_keys]

    def spread(self) -> Array:
        return self.spread_from(self._score_spread)

    def spread_from(self, of_scores: Array) -> Array:
        second_product = np.sqrt(self.p**2 @ self.v**2) + 2 * np.abs(self.y)
        inherited = self.inherited_by_values() if self.whole.v.spread else 0.0
        return self.response(of_scores) + second_product + inherited

    def past_first_order(self, unit: float) -> Array:
        """What is not in proportion to the unit.

        Where scores err by 1 or more, a key that had no weight can take it all. In FP16, small probabilities lose their
        digits. And runtimes differ on padding, and on a row whose keys are all masked by a finite number.
        """
        rise = unit * (self._score_spread + (self.p * self._score_spread).sum(-1, keepdims=True))
        highest = np.exp(np.minimum(self.masked - self.top - np.log(self.total) + rise, 0))
        allowance = np.sqrt(self._squares_moved_by(np.maximum(highest - self.p * (1 + rise), 0)))
        if unit == FP16.unit:
            allowance += np.minimum(self.p, FP16_STEP / 2) @ np.abs(self.v)
        swallowed = np.isfinite(self.best) & (self.best < -MASK)
        return np.where(self._of_queries(self.whole.padded) | swallowed, np.nan, allowance)

    def peak(self) -> Array:
        """Kernels may scale after the product. A mask at the end of the range can carry a whole row past it."""
        largest = np.abs(self.product).max(-1, keepdims=True) * max(1, 1 / abs(self.scale))
        return np.maximum(largest, np.abs(np.nan_to_num(self.best, neginf=0)))

    def at_stage(self, stage: Stage) -> Array:
        return (self.product, self.capped, self.masked, self.p)[stage]

    def spread_at_stage(self, stage: Stage) -> Array:
        if stage is Stage.PROBABILITIES:
            return self.p * (self._score_spread + (self.p * self._score_spread).sum(-1, keepdims=True) + 2)
        if stage is Stage.PRODUCT:
            return self._product_spread + np.abs(self.product)
        return self.capped_spread + np.abs(np.nan_to_num(self.at_stage(stage), neginf=0))
