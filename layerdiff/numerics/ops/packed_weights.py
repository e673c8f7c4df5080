"""ONNX Runtime's operators on weights that are quantized in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from layerdiff.numerics import packing
from layerdiff.numerics.formats import BF16, FP16, FP32, Array, is_float
from layerdiff.numerics.ops.base import IEEE_UNIT, Algorithm, Call, Computed, Unsupported, summing
from layerdiff.numerics.ops.composing import plus, refuse_unknown, spread_of, step

_NARROW_LEVELS = {2: FP16, 3: BF16}
_INT8_LEVEL = 4
# Rounding is within half a step. The rest is for few rows or blocks, whose errors do not average out.
_OF_A_STEP = 0.6


class _Product:
    """MatMulNBits. Its weights are (column, term), and each has the scale and the zero point of its block."""

    def __init__(self, call: Call) -> None:
        self.call, self.a = call, call.inputs[0]
        self.terms, self.block_size = call.get("K"), call.get("block_size")
        packed = packing.NBits(call.inputs[1:5], call.attributes)
        self.scales, self.zeros, self.blocks = packed.scales, packed.zeros, packed.blocks
        self.weights = packed.codes - self.zeros[:, self.blocks]
        self.weights *= self.scales[:, self.blocks]
        self.plain = step("MatMul", self.a, self.weights.T)
        if (bias := call.optional(5)) is not None:
            self.plain = plus(self.plain, bias)

    def computed(self) -> Computed:
        return replace(self.plain, algorithms=[*self.plain.algorithms, *self._algorithms()])

    def _algorithms(self) -> Iterator[Algorithm]:
        yield Algorithm("rounded zero point", self._zero_points_apart)
        level = self.call.get("accuracy_level", 0)
        if fmt := _NARROW_LEVELS.get(level):
            name = f"first factor in {fmt.name.upper()}"
            yield Algorithm(name, lambda u: self._zero_points_apart(max(u, fmt.unit)), coarse=True)
        if level == _INT8_LEVEL:
            yield self._in_int8("blocks", self._block_steps)
            yield self._in_int8("rows", self._row_steps)

    def _zero_points_apart(self, u: float) -> Array:
        """Kernels multiply the codes as they are, and take off zero point times scale, which is rounded on its own."""
        offsets = (self.zeros * self.scales) ** 2
        members = self.blocks[:, None] == np.arange(offsets.shape[1])
        squares = (self.a**2 @ members + (self.a @ members) ** 2) @ offsets.T
        return max(u, IEEE_UNIT * summing(self.terms, FP32)) * (spread_of(self.plain) + np.sqrt(squares))

    def _block_steps(self) -> Array:
        largest = np.maximum.reduceat(np.abs(self.a), np.arange(0, self.terms, self.block_size), axis=-1)
        return largest[..., np.arange(self.terms) // self.block_size] / 127

    def _row_steps(self) -> Array:
        """On ARM, KleidiAI's kernels give each row one scale and one zero point."""
        return (self.a.max(-1, keepdims=True, initial=0) - self.a.min(-1, keepdims=True, initial=0)) / 255

    def _in_int8(self, parts: str, steps: Callable[[], Array]) -> Algorithm:
        """It may lean: like rows are rounded alike, and trained columns have much in common."""

        def allowance(u: float) -> Array:
            errors = np.minimum(_OF_A_STEP * steps(), 2 * np.abs(self.a))  # under half a step, a value loses itself
            return self._zero_points_apart(u) + np.sqrt(errors**2 @ (self.weights**2).T)

        return Algorithm(f"first factor in INT8 {parts}", allowance, leans=1.0, coarse=True)


def matmul(call: Call) -> Computed:
    refuse_unknown(call, "K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked", inputs=6)
    in_bytes = all(each is None or is_float(each) or each.dtype == np.uint8 for each in call.inputs[1:4])
    if call.get("weight_prepacked") or not call.inputs[1].size or not in_bytes or not _is_packable(call):
        raise Unsupported
    return _Product(call).computed()


def _is_packable(call: Call) -> bool:
    return call.get("bits", 4) in packing.PACKABLE_BITS


def bnb4(call: Call) -> Computed:
    refuse_unknown(call, "K", "N", "block_size", "quant_type", "training_mode", "transB", inputs=3)
    if call.get("quant_type") not in (0, 1):
        raise Unsupported
    return step("MatMul", call.inputs[0], packing.bnb4(call.inputs[1:], call.attributes).values)


def gather(call: Call) -> Computed:
    """GatherBlockQuantized. Only the rows that it picks are dequantized, since the table may be huge."""
    refuse_unknown(call, "bits", "block_size", "gather_axis", "quantize_axis", inputs=4)
    data, indices, scales, zeros = map(call.optional, range(4))
    axis, blocked = call.get("gather_axis", 0) % data.ndim, call.get("quantize_axis", 1) % data.ndim
    if axis == blocked or data.dtype.name not in ("uint8", "int4", "uint4") or not _is_packable(call):
        raise Unsupported
    rows = [None if table is None else np.take(table, indices.reshape(-1), axis) for table in (data, scales, zeros)]
    y = packing.gathered(rows, call.attributes).values
    y = y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
    return Computed([y], lambda: 2 * np.abs(y), fp32_unit=IEEE_UNIT)
